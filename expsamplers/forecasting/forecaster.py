"""The one object that decides, forecasts and corrects. Each host only connects its own calls to it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from itertools import islice
from typing import Protocol

from torch import Tensor

from expsamplers.core.host_run import HostRun
from expsamplers.forecasting.edits import EditWatch
from expsamplers.forecasting.patterns import candidates, pattern
from expsamplers.forecasting.plan import ForecastPlan, ForecastRow
from expsamplers.forecasting.planner import Options, choose_forecast, default_tilt, rows_for
from expsamplers.forecasting.track import Track
from expsamplers.runtime.thresholding import Threshold
from expsamplers.solvers.calibration import warn_if_unused

EDITED = "the latents were edited"
_UNEQUAL = "the pipeline's schedulers take different numbers of steps"
_FRESH_CALLS = 4  # after an event: the interpolant's three nodes, after a call that may be an outlier


class ForecastTrial(Protocol):
    """A calibration's run. It chooses the plan, and is shown the first latent's real calls."""

    options: Options

    def choose(self, run: HostRun) -> ForecastPlan: ...

    def observe(self, call: int, x: Tensor, x0: Tensor) -> None: ...


trial_in_force: ContextVar[ForecastTrial | None] = ContextVar("trial", default=None)


class RunForecaster:
    """A forecast of one run. At each of the sampler's calls, a host does this:

    1. `note` anything that has changed since the call before.
    2. Ask `decide` whether the model runs.
    3. `advance` each of `tracks`, of which there is one for each latent, and give the sampler what it returns.
    4. `end_call`.

    A host with one latent, whose model is a function, calls `step` for all of that.

    Args:
        agree: Is given this process's wish to run the model, and returns whether any process has that wish.

    Attributes:
        call: The index of the sampler's next call.
        other_calls: The model calls that were no step's own.
    """

    def __init__(self, run: HostRun, options: Options, agree: Callable[[bool], bool] | None = None) -> None:
        self.run, self._agree, self._trial = run, agree, trial_in_force.get()
        self._options = self._trial.options if self._trial else options
        self.planned = self._trial.choose(run) if self._trial else choose_forecast(run, options)
        self.call = self.other_calls = 0
        self.tracks: list[Track] = []
        self.may_skip = len(self.planned.real_rows) < run.calls
        self._calls, self._reason = self.planned.real_rows, self.planned.reason
        self._rows: list[ForecastRow] = []
        self._event: tuple[str, bool] | None = None
        self._causes: Counter[str] = Counter()
        self._first_steps: dict[str, int] = {}
        self._edits: EditWatch | None = None

    def add_track(self, run: HostRun, threshold: Threshold | None = None) -> Track:
        """One more latent, before the first call ends. Its sampler may differ, but it shares the pattern of calls."""
        track = Track(run, threshold, self._trial.observe if self._trial and not self.tracks else None)
        if self.may_skip and (obstacle := _UNEQUAL if run.calls != self.run.calls else run.obstacle):
            self.abandon(obstacle)
        if self.may_skip and run == self.run:
            keeps_state = any(row.of_called_state for row in self.planned.rows)
            track.follow(iter(self.planned.rows), self.planned.depth, keeps_state)
        elif self.may_skip:
            track.follow(rows_for(run, self._calls))
        self.tracks.append(track)
        return track

    @property
    def is_done(self) -> bool:
        return self.call >= self.run.calls

    def note(self, cause: str, is_foreseen: bool = False) -> None:
        """Something changed, so the next decision is to call the model, and no slope crosses this point.

        That adds calls, unless the change `is_foreseen` by the user's settings. The budget's rest is then spread anew.
        """
        if self.may_skip and not self._event:
            self._event = cause, is_foreseen

    def abandon(self, cause: str) -> None:
        """Leave the rest of the run as it is."""
        if self.may_skip:
            self.may_skip, self._reason = False, cause if not self.call else f"{self._reason}, until {cause}"
            for track in self.tracks:
                track.follow(iter(()), 0)

    def decide(self) -> bool:
        """Whether the model runs at this call."""
        wish = not self.may_skip or bool(self._event) or self.call in self._calls
        if self._agree and self._agree(wish) and not wish:
            self.note("another process had to call the model")
            wish = True
        if wish:
            self.take_events()
        return wish

    def take_events(self) -> None:
        """Begin afresh at this call, at which the model runs, if anything was noted."""
        event, self._event = self._event, None
        if not (event and self.may_skip and self.call) or self.call in self.run.breaks:
            return
        cause, is_foreseen = event
        self._causes[cause] += 1
        self._first_steps.setdefault(cause, self.run.step_numbers[self.call])
        if is_foreseen:
            left = max(1, self._options.budget(self.run) - sum(row.is_real for row in self._rows))
            calls = {*pattern(self.run, left, default_tilt(self.run), self.call), *self._options.named_calls(self.run)}
        else:
            calls = {*self._calls, *candidates(self.run, self.call)[:_FRESH_CALLS]}
        self._calls = tuple(sorted(each for each in calls if each >= self.call))
        for track in self.tracks:
            track.follow(rows_for(track.run, self._calls))

    def end_call(self) -> None:
        self._rows.append(self.tracks[0].row)
        self.call += 1

    def step(self, x: Tensor, run_model: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """Each track's output for the state `x`. The states are watched for edits, as nothing else shows them."""
        if self.may_skip and self._edits and self._edits.is_edited(self.call, x):
            self.note(EDITED if self.run.measured.is_measured else f"{EDITED}, or got fresh noise")
        outputs = run_model() if self.decide() else [None] * len(self.tracks)
        given = [track.advance(self.call, x, output) for track, output in zip(self.tracks, outputs, strict=True)]
        if self.may_skip:
            self._edits = self._edits or EditWatch([track.run for track in self.tracks], x)
            self._edits.remember(given)
        self.end_call()
        return given

    @property
    def model_calls(self) -> int:
        return sum(row.is_real for row in self._rows) + self.other_calls

    def outcome(self, pictures: int | None = None) -> ForecastPlan:
        """The plan as it has run so far. A batch may hold each of the `pictures` twice or more, as for guidance."""
        events = (
            f"{cause} at step {self._first_steps[cause]}" + f" and {count - 1} more" * (count > 1)
            for cause, count in islice(self._causes.items(), 3)
        )
        reason = self._reason
        if self._causes:
            reason += f". It began afresh, and made {self.model_calls} calls, as {'; '.join(events)}"
        return replace(self.planned, rows=tuple(self._rows), reason=reason, miss=tuple(self._misses(pictures)))

    def _misses(self, pictures: int | None) -> Iterator[float]:
        sizes = [len(track.miss) for track in self.tracks]
        pictures = pictures if pictures and not any(size % pictures for size in sizes) else min(sizes, default=0)
        parts = [
            track.miss.view(-1, pictures).mean(0).tolist()
            for track in self.tracks
            if pictures and len(track.miss) % pictures == 0
        ]
        return (sum(each) / len(parts) for each in zip(*parts, strict=True))


class Reporting:
    """What every interface says of its latest run."""

    _NO_RUN = "no run has been made yet"

    def __init__(self) -> None:
        self._warnings: set[str] = set()
        self._plan: ForecastPlan | None = None
        self._model_calls = 0

    def _report(self, plan: ForecastPlan | None, model_calls: int) -> None:
        self._plan, self._model_calls = plan, model_calls
        warn_if_unused(plan.unused_calibration if plan else None, self._warnings)

    @property
    def plan(self) -> ForecastPlan | None:
        """The latest run's plan, as it ran. Its `calls` lists the steps that called the model."""
        return self._plan

    @property
    def model_calls(self) -> int:
        """How often the model ran in the latest run. Both branches of guidance count as one call."""
        return self._model_calls

    @property
    def reason(self) -> str:
        """What the latest run did, and why."""
        return plan.reason if (plan := self.plan) else self._NO_RUN

    @property
    def miss(self) -> tuple[float, ...]:
        """A number for each picture of the latest run. Greater means further from your own picture."""
        return plan.miss if (plan := self.plan) else ()
