"""`sample()` and `invert()`, for any torch callable."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from expsamplers.core.grids import Grid, karras
from expsamplers.core.schedules import Schedule
from expsamplers.methods import Method
from expsamplers.methods.churn import Churn
from expsamplers.methods.default import INVERSION_METHOD
from expsamplers.planning.calibration import CalibrationSource, as_calibration
from expsamplers.planning.planner import Solver, choose_inverse_plan, choose_plan
from expsamplers.planning.request import Request, check_guidance
from expsamplers.runtime.engine import Engine
from expsamplers.runtime.guidance import Model, guidance_of
from expsamplers.runtime.loop import Callback, run, time_format
from expsamplers.runtime.noise import Generators, NoiseSource, Seed, check_seed
from expsamplers.runtime.thresholding import Threshold


def sample(
    model: Model,
    noise: Tensor,
    *,
    schedule: Schedule,
    steps: int | None = None,
    method: str | Method | None = None,
    grid: str | Grid | None = None,
    rho: float | None = None,
    prediction: str = "epsilon",
    start: float | None = None,
    end: float | None = None,
    denoise_final: bool = True,
    timesteps: Sequence[float] | None = None,
    sigmas: Sequence[float] | None = None,
    integer_timesteps: bool = False,
    calibration: CalibrationSource = None,
    guidance: float | None = None,
    threshold: Threshold | None = None,
    churn: float | Churn | None = None,
    noise_fn: Callable[[Tensor], Tensor] | None = None,
    generator: Generators = None,
    seed: Seed = None,
    callback: Callback | None = None,
    progress: bool = False,
    grad: bool = False,
) -> Tensor:
    """Turn unit noise into samples of the same shape, dtype and device.

    Args:
        model: `model(x, t)`, where `t` holds one time per sample.
        noise: Standard normal values, batch first. With `start`, the state at that time instead.
        schedule: The noise schedule that the model was trained on.
        steps: The number of model calls.
        method: A key of `METHODS`, a UI's name for one, or a `Method`. None chooses.
        grid: A key of `GRIDS`, or a function `grid(schedule, count)` that gives falling times. None chooses.
        rho: The exponent of the Karras grid, which is 7 unless given.
        prediction: What the model returns: "epsilon", "v", "x0", "score", "flow" (ε − x0) or "reversed_flow".
        start: The time of a partly noised sample, α·x0 + σ·ε, to begin from. All `steps` calls lie below it.
        end: The time to stop at.
        denoise_final: End at σ = 0. Otherwise end at the schedule's lowest level.
        timesteps: Instead of a grid, the time of each call.
        sigmas: Instead of a grid, σ/α of each call and of the end; for a flow, the unshifted σ of each call.
        integer_timesteps: Round the grid, and pass `t` as int64.
        calibration: A `Calibration` or its path.
        guidance: The guidance scale, if `model` guides without being a `Guidance`.
        threshold: A function of each predicted x0, such as `DynamicThreshold()`.
        churn: Noise added before each step of a method without history: Karras's S_churn, or a `Churn`.
        noise_fn: Given the state, returns unit noise like it. It takes the place of `generator` and `seed`.
        generator: One generator, or one per sample, for a stochastic method.
        seed: Used if there is no generator: one seed, or one per sample.
        callback: Gets a `Step` after each call. A tensor that it returns replaces the state.
        progress: Show a progress bar.
        grad: Let gradients flow to the noise and to the model's parameters.
    """
    check_seed(seed)
    check_guidance(guidance)
    if noise_fn and not (generator is None and seed is None):
        raise ValueError("noise_fn takes the place of generator and seed; pass one or the other")
    churn = churn if isinstance(churn, Churn) else Churn(churn) if churn else None
    solver = _with_rho(Solver(method, grid, as_calibration(calibration), churn=churn), rho)
    if solver.calibration:
        solver.calibration.check(schedule)
    request = replace(
        Request.read(schedule, steps, timesteps, sigmas, denoise_final, start, end),
        time_format=time_format(noise, integer_timesteps),
        guidance=guidance_of(model) if guidance is None else guidance,
        size=math.prod(noise.shape[1:]),
    )
    if solver.grid and request.times:
        raise ValueError("timesteps and sigmas take the place of a grid; pass one or the other")
    plan = choose_plan(request, solver)
    engine = Engine(plan, schedule, prediction, threshold)
    scale = schedule.noise_scale(plan.levels[0]) if start is None else 1
    with torch.set_grad_enabled(grad):
        x = noise if scale == 1 else noise * scale
        return run(engine, model, x, integer_timesteps, noise_fn or NoiseSource(seed, generator), callback, progress)


def _with_rho(solver: Solver, rho: float | None) -> Solver:
    if rho is None:
        return solver
    if solver.grid not in (None, "karras") or not 0 < rho < math.inf:
        raise ValueError(f"rho is the Karras grid's exponent, and positive; got rho={rho} with grid={solver.grid!r}")
    return replace(solver, grid=partial(karras, rho=rho))


def invert(
    model: Model,
    image: Tensor,
    *,
    schedule: Schedule,
    steps: int,
    method: str | Method | None = None,
    grid: str | Grid | None = None,
    prediction: str = "epsilon",
    integer_timesteps: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
    grad: bool = False,
) -> Tensor:
    """The unit noise from which `sample()` makes `image`: the same ODE, solved upwards in `steps` calls.

    The arguments are those of `sample()`. The method must be deterministic.
    """
    request = Request.read(schedule, steps, denoise_final=False)
    request = replace(request, time_format=time_format(image, integer_timesteps), size=math.prod(image.shape[1:]))
    plan = choose_inverse_plan(request, Solver(method or INVERSION_METHOD, grid))
    engine = Engine(plan, schedule, prediction)
    with torch.set_grad_enabled(grad):
        x = run(engine, model, image * plan.levels[0].alpha, integer_timesteps, callback=callback, progress=progress)
        return x / schedule.noise_scale(plan.levels[-1])
