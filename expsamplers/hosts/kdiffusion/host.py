"""What a host knows about a run, which it keeps on the denoiser that it hands to a sampler."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from expsamplers.core.host_run import HostRun
from expsamplers.core.schedules import EDM, Array, DiscreteVP, FlowMatching, Schedule
from expsamplers.solvers.calibration import Calibration, CalibrationSource, as_calibration

SD_BETAS = DiscreteVP.named("scaled_linear", 0.00085, 0.012)
SD_RANGE = (0.0291675, 14.614642)
_LEAST_STAGE = 5  # steps; fewer say too little about the whole run


class KSampler(Protocol):
    """The signature of k-diffusion's `sample_euler` and its kin."""

    def __call__(
        self,
        model: Callable[..., Tensor],
        x: Tensor,
        sigmas: Tensor | Sequence[float],
        extra_args: Mapping[str, Any] | None = None,
        callback: Callable[[dict[str, Any]], object] | None = None,
        disable: bool | None = None,
        noise_sampler: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor: ...


class Sampling(NamedTuple):
    """A model's kind and range of sigmas, and a flow's shift."""

    is_flow: bool
    lowest: float = SD_RANGE[0]
    highest: float = SD_RANGE[1]
    shift: float = 3.0

    @classmethod
    def of(cls, model_sampling: Any) -> Sampling:
        """From ComfyUI's object. Its `shift` is a logarithm for FLUX, so the level half way is asked for instead."""
        lowest, highest = float(model_sampling.sigma_min), float(model_sampling.sigma_max)
        if all(each.__name__ != "CONST" for each in type(model_sampling).__mro__):
            return cls(False, lowest, highest)
        middle = float(model_sampling.percent_to_sigma(0.5))
        return cls(True, lowest, highest, middle / (1 - middle))

    def schedule(self, sigmas: Array | None = None) -> Schedule:
        """The schedule whose time is σ, widened to hold the `sigmas`."""
        values = np.array([]) if sigmas is None else sigmas[sigmas > 0]
        if not self.is_flow:
            return EDM(values.min(initial=self.lowest), values.max(initial=self.highest))
        if values.max(initial=0) > 1:
            raise ValueError(f"a flow's sigmas are at most 1, not {values.max():g}; is flow=True right for this model?")
        return FlowMatching(self.shift, t_min=values.min(initial=1e-3))


class Host(NamedTuple):
    """What the denoiser and its arguments tell.

    Attributes:
        is_known: Whether the host told the model's kind. It is then a text model's, as in ComfyUI.
        is_fresh: Whether the host made new noise for this run, which a later stage does not get.
    """

    sampling: Sampling
    guidance: float | None
    seed: int | None
    is_known: bool
    is_fresh: bool
    is_masked: bool
    embedded_guidance: float | None

    def run(self, sigmas: Array, x: Tensor) -> HostRun:
        """The run over these sigmas, short of what its sampler does."""
        return HostRun(
            len(sigmas) - 1,
            self._whole_steps(sigmas),
            self.guidance,
            x[0].numel(),
            has_students=self.is_known or self.guidance is not None,
            embedded_guidance=self.embedded_guidance,
            is_masked=self.is_masked,
        )

    def _whole_steps(self, sigmas: Array) -> int | None:
        """A stage gets only its own sigmas. Its share of the model's timesteps tells about how many the run has."""
        steps, is_stage = len(sigmas) - 1, sigmas[-1] > 0 or not self.is_fresh
        if not (self.is_known and is_stage and steps >= _LEAST_STAGE and sigmas[0] > sigmas[-1]):
            return None
        ends = sigmas[[0, -1]]
        if self.sampling.is_flow:
            first, last = ends / (ends + self.sampling.shift * (1 - ends))
        else:
            first, last = SD_BETAS.time(ends.clip(1e-6)) / SD_BETAS.t_max
        return int(steps / max(first - last, 0.1))


def read_host(model: Any, extra_args: Mapping[str, Any], flow: bool) -> Host:
    """ComfyUI wraps a guider, which wraps the model. A1111 and Forge pass the scale as an argument."""
    guider = getattr(model, "inner_model", None)
    model_sampling = getattr(getattr(guider, "inner_model", None), "model_sampling", None)
    sampling = Sampling(flow) if model_sampling is None else Sampling.of(model_sampling)
    if flow and not sampling.is_flow:
        raise ValueError("flow=True was given, but the host says that this model is not a flow")
    seed, noise = extra_args.get("seed"), getattr(model, "noise", None)
    return Host(
        sampling,
        _guidance(model, guider, extra_args),
        seed if isinstance(seed, int) else None,
        is_known=bool(model_sampling),
        is_fresh=isinstance(noise, Tensor) and bool(noise.any()),
        is_masked=extra_args.get("denoise_mask") is not None,
        embedded_guidance=next((each["guidance"] for each in _conditions(model) if each.get("guidance")), None),
    )


def _conditions(model: Any) -> list[Mapping[str, Any]]:
    by_role = getattr(getattr(model, "inner_model", None), "conds", None)
    return [each for role in by_role.values() for each in role or ()] if isinstance(by_role, dict) else []


def conditions_in_force(model: Any, sigma: float) -> list[Any]:
    """ComfyUI's conditionings that apply at this level, and whether each ControlNet does."""
    found: list[Any] = []
    for condition in _conditions(model):
        if condition.get("timestep_end", 0) <= sigma <= condition.get("timestep_start", math.inf):
            found.append(id(condition))
            control = condition.get("control")
            while control is not None:
                first, last = getattr(control, "timestep_range", None) or (math.inf, 0)
                found.append(bool(last <= sigma <= first))
                control = getattr(control, "previous_controlnet", None)
    return found


def _guidance(model: Any, guider: Any, extra_args: Mapping[str, Any]) -> float | None:
    job: Any = getattr(model, "p", None)
    if getattr(job, "is_hr_pass", False) and hasattr(job, "hr_cfg"):  # Forge's second pass ignores the argument
        scale = job.hr_cfg
    elif hasattr(guider, "cfg1"):  # ComfyUI's dual guider leaves `cfg` at 1
        scale = guider.cfg1 * guider.cfg2 if getattr(guider, "nested", False) else max(guider.cfg1, guider.cfg2)
    else:
        scale = extra_args.get("cond_scale", getattr(guider, "cfg", None))
    return float(scale) if isinstance(scale, Real) else None


def usable(source: CalibrationSource, flow: bool | None) -> Calibration | None:
    """The calibration, unless it cannot serve in the space of sigmas, or is for the other kind of model."""
    calibration = as_calibration(source)
    if calibration and any(fit.rows and not fit.levels for fit in calibration.fits):
        raise ValueError("a version 1 calibration knows only timesteps, and no sigmas; calibrate again")
    if calibration and calibration.schedule and flow is not None and calibration.schedule.flow != flow:
        raise ValueError(f"this calibration is for {calibration.schedule}, so it needs flow={not flow}")
    return calibration


def check_range(calibration: Calibration | None, sampling: Sampling) -> None:
    """Refuse a calibration of a diffusion whose top is another. All stand-ins for infinity count as one."""
    if calibration and calibration.schedule and not sampling.is_flow:
        measured, highest = (min(each, 1e3) for each in (calibration.schedule.ratio_range[1], sampling.highest))
        if not math.isclose(measured, highest, rel_tol=0.01):
            raise ValueError(f"this calibration is for a model whose sigmas reach {measured:.4g}, not {highest:.4g}")
