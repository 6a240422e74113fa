"""The records in a calibration: its schedule, its fitted plans, and its recommendation."""

import math
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from typing import NamedTuple

import numpy as np

from expsamplers.core.grids import check_steps, times_from_timesteps
from expsamplers.core.levels import DATA, Level
from expsamplers.core.plan import Plan, Row
from expsamplers.core.schedules import FlowMatching, Schedule
from expsamplers.solvers.derivation import from_unit_rows
from expsamplers.solvers.request import Request

LEAST_PSNR = 30.0  # in decibels: pictures this close look alike, side by side


@dataclass(frozen=True)
class ScheduleRecord:
    """Enough of a noise schedule to tell it from another: its ends, and levels at five times in between."""

    times: tuple[float, ...]
    alphas: tuple[float, ...]
    sigmas: tuple[float, ...]
    flow: bool

    def __post_init__(self) -> None:
        if np.array([self.times, self.alphas, self.sigmas], dtype=float).shape != (3, 7):
            raise ValueError("a schedule's record must hold seven levels")

    @classmethod
    def of(cls, schedule: Schedule) -> ScheduleRecord:
        times, alphas, sigmas = zip(*schedule.levels(np.linspace(*schedule.domain, 7)), strict=True)
        return cls(times, alphas, sigmas, isinstance(schedule, FlowMatching))

    @property
    def ratio_range(self) -> tuple[float, float]:
        """The lowest and the highest σ/α."""
        low, *_, high = (Level(*level).ratio for level in zip(self.times, self.alphas, self.sigmas, strict=True))
        return low, high

    def matches(self, other: ScheduleRecord) -> bool:
        ours, theirs = ([record.times, record.alphas, record.sigmas] for record in (self, other))
        return bool(np.allclose(ours, theirs, rtol=1e-4, atol=1e-9))

    def __str__(self) -> str:
        family = "a flow" if self.flow else "a diffusion"
        return (
            f"{family} with t up to {self.times[-1]:g}, α = {self.alphas[3]:.4f} half way, {self.alphas[-1]:.2g} on top"
        )


class Coverage(NamedTuple):
    """The guidance scales that a calibration serves, and whether it serves sizes far from those that it measured."""

    lowest_scale: float
    highest_scale: float
    is_any_size: bool = False


@dataclass(frozen=True)
class Fit:
    """The outcome for one number of model calls, at one guidance scale.

    Attributes:
        timesteps: Where the model is called. Empty if the fit was no better than the default sampler.
        rows: For each call, the weight of the state, then of each x0 prediction, newest first.
        error: The typical RMS distance to the reference, on runs that were not fitted.
        default_error: The same for the default sampler.
        guidance: The scale, if the plan is for one alone.
        levels: α and σ at each call, if known, by which the plan serves other schedules.
    """

    steps: int
    timesteps: tuple[float, ...]
    rows: tuple[tuple[float, ...], ...]
    error: float
    default_error: float
    guidance: float | None = None
    levels: tuple[tuple[float, float], ...] = ()

    def __post_init__(self) -> None:
        numbers = [self.steps, self.error, self.default_error, *self.timesteps, *chain(*self.rows, *self.levels)]
        if not all(isinstance(each, Real) and math.isfinite(each) for each in [*numbers, self.guidance or 1]):
            raise ValueError("a fit must hold only finite numbers")
        object.__setattr__(self, "steps", check_steps(int(self.steps)))  # some JSON tools write 8 as 8.0
        if len(self.timesteps) != len(self.rows) or len(self.rows) not in (0, self.steps):
            raise ValueError(f"the fit for {self.steps} steps does not have that many timesteps and rows")
        if not all(2 <= len(row) <= call + 2 for call, row in enumerate(self.rows)):
            raise ValueError("each row of a fit must weigh the state and some of the predictions made so far")

    @property
    def gain(self) -> float:
        """How many times smaller the error is than the default sampler's; 1 where the fit was dropped."""
        return self.default_error / self.error if self.rows and self.error else 1.0

    def plan_for(self, request: Request, is_own_schedule: bool) -> Plan | None:
        """The plan, if the request is for a whole run of that many calls, on any levels or on these."""
        schedule = request.schedule
        if not self.rows or (request.steps, request.last) != (self.steps, None) or request.first is not None:
            return None
        own = [Level(0.0, *level) for level in self.levels]
        if is_own_schedule:
            times = times_from_timesteps(schedule, self.timesteps)
        else:
            times = np.minimum(schedule.time(np.array([level.ratio for level in own])), schedule.t_max)
        if request.is_dictated:
            if not np.allclose(request.dictated_times, times, rtol=1e-4, atol=0):
                return None
            times = request.dictated_times
        if request.time_format == "int64" and (times % 1).any():
            return None
        levels = (*schedule.levels(times), schedule.clean)
        if is_own_schedule:
            return Plan(levels, tuple(Row(DATA, row[0], row[1:]) for row in self.rows))
        norms = [*(level.norm for level in own), 1.0]
        unit = [
            [row[0] * norms[n] / norms[n + 1], *(b / norms[n + 1] for b in row[1:])] for n, row in enumerate(self.rows)
        ]
        return from_unit_rows(levels, unit)


def duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    unit, factor = ("s", 1) if seconds >= 0.1 else ("ms", 1e3) if seconds >= 1e-4 else ("µs", 1e6)
    return f"{seconds * factor:.3g} {unit}"


class KeptPictures(NamedTuple):
    """The greatest `speedup` at which a forecast keeps the user's pictures to `least_psnr`, or 1 if none does.

    It makes `calls` model calls, and nine new pictures in ten reach `psnr`. In a version 2 file, that is only a mean.
    """

    least_psnr: float
    speedup: float
    calls: int
    psnr: float

    def __str__(self) -> str:
        if self.speedup == 1:
            return f"No forecast kept your own pictures to {self.least_psnr:g} dB."
        outcome = f"was measured at {self.psnr:.1f} dB from your own pictures, in {self.calls} calls"
        return f"A forecast with speedup={self.speedup:g} {outcome}."


@dataclass(frozen=True)
class Match:
    """The fewest steps that are as accurate as the user's own setting, on average and in the worst cases.

    Attributes:
        steps: That number, or the baseline's own if no fewer would do.
        error: Ours at `steps`: the mean RMS distance to the reference, or the user's metric, on fresh seeds.
        baseline: The name of the user's setting.
        baseline_calls: Its model calls per image.
        baseline_error: Its error on the same runs.
        seconds: Our wall time per image, on the same runs.
        baseline_seconds: The same for the baseline.
        calls: Our model calls at `steps`, which are fewer in an edit.
        distance: The RMS distance of our samples from the user's own.
        psnr: The same in decibels, on decoded pictures.
        forecast: The other answer, for a pipeline: how fast the user's own pictures can be had.
    """

    steps: int
    error: float
    baseline: str
    baseline_calls: int
    baseline_error: float
    seconds: float
    baseline_seconds: float
    calls: int | None = None
    distance: float | None = None
    psnr: float | None = None
    forecast: KeptPictures | None = None

    def __post_init__(self) -> None:
        for name in ("steps", "baseline_calls"):
            object.__setattr__(self, name, check_steps(int(getattr(self, name))))
        object.__setattr__(self, "calls", check_steps(int(self.calls or self.steps)))
        object.__setattr__(self, "forecast", self.forecast and KeptPictures(*self.forecast))

    @property
    def saves_calls(self) -> bool:
        """Whether to switch to our sampler at all."""
        return (self.calls or self.steps) < self.baseline_calls

    def __str__(self) -> str:
        theirs = f"{self.baseline} at {self.baseline_calls} calls"
        if self.saves_calls:
            lines = [
                f"{'1 call matches' if self.calls == 1 else f'{self.calls} calls match'} {theirs}: "
                f"error {self.error:.3g} against {self.baseline_error:.3g}, "
                f"in {duration(self.seconds)} an image against {duration(self.baseline_seconds)}."
            ]
            if self.distance is not None:
                lines.append(f"Those samples are {self.distance:.3g} from your own, which is {self.psnr:.1f} dB.")
        elif self.distance is None and not self.error:
            lines = ["This pipeline cannot take our sampler."]
        else:
            lines = [f"Nothing is saved by our sampler: with fewer calls, it was less accurate than {theirs}."]
        return "\n".join([*lines, *([str(self.forecast)] if self.forecast else [])])
