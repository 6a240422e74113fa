"""The sampler function that k-diffusion, ComfyUI, A1111 and Forge call, in their space of sigmas."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from expsamplers.core.grids import Grid, check_steps, descending
from expsamplers.core.schedules import EDM, FlowMatching, Schedule
from expsamplers.methods import Method
from expsamplers.planning.calibration import Calibration, CalibrationSource, as_calibration
from expsamplers.planning.planner import Solver, choose_plan
from expsamplers.planning.request import Request, check_guidance
from expsamplers.runtime import loop
from expsamplers.runtime.engine import Engine

_SD_RANGE = (0.0291675, 14.614642)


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


def _usable(source: CalibrationSource, flow: bool) -> Calibration | None:
    calibration = as_calibration(source)
    if calibration and any(fit.rows and not fit.levels for fit in calibration.fits):
        raise ValueError("a version 1 calibration knows only timesteps, and no sigmas; calibrate again")
    if calibration and calibration.schedule.flow != flow:
        raise ValueError(f"this calibration is for {calibration.schedule}, so it needs flow={not flow}")
    return calibration


def _schedule_around(sigmas: np.ndarray, flow: bool) -> Schedule:
    """The caller does not say what range its model has. Stable Diffusion's stands in, widened to hold the sigmas."""
    lowest = sigmas[sigmas > 0].min()
    if not flow:
        return EDM(min(lowest, _SD_RANGE[0]), max(sigmas[0], _SD_RANGE[1]))
    if sigmas[0] > 1:
        raise ValueError(f"a flow's sigmas are at most 1, not {sigmas[0]:g}; is flow=True right for this model?")
    return FlowMatching(t_min=min(lowest, 1e-3))


def _guidance_in(model: Any, extra_args: Mapping[str, Any]) -> float | None:
    """A1111 and Forge pass the scale to the denoiser, and ComfyUI keeps it on the guider inside."""
    scale = extra_args.get("cond_scale", getattr(getattr(model, "inner_model", None), "cfg", None))
    return float(scale) if isinstance(scale, int | float) else None


def k_sampler(
    method: str | Method | None = None,
    calibration: CalibrationSource = None,
    flow: bool = False,
    guidance: float | None = None,
) -> KSampler:
    """A function `sampler(denoiser, x, sigmas, extra_args, callback, disable, noise_sampler)`, as in k-diffusion.

    `denoiser(x, sigma, **extra_args)` predicts x0. The run goes from the first sigma to the last, which need not be 0.
    Each interval is one step, as there, so Heun makes two calls in each.

    Args:
        method: A key of `METHODS`, a UI's name for one, or a `Method`. None chooses.
        calibration: A `Calibration` or its path. It gains most on the sigmas from `k_sigmas`.
        flow: Whether the state is (1 − σ)·x0 + σ·ε, as for FLUX and SD3. Otherwise it is x0 + σ·ε.
        guidance: The guidance scale. None looks for it where A1111, Forge and ComfyUI keep it.
    """
    check_guidance(guidance)
    solver = Solver(method, None, _usable(calibration, flow))
    if solver.grid:
        raise ValueError(f"{method!r} names a grid, but a sampler is given its sigmas; pass that name to k_sigmas")

    @torch.no_grad()
    def sampler(
        model: Callable[..., Tensor],
        x: Tensor,
        sigmas: Tensor | Sequence[float],
        extra_args: Mapping[str, Any] | None = None,
        callback: Callable[[dict[str, Any]], object] | None = None,
        disable: bool | None = None,
        noise_sampler: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        if len(sigmas) < 2:
            return x
        values, extra = descending(sigmas, "sigmas"), extra_args or {}
        if values[-1] < 0:
            raise ValueError(f"sigmas cannot be negative, but the last is {values[-1]:g}")
        schedule, last = _schedule_around(values, flow), float(values[-1]) or None
        scale = _guidance_in(model, extra) if guidance is None else guidance
        request = Request(
            schedule, 1, last=last, guidance=scale, size=x[0].numel(), time_format=loop.time_format(x, False)
        )
        times = solver.method_for(request).with_stages(schedule, values[:-1], last)
        plan = choose_plan(replace(request, steps=len(times), times=tuple(times.tolist())), solver)
        steps = {call: step for step, call in enumerate(solver.method_for(request).step_starts(schedule, plan.levels))}
        levels = torch.tensor(
            [level.sigma for level in plan.levels], dtype=torch.promote_types(x.dtype, torch.float32)
        ).to(x.device)
        call, noised_to = -1, 0

        def denoise(x: Tensor, sigma: Tensor) -> Tensor:
            nonlocal call
            call += 1
            denoised = model(x, sigma, **extra)
            if callback and call in steps:
                callback(
                    {"x": x, "i": steps[call], "sigma": levels[call], "sigma_hat": levels[call], "denoised": denoised}
                )
            return denoised

        def draw_noise(like: Tensor) -> Tensor:
            nonlocal noised_to
            start, noised_to = noised_to, call + 1
            return noise_sampler(levels[start], levels[noised_to]) if noise_sampler else torch.randn_like(like)

        progress = sys.stderr.isatty() if disable is None else not disable
        return loop.run(Engine(plan, schedule, "x0"), denoise, x, draw_noise=draw_noise, progress=progress)

    return sampler


def k_sigmas(
    steps: int,
    sigma_min: float | None = None,
    sigma_max: float | None = None,
    *,
    calibration: CalibrationSource = None,
    flow: bool = False,
    shift: float = 3.0,
    grid: str | Grid | None = None,
    guidance: float | None = None,
    latent_shape: Sequence[int] | None = None,
    first: float | None = None,
    last: float = 0.0,
) -> Tensor:
    """The `steps` + 1 sigmas that the default sampler, or the calibration, would choose.

    Args:
        steps: The number of steps.
        sigma_min: The model's lowest sigma. By default the calibration's, or Stable Diffusion's. Not for a flow.
        sigma_max: The same for its highest.
        calibration: As for `k_sampler`.
        flow: As for `k_sampler`.
        shift: A flow's shift.
        grid: A key of `GRIDS`, in place of our choice.
        guidance: The guidance scale, which a calibration of several scales needs.
        latent_shape: The shape of one sample. A large latent gets higher levels.
        first: The sigma to start from, for img2img or a second stage.
        last: The sigma to stop at.
    """
    check_guidance(guidance)
    measured = _usable(calibration, flow)
    low, high = measured.schedule.ratio_range if measured else _SD_RANGE
    schedule: Schedule = (
        FlowMatching(shift) if flow else EDM(float(sigma_min or low), float(sigma_max or min(high, 1e4)))
    )
    if math.isclose(first or 0, schedule.t_max, rel_tol=1e-5):
        first = None
    request = Request.read(schedule, check_steps(steps), start=first, end=last or None)
    size = None if latent_shape is None else math.prod(latent_shape)
    plan = choose_plan(replace(request, guidance=guidance, size=size), Solver(None, grid, measured))
    return torch.tensor([level.sigma for level in plan.levels], dtype=torch.float32)
