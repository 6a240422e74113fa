"""Counting a calibration's model calls, and saying early how long they will take."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from expsamplers.solvers.fits import duration


class Progress:
    """`report(done, expected)` is told of each call, and `say` gets the estimate, as a sentence."""

    def __init__(self, report: Callable[[int, int], object], say: Callable[[str], object]) -> None:
        self._report, self.say = report, say
        self.done = self.expected = 0
        self._first_call_at = 0.0

    def count(self) -> None:
        """One more call was made."""
        self.done += 1
        self._first_call_at = self._first_call_at or time.perf_counter()  # the first includes the warm-up
        self._report(self.done, max(self.done, self.expected))

    def announce(self, remaining: int) -> None:
        """Say what the rest costs, at the pace so far."""
        self.expected = self.done + remaining
        seconds = remaining * (time.perf_counter() - self._first_call_at) / max(self.done - 1, 1)
        self.say(f"This takes about {self.expected:,} model calls, and about {duration(seconds)} more.")


@contextmanager
def progress_bar(is_shown: bool) -> Iterator[Progress]:
    with tqdm(unit="call", desc="Calibrating", disable=not is_shown, delay=1) as bar:

        def report(done: int, expected: int) -> None:
            bar.total = expected if expected > done else None
            bar.update()

        yield Progress(report, tqdm.write if is_shown else lambda _: None)
