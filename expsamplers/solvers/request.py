"""The request: all that a caller can say about one run, whatever words they said it in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import numpy as np

from expsamplers.core import grids
from expsamplers.core.levels import Level
from expsamplers.core.schedules import Array, Schedule
from expsamplers.solvers.default import Default, default_for

_UNEVEN = 3.0  # times a neighbouring step, in λ; Align Your Steps reaches 2.1
_BFLOAT16_STEPS = 200  # more calls would crowd each other off the values that bfloat16 holds


def check_guidance(scale: object) -> None:
    if scale is not None and not (isinstance(scale, Real) and math.isfinite(scale)):
        raise ValueError(f"guidance must be a finite number, not {scale!r}")


class Handover(NamedTuple):
    """Below this `share` of the highest timestep, another network runs, at its own `guidance` scale if it has one."""

    share: float
    guidance: float | None


@dataclass(frozen=True)
class Request:
    """With a `Solver`, this decides a plan. Levels are given as the schedule's times.

    Attributes:
        steps: The number of model calls.
        first: The level of the first call. None is the top of the grid.
        last: The level of the result. None is σ = 0.
        times: The level of every call, if the caller dictates them.
        guidance: The scale of classifier-free guidance, where 1 is none. None if unknown; infinite if it varies.
        handover: Where a second network takes over from the first.
        size: The number of values in one sample, if it is known.
        time_format: What the model's times are rounded to; see `grids.snap`.
    """

    schedule: Schedule
    steps: int
    first: float | None = None
    last: float | None = None
    times: tuple[float, ...] | None = None
    guidance: float | None = None
    handover: Handover | None = None
    size: int | None = None
    time_format: str = "float32"

    @classmethod
    def read(
        cls,
        schedule: Schedule,
        steps: int | None,
        timesteps: Sequence[float] | None = None,
        sigmas: Sequence[float] | None = None,
        denoise_final: bool = True,
        start: float | None = None,
        end: float | None = None,
    ) -> Request:
        """Check and translate the words that `sample()` and diffusers share."""
        if timesteps is not None and sigmas is not None:
            raise ValueError("pass timesteps or sigmas, not both")
        if (start, end) != (None, None) and (timesteps is not None or sigmas is not None):
            raise ValueError("timesteps and sigmas say where a run starts; pass them, or start and end")
        if timesteps is not None:
            times, last = grids.times_from_timesteps(schedule, timesteps), None
        elif sigmas is not None:
            times, last = grids.times_from_sigmas(schedule, sigmas)
        else:
            first, last = (
                None if t is None else float(grids.within(np.array([t], float), *schedule.domain, "start and end")[0])
                for t in (start, end)
            )
            last = schedule.t_lowest if last is None and not denoise_final else last
            if (schedule.t_max if first is None else first) <= (schedule.domain[0] if last is None else last):
                raise ValueError(
                    f"a run must start above its end, and above the lowest level; not from {start} to {end}"
                )
            return cls(
                schedule,
                grids.check_steps(steps),
                first,
                None if last is None or not schedule.level(last).sigma else last,
            )
        if steps not in (None, len(times)):
            raise ValueError(f"{steps} steps were asked for, but the levels given make {len(times)} model calls")
        if last is None and not denoise_final:
            last = min(schedule.t_lowest, float(times[-1]))
        return cls(schedule, len(times), last=last, times=tuple(times.tolist()))

    def at(self, times: Array) -> Request:
        """The same request, dictated to call the model at `times`."""
        return replace(self, steps=len(times), first=None, times=tuple(times.tolist()))

    def on(self, levels: Sequence[Level]) -> Request:
        """The same request, dictated to call the model at each of `levels` but the last, and to end there."""
        times = tuple(level.t for level in levels[:-1])
        last = levels[-1].t if levels[-1].sigma else None
        return replace(self, steps=len(times), first=None, last=last, times=times)

    @property
    def default(self) -> Default:
        """The default sampler for this request."""
        return default_for(self.schedule, self.guidance, self.size)

    @property
    def is_dictated(self) -> bool:
        """Whether the levels must be kept."""
        return self.times is not None

    @property
    def is_uneven(self) -> bool:
        """Whether a dictated step is far longer or shorter than its neighbour."""
        if self.times is None:
            return False
        steps = np.diff([level.log_snr for level in self.schedule.levels(self.times) if not level.is_pure_noise])
        return bool(((steps[1:] > _UNEVEN * steps[:-1]) | (steps[:-1] > _UNEVEN * steps[1:])).any())

    @property
    def dictated_times(self) -> Array:
        """`times`, and then `last` unless that is σ = 0."""
        return np.array([*(self.times or ()), *([] if self.last is None else [self.last])])

    def levels(self, times: Array, rounded: bool = True) -> list[Level]:
        """A plan's levels: `times`, as the model will be told them, then σ = 0 if the run ends there.

        Without `rounded`, they are left off the few values that a bfloat16 pipeline passes on exactly.
        """
        keeps_digits = self.time_format.startswith("bfloat16") and (not rounded or len(times) > _BFLOAT16_STEPS)
        time_format = "float32" if keeps_digits else self.time_format
        levels = self.schedule.levels(grids.snap(self.schedule, times, time_format))
        return [*levels, self.schedule.clean] if self.last is None else levels
