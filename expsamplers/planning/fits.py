"""Fitted plans, and the record of the schedule that they were fitted on."""

from dataclasses import dataclass

import numpy as np

from expsamplers.core.schedules import FlowMatching, Schedule


@dataclass(frozen=True)
class ScheduleRecord:
    """Enough of a noise schedule to tell it from another: its ends, and levels at five times in between."""

    times: tuple[float, ...]
    alphas: tuple[float, ...]
    sigmas: tuple[float, ...]
    flow: bool

    @classmethod
    def of(cls, schedule: Schedule) -> "ScheduleRecord":
        times, alphas, sigmas = zip(*schedule.levels(np.linspace(*schedule.domain, 7)), strict=True)
        return cls(times, alphas, sigmas, isinstance(schedule, FlowMatching))

    def matches(self, other: "ScheduleRecord") -> bool:
        ours, theirs = ([record.times, record.alphas, record.sigmas] for record in (self, other))
        return bool(np.allclose(ours, theirs, rtol=1e-4, atol=1e-9))

    def __str__(self) -> str:
        family = "a flow" if self.flow else "a diffusion"
        return (
            f"{family} with t up to {self.times[-1]:g}, α = {self.alphas[3]:.4f} half way, {self.alphas[-1]:.2g} on top"
        )


@dataclass(frozen=True)
class Fit:
    """The outcome for one number of model calls.

    Attributes:
        timesteps: Where the model is called. Empty if the fit was no better than the default sampler.
        rows: For each call, the weight of the state, then of each x0 prediction, newest first.
        error: Mean RMS distance to the reference, on runs that were not fitted.
        default_error: The same for the default sampler.
    """

    steps: int
    timesteps: tuple[float, ...]
    rows: tuple[tuple[float, ...], ...]
    error: float
    default_error: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", int(self.steps))  # some JSON tools write 8 as 8.0
        if len(self.timesteps) != len(self.rows) or len(self.rows) not in (0, self.steps):
            raise ValueError(f"the fit for {self.steps} steps does not have that many timesteps and rows")

    @property
    def gain(self) -> float:
        """How many times smaller the error is than the default sampler's; 1 where the default is kept."""
        return self.default_error / self.error if self.rows and self.error else 1.0
