"""`Calibration`: what was measured on one model."""

import os
from dataclasses import dataclass
from typing import Any

from expsamplers.core.grids import snap, times_from_timesteps
from expsamplers.core.plan import Plan, Row
from expsamplers.core.schedules import DATA, Schedule
from expsamplers.planning import codec
from expsamplers.planning.architecture import Architecture
from expsamplers.planning.fits import Fit, ScheduleRecord
from expsamplers.planning.request import Request


@dataclass(frozen=True)
class Calibration:
    """Plans fitted to one model by `calibrate`. Pass it to `ExpScheduler.from_config` or `sample`.

    Attributes:
        schedule: The noise schedule that it was fitted on. Any other is refused.
        latent_shape: The shape of one sample in the first reference run.
        guidance: The guidance scales of the reference runs, where the calls named them.
        fits: One `Fit` for each number of model calls.
    """

    schedule: ScheduleRecord
    latent_shape: tuple[int, ...]
    guidance: tuple[float, ...]
    fits: tuple[Fit, ...]

    def check(self, schedule: Schedule) -> None:
        """Refuse a schedule other than the one that was fitted."""
        if not self.schedule.matches(other := ScheduleRecord.of(schedule)):
            raise ValueError(f"this calibration is for another noise schedule ({self.schedule}), not {other}")

    def check_architecture(self, architecture: Architecture | None) -> None:
        """Version 1 files do not record one."""

    def covers_shape(self, shape: tuple[int, ...]) -> bool:
        return True

    def plan_for(self, request: Request) -> Plan | str:
        if request.last is None and request.first is None and (request.times is None or request.times_are_default):
            return self.plan(request.schedule, request.steps, request.time_format) or "no plan was fitted for it"
        return "the calibration holds only whole runs"

    def plan(self, schedule: Schedule, steps: int, time_format: str = "float32") -> Plan | None:
        """The fitted plan for that many calls, or None if the default sampler should run."""
        self.check(schedule)
        fit = next((fit for fit in self.fits if fit.steps == steps and fit.rows), None)
        if fit is None:
            return None
        times = times_from_timesteps(schedule, fit.timesteps)
        if time_format == "int64" and (snap(schedule, times, time_format) != times).any():
            raise ValueError("this calibration has fractional timesteps; calibrate again with integer_timesteps=True")
        rows = tuple(Row(DATA, row[0], row[1:]) for row in fit.rows)
        return Plan((*schedule.levels(times), schedule.clean), rows)

    def to_dict(self) -> dict[str, Any]:
        """The file's content, as plain JSON values."""
        return codec.encode(self)

    @classmethod
    def from_dict(cls, stored: codec.Stored) -> "Calibration":
        """The inverse of `to_dict`. Content that was changed since is refused."""
        return cls(**codec.decode(stored))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON file, atomically."""
        codec.write(path, self.to_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        """Read a file that `save` wrote. It is plain JSON, so no code runs."""
        try:
            return cls.from_dict(codec.read(path))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
