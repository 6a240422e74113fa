"""`Calibration`: fitted plans, and the file that holds them. `docs/calibration.md` describes the format."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from expsamplers.files import write_atomically
from expsamplers.grids import snap, times_from_timesteps
from expsamplers.plan import Plan, Row
from expsamplers.schedules import DATA, FlowMatching, Schedule

FORMAT = "expsamplers-calibration"
VERSION = 1
MAX_FILE_BYTES = 4 << 20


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
        content = json.loads(json.dumps(asdict(self), allow_nan=False))
        return {"format": FORMAT, "version": VERSION, "sha256": _digest(content), **content}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Calibration":
        """The inverse of `to_dict`. Content that was changed since is refused."""
        if not isinstance(stored, Mapping) or stored.get("format") != FORMAT:
            raise ValueError("this is not an expsamplers calibration")
        version = stored.get("version")
        if version != VERSION:
            raise ValueError(
                f"this calibration has format version {version!r}, and this release reads version {VERSION}; "
                "upgrade expsamplers to read a newer one"
            )
        content = {key: value for key, value in stored.items() if key not in ("format", "version", "sha256")}
        if stored.get("sha256") != _digest(content):
            raise ValueError("this calibration was edited or damaged: its checksum does not match")
        try:
            fields = _with_tuples(content)
            fits = tuple(Fit(**fit) for fit in fields.pop("fits"))
            return cls(schedule=ScheduleRecord(**fields.pop("schedule")), fits=fits, **fields)
        except (TypeError, KeyError) as error:
            raise ValueError(f"this calibration is malformed: {error}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON file, atomically."""
        write_atomically(Path(path), (json.dumps(self.to_dict(), indent=1) + "\n").encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        """Read a file that `save` wrote. It is plain JSON, so no code runs."""
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"{path} is too large for a calibration: the limit is {MAX_FILE_BYTES >> 20} MiB")
        try:
            stored = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is truncated or is not JSON: {error}") from error
        try:
            return cls.from_dict(stored)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error


def _digest(content: Mapping[str, Any]) -> str:
    """A hash of the values alone, so that reformatting is harmless, even by a tool that writes 1.0 as 1."""
    values = json.loads(json.dumps(content), parse_int=float)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _with_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
