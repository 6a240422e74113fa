"""`k_sampler`: our methods and calibrations, as a host's sampler."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from expsamplers.core.grids import as_array, descending
from expsamplers.core.plan import Plan
from expsamplers.core.schedules import Array, Schedule
from expsamplers.hosts.kdiffusion.host import KSampler, check_range, read_host, usable
from expsamplers.runtime import loop
from expsamplers.runtime.engine import Engine
from expsamplers.runtime.noise import NoiseSource
from expsamplers.solvers.calibration import CalibrationSource, warn_if_unused
from expsamplers.solvers.default import INVERSION_METHOD
from expsamplers.solvers.methods import Method
from expsamplers.solvers.planner import Solver, choose_plan
from expsamplers.solvers.request import Request, check_guidance


def k_sampler(
    method: str | Method | None = None,
    calibration: CalibrationSource = None,
    flow: bool = False,
    guidance: float | None = None,
    distilled: bool | None = None,
    on_plan: Callable[[Plan], object] | None = None,
) -> KSampler:
    """A function `sampler(denoiser, x, sigmas, extra_args, callback, disable, noise_sampler)`, as in k-diffusion.

    `denoiser(x, sigma, **extra_args)` predicts x0. The run goes from the first sigma to the last, which need not be 0.
    Each interval is one step, as there, so Heun makes two calls in each. Rising sigmas invert a picture.

    Args:
        method: A key of `METHODS`, a UI's name for one, or a `Method`. None chooses.
        calibration: A `Calibration` or its path. It gains most on the sigmas from `k_sigmas`.
        flow: Whether the state is (1 − σ)·x0 + σ·ε, as for FLUX and SD3, and not x0 + σ·ε. ComfyUI tells by itself.
        guidance: The guidance scale. None looks for it where A1111, Forge and ComfyUI keep it.
        distilled: Whether the model is distilled for few steps, and so runs first order. With None, a short run without
            real guidance does, if the host tells the scale.
        on_plan: Is shown each run's `Plan`, whose `reason` says what runs.
    """
    check_guidance(guidance)
    chosen = Solver(method, None, usable(calibration, flow or None))
    if chosen.grid:
        raise ValueError(
            f"{method!r} names a grid, but a sampler is given its sigmas; "
            f"use k_sampler({chosen.method!r}) with k_sigmas(steps, grid={chosen.grid!r})"
        )

    warned: set[str] = set()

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
        values, extra = as_array(sigmas), extra_args or {}
        if values.min() < 0:
            raise ValueError(f"sigmas cannot be negative, but one is {values.min():g}")
        host = read_host(model, extra, flow)
        usable(chosen.calibration, host.sampling.is_flow)
        check_range(chosen.calibration if host.is_known else None, host.sampling)
        host_run = replace(
            host._replace(guidance=host.guidance if guidance is None else guidance).run(values, x),
            is_distilled=distilled,
        )
        schedule = host.sampling.schedule(values)
        request = Request(
            schedule, 1, guidance=host_run.guidance, size=host_run.size, time_format=loop.time_format(x, False)
        )
        cause = host_run.student_cause(bool(chosen.calibration)) if distilled or not chosen.method else None
        solver = chosen.for_student() if cause else chosen
        plan, step_starts = (
            _inverse(request, solver, values) if values[0] < values[-1] else _forward(request, solver, values)
        )
        plan = replace(plan, reason=f"{plan.reason}, because {cause}") if cause else plan
        warn_if_unused(cause if chosen.calibration and cause else plan.unused_calibration, warned)
        if on_plan:
            on_plan(plan)
        run = _HostCalls(plan, step_starts, x, callback)
        fresh_noise = run.noise_from(noise_sampler) if noise_sampler else NoiseSource(host.seed)
        progress = sys.stderr.isatty() if disable is None else not disable
        engine = Engine(plan, schedule, "x0")
        result = loop.run(engine, run.denoiser(model, extra), x, draw_noise=fresh_noise, progress=progress)
        return _with_mask_kept(result, run.denoised, extra.get("denoise_mask")) if values[-1] == 0 else result

    return sampler


def _forward(request: Request, solver: Solver, sigmas: Array) -> tuple[Plan, list[int]]:
    """The plan, and the calls with which the host's steps begin."""
    schedule, method, last = request.schedule, solver.method_for(request), float(sigmas[-1]) or None
    times = method.with_stages(schedule, descending(sigmas, "sigmas")[:-1], last)
    plan = choose_plan(replace(request, last=last).at(times), solver)
    return plan, method.step_starts(schedule, plan.levels)


def _inverse(request: Request, solver: Solver, sigmas: Array) -> tuple[Plan, list[int]]:
    """No model can be called at σ = 0, so ComfyUI's FlipSigmas begins at 0.0001 instead. So do we."""
    schedule: Schedule = request.schedule
    method = replace(solver, method=solver.method or INVERSION_METHOD, calibration=None).method_for(request)
    if method.stochastic:
        raise ValueError(f"rising sigmas invert a picture, which needs a deterministic method, not {solver.method!r}")
    rising = descending(sigmas[::-1], "sigmas that begin below their end, once reversed,")[::-1]
    rising = np.append(rising[0] or min(1e-4, rising[1] / 2), rising[1:])
    plan = method.compile(schedule, schedule.levels(rising))
    unused = "an inversion has no calibrated plan" if solver.calibration else None
    return replace(plan, reason="an inversion on the given levels", unused_calibration=unused), list(range(len(rising)))


def _with_mask_kept(result: Tensor, denoised: Tensor, mask: Tensor | None) -> Tensor:
    """ComfyUI keeps a region by returning it as x0. A calibrated last row adds to that, and would move it."""
    return result if mask is None else torch.lerp(denoised.to(result), result, mask.to(result))


class _HostCalls:
    """Calls the host back as its own samplers do: once for each step, and for the noise between two sigmas."""

    def __init__(
        self, plan: Plan, step_starts: list[int], x: Tensor, callback: Callable[[dict[str, Any]], object] | None
    ) -> None:
        dtype = torch.promote_types(x.dtype, torch.float32)
        self._sigmas = torch.tensor([level.sigma for level in plan.levels], dtype=dtype).to(x.device)
        self._steps, self._callback = {call: step for step, call in enumerate(step_starts)}, callback
        self._call, self._noised_to, self.denoised = -1, 0, x

    def denoiser(self, model: Callable[..., Tensor], extra: Mapping[str, Any]) -> Callable[[Tensor, Tensor], Tensor]:
        def denoise(x: Tensor, sigma: Tensor) -> Tensor:
            self._call += 1
            self.denoised = model(x, sigma, **extra)
            if self._callback and self._call in self._steps:
                step, level = self._steps[self._call], self._sigmas[self._call]
                self._callback({"x": x, "i": step, "sigma": level, "sigma_hat": level, "denoised": self.denoised})
            return self.denoised

        return denoise

    def noise_from(self, noise_sampler: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def draw(like: Tensor) -> Tensor:
            start, self._noised_to = self._noised_to, self._call + 1
            return noise_sampler(self._sigmas[start], self._sigmas[self._noised_to])

        return draw
