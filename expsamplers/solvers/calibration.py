"""`Calibration`: what was measured on one model, and which plan that gives a request."""

import copy
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from expsamplers.core.plan import Plan
from expsamplers.core.schedules import FlowMatching, Schedule
from expsamplers.solvers import codec
from expsamplers.solvers.architecture import Architecture
from expsamplers.solvers.derivation import derive_plan
from expsamplers.solvers.fits import LEAST_PSNR, Coverage, Fit, Match, ScheduleRecord
from expsamplers.solvers.fitted_forecast import FittedForecast
from expsamplers.solvers.profile import Profile
from expsamplers.solvers.request import Request

LEAST_GAIN = 1.0  # a check takes luck off the gain, so any win that is left counts
_SCALE_TOLERANCE = 1.1
# How far the values per sample may differ. scripts/bench_requests.py shows that a larger canvas does no harm, but
# that a flow whose shift grows with its resolution has another profile there.
_SIZE_TOLERANCE, _SHIFTED_SIZE_TOLERANCE, _SHIFT_TOLERANCE = 4.5, 1.5, 1.25


def _is_near(value: float, measured: Sequence[float], factor: float) -> bool:
    return bool(measured) and min(measured) / factor <= value <= max(measured) * factor


@dataclass(frozen=True, repr=False)
class Calibration:
    """What was measured on one model. Pass it as `calibration=`, or print it for a summary.

    Attributes:
        schedule: The noise schedule that `calibrate` made it on. Any other is refused. None after `calibrate_forecast`.
        latent_shape: The shape of one sample in the first run.
        guidance: The guidance scales that were measured, where they are known.
        fits: A `Fit` for each named budget at each of those scales.
        profiles: One for each scale, from which plans for all other requests are derived.
        latent_shapes: The shape of one sample in any run.
        shifts: For a flow, the shift of any run.
        architecture: The network's class and sizes, if it was a pipeline's.
        match: The answer to `match_steps`, if that was asked.
        coverage: What it serves, where that does not follow from what it measured.
        forecasts: A `FittedForecast` for each speed-up, with what it promises.
        least_psnr: The decibels that `recommended_speedup` must promise.
    """

    schedule: ScheduleRecord | None
    latent_shape: tuple[int, ...]
    guidance: tuple[float, ...]
    fits: tuple[Fit, ...]
    profiles: tuple[Profile, ...] = ()
    latent_shapes: tuple[tuple[int, ...], ...] = ()
    architecture: Architecture | None = None
    match: Match | None = None
    shifts: tuple[float, ...] = ()
    coverage: Coverage | None = None
    forecasts: tuple[FittedForecast, ...] = ()
    least_psnr: float = LEAST_PSNR
    _stored: codec.Stored | None = field(default=None, init=False, compare=False)  # what it was loaded from

    def __post_init__(self) -> None:
        object.__setattr__(self, "latent_shapes", self.latent_shapes or (self.latent_shape,))

    @cached_property
    def _hash(self) -> int:
        return hash((self.fits, self.profiles, self.forecasts))

    def __hash__(self) -> int:
        return self._hash

    @property
    def recommended_steps(self) -> int | None:
        """The count that `match_steps` found; failing that, the largest named budget."""
        return self.match.steps if self.match else max((fit.steps for fit in self.fits), default=None)

    @property
    def recommended_speedup(self) -> float:
        """The greatest speed-up whose promise reaches `least_psnr` in every setting that was measured, or 1."""
        failed = {fit.speedup for fit in self.forecasts if fit.promised_psnr < self.least_psnr}
        return max({fit.speedup for fit in self.forecasts} - failed, default=1.0)

    def check(self, schedule: Schedule) -> None:
        """Refuse a schedule other than the one that was measured."""
        if self.schedule and not self.schedule.matches(other := ScheduleRecord.of(schedule)):
            raise ValueError(f"this calibration is for another noise schedule ({self.schedule}), not {other}")

    def check_architecture(self, architecture: Architecture | None) -> None:
        """Refuse another kind or size of network. A fine-tune or a LoRA has the same."""
        if self.architecture and architecture and (difference := self.architecture.difference(architecture)):
            raise ValueError(f"this calibration is for another architecture: {difference}")

    @property
    def serves_any_budget(self) -> bool:
        """Whether it has a profile, and so needs no other method for the budgets that were not fitted."""
        return bool(self.profiles)

    def covers_size(self, size: int, schedule: Schedule) -> bool:
        """Whether samples of this many values are near enough to the measured ones, however they are packed."""
        sizes = [math.prod(shape) for shape in self.latent_shapes]
        is_shifted = isinstance(schedule, FlowMatching) and not _is_near(schedule.shift, self.shifts, _SHIFT_TOLERANCE)
        if _is_near(size, sizes, _SHIFTED_SIZE_TOLERANCE if is_shifted else _SIZE_TOLERANCE):
            return True
        if not (self.coverage and self.coverage.is_any_size):
            return False
        fitted = f"the calibration was fitted on latents of shape {self.latent_shape}, and this has {size:,} values"
        warnings.warn(f"{fitted}; check it at this size with `expsamplers compare`", stacklevel=2)
        return True

    def covers_guidance(self, scale: float | None) -> bool:
        """An unknown scale is taken to be the measured one, if there is just one."""
        if scale is None:
            return len(self.profiles) <= 1
        if self.coverage:
            return self.coverage.lowest_scale <= max(1, scale) <= self.coverage.highest_scale
        if not self.guidance:
            return scale in (1, math.inf)
        return _is_near(max(1, scale), [max(1, each) for each in self.guidance], _SCALE_TOLERANCE)

    def plan_for(self, request: Request) -> Plan | str:
        """A plan that is known to beat the default sampler, or the reason why there is none."""
        if self.schedule is None:
            return "the calibration holds only forecasts; es.calibrate measures a model for our own sampler"
        if objection := self._objection(request):
            return objection
        scale, is_own_schedule = request.guidance, self.schedule.matches(ScheduleRecord.of(request.schedule))
        for fit in self.fits:
            is_near = scale is None or fit.guidance is None or _is_near(max(1, scale), [fit.guidance], _SCALE_TOLERANCE)
            if is_near and (plan := fit.plan_for(request, is_own_schedule)):
                checked = f"When it was checked, the default had {fit.gain:.2f} times its error"
                return replace(plan, reason=f"the fitted plan. {checked}")
        if isinstance(profile := self._profile_for(request), str):
            return profile
        checked = (
            f"When such plans were checked, the default had {profile.gain_at(request.steps):.2f} times their error"
        )
        return replace(derive_plan(profile, request), reason=f"a plan derived from the profile. {checked}")

    def _profile_for(self, request: Request) -> Profile | str:
        """The profile whose plans are known to beat the default on such a request, or the reason why there is none."""
        if not self.serves_any_budget:
            return "the calibration has no fitted plan for this request, and no profile"
        profile = self._profile_at(request.guidance)
        if objection := profile.objection(request):
            return objection
        if request.steps > profile.most_calls:
            return f"the calibration serves at most {profile.most_calls} calls"
        if profile.gain_at(request.steps) <= LEAST_GAIN:
            return "plans derived from the calibration did not beat the default when they were checked"
        return profile

    def _objection(self, request: Request) -> str | None:
        if not self.covers_guidance(request.guidance):
            if request.guidance is None:
                return "the calibration holds several guidance scales, and this run's is unknown: pass guidance="
            return f"guidance {request.guidance:g} is outside what the calibration measured"
        if request.size and not self.covers_size(request.size, request.schedule):
            return f"samples of {request.size:,} values are far from the size that the calibration measured"
        return None

    def _profile_at(self, scale: float | None) -> Profile:
        position = float(np.interp(scale, self.guidance, range(len(self.guidance)))) if scale and self.guidance else 0
        lower, share = int(position), position % 1
        return self.profiles[lower].blended(self.profiles[lower + 1], share) if share else self.profiles[lower]

    def __repr__(self) -> str:
        network = f" of a {self.architecture.network}" if self.architecture else ""
        shapes = " and ".join("×".join(map(str, shape)) for shape in self.latent_shapes)
        span = " to ".join(dict.fromkeys(f"{scale:g}" for scale in self.guidance[:1] + self.guidance[-1:]))
        lines = [f"A calibration{network}, for samples of about {shapes}{f', at guidance {span}' * bool(span)}."]

        def line(scale: float | None, text: str) -> str:
            return f"  {text}" if scale is None else f"  guidance {scale:g}, {text}"

        for profile in self.profiles:
            gains = ", ".join(f"{gain:.2f}× at {steps} calls" for steps, gain in profile.gains)
            served = [n for n in range(1, profile.most_calls + 1) if profile.gain_at(n) > LEAST_GAIN]
            use = f"used for {served[0]} to {served[-1]} calls" if served else "the default is kept"
            lines.append(line(profile.guidance, f"derived plans: {gains}; {use}"))
        for fit in self.fits:
            outcome = (
                f"{fit.gain:.2f}×"
                if fit.rows
                else f"dropped for no clear gain, at {fit.error:.3g} for the default's {fit.default_error:.3g}"
            )
            lines.append(line(fit.guidance, f"fitted for {fit.steps} calls: {outcome}"))
        if self.schedule:
            lines.append("1.50× means that the default sampler had 1.5 times the error, on runs that were kept out.")
            lines.append("A request that none of these plans serves gets the default sampler.")
        lines += [f"  {fit}" for fit in self.forecasts]
        if self.match:
            lines.append(str(self.match))
        elif self.forecasts:
            speedup, limit = self.recommended_speedup, f"{self.least_psnr:g} dB for nine pictures in ten"
            lines.append(
                f"We recommend speedup={speedup:g}, the greatest that reaches {limit}."
                if speedup > 1
                else f"No speed-up reaches {limit}."
            )
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """The file's content, as plain JSON values."""
        return copy.deepcopy(dict(self._stored)) if self._stored else codec.encode(vars(self))

    @classmethod
    def from_dict(cls, stored: codec.Stored) -> Calibration:
        """The inverse of `to_dict`. Content that was changed since is refused."""
        calibration = cls(**codec.decode(stored))
        object.__setattr__(calibration, "_stored", copy.deepcopy(stored))
        return calibration

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON file, atomically."""
        codec.write(path, self.to_dict())

    @classmethod
    def load(cls, source: str | os.PathLike[str]) -> Calibration:
        """Read a file that `save` wrote. It is plain JSON, so no code runs.

        `source` is a file, or a folder or Hub repository that holds a `calibration.json`, or "owner/name/file.json".
        """
        try:
            return cls.from_dict(codec.read(codec.locate(source)))
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from error


class UnusedCalibrationWarning(UserWarning):
    """A calibration was given, and does not serve the request."""


def warn_if_unused(cause: str | None, given: set[str] | None = None) -> None:
    """Warn once for each cause. A scheduler or a sampler keeps those `given`; for a function, Python's filter does."""
    if cause and cause not in (given or ()):
        warnings.warn(f"The calibration was not used: {cause}.", UnusedCalibrationWarning, stacklevel=1)
        if given is not None:
            given.add(cause)


CalibrationSource = Calibration | str | os.PathLike[str] | None


def as_calibration(source: CalibrationSource) -> Calibration | None:
    return Calibration.load(source) if isinstance(source, str | os.PathLike) else source
