"""A model with fixed inputs and seeds, on which samplers are run, timed and cached."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
lazy from PIL.Image import Image

from expsamplers.calibration.runner import Arguments, check_calls
from expsamplers.calibration.samplers import Sampler
from expsamplers.solvers.calibration import Calibration
lazy from expsamplers.tools.store import Store


class Outcome(NamedTuple):
    """The final latents of all of a workload's runs, the wall time of them all, and the model calls of one."""

    latents: Tensor
    seconds: float
    calls: float


def synchronised_clock(like: Tensor) -> float:
    """The time once the tensor's own device is done."""
    if not like.is_cpu:
        torch.accelerator.synchronize(like.device)
    return time.perf_counter()


class Workload(ABC):
    """Entry i of `calls` always runs on seed `first_seed + i`. Outcomes are kept in the folder `cache`, if given."""

    reference: Sampler
    calibration: Calibration | None = None  # the one that the model came with
    own: Sampler  # the user's setting as it is
    rivals: list[Sampler]  # the same without noise or clipping, and then the others
    strength = 1.0  # the share of its steps that a run takes
    can_forecast = False
    can_swap = True  # if not, only forecasts run, and the reference is the user's own setting
    ignored_calibration = False  # whether the latest forecast had one that did not serve it
    is_baseline_foreign = False  # whether the user's setting knows nothing of the schedule that we were told

    def __init__(self, calls: Sequence[Arguments], first_seed: int, cache: Path | None) -> None:
        check_calls(calls)
        self.calls, self.first_seed, self.cache = calls, first_seed, cache

    @abstractmethod
    def run_one(self, sampler: Sampler, steps: int, index: int, on_step: Callable[[Tensor], None]) -> float | None:
        """Run one entry, and show `on_step` each new state. Return the model calls, unless each step is one."""

    @abstractmethod
    def check(self, calibration: Calibration) -> None:
        """Refuse a calibration of another model."""

    def pictures(self, latents: Tensor, limit: int) -> list[Image]:
        """The first `limit` latents as pictures, if the model can decode them."""
        return []

    def start_of(self, steps: int) -> float | None:
        """The level at which an edit of this many steps begins."""
        return None

    def cache_samplers(self, steps: int) -> list[Sampler]:
        """The user's setting under each of diffusers' caches that the model has."""
        return []

    def identity(self) -> object:
        """All that decides an outcome, besides the sampler, the inputs and the seeds."""
        raise NotImplementedError

    def run(self, sampler: Sampler, steps: int, on_call: Callable[[], object] = lambda: None) -> Outcome:
        """Run every entry with `steps` steps. `on_call` is told of each model call."""
        finals, counts, made, start = [], [], 0, time.perf_counter()
        latest = torch.empty(0)

        def keep(state: Tensor) -> None:
            nonlocal latest, made
            latest, made = state, made + 1
            on_call()

        for index in range(len(self.calls)):
            made = 0
            calls = self.run_one(sampler, steps, index, keep)
            counts.append(made if calls is None else calls)
            finals.append(latest.float().cpu())
        if len({final.shape[1:] for final in finals}) > 1:
            raise ValueError("the calls make latents of different shapes; compare one size at a time")
        return Outcome(torch.cat(finals).contiguous(), time.perf_counter() - start, sum(counts) / len(counts))

    @cached_property
    def _store(self) -> Store | None:
        if self.cache is None:
            return None

        return Store(self.cache, [self.identity(), self.calls, self.first_seed])

    def cached(self, sampler: Sampler, steps: int) -> Outcome | None:
        """The stored outcome, if there is one and it is intact."""
        stored = self._store.read(sampler, steps) if self._store else None
        return Outcome(stored["latents"], stored["seconds"].item(), stored["calls"].item()) if stored else None

    def run_cached(self, sampler: Sampler, steps: int, on_call: Callable[[], object] = lambda: None) -> Outcome:
        """`run`, unless its outcome is in the cache."""
        if outcome := self.cached(sampler, steps):
            return outcome
        outcome = self.run(sampler, steps, on_call)
        if self._store:
            self._store.write(sampler, steps, outcome._asdict())
        return outcome
