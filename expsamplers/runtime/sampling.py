"""`sample()` and `invert()`, for any torch callable."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from expsamplers.core.grids import Grid, as_array, karras
from expsamplers.core.schedules import Schedule, check_schedule
from expsamplers.runtime.engine import Engine
from expsamplers.runtime.guidance import Model, guidance_of
from expsamplers.runtime.loop import Callback, run, time_format
from expsamplers.runtime.noise import Generators, NoiseSource, Seed, check_seed
from expsamplers.runtime.ownership import owned
from expsamplers.runtime.thresholding import Threshold
from expsamplers.solvers.calibration import Calibration, CalibrationSource, as_calibration, warn_if_unused
from expsamplers.solvers.churn import Churn
from expsamplers.solvers.default import INVERSION_METHOD
from expsamplers.solvers.methods import Method
from expsamplers.solvers.planner import Solver, choose_inverse_plan, choose_plan
from expsamplers.solvers.request import Request, check_guidance

_PLAIN = frozenset({type(None), bool, int, float, str})


def sample(
    model: Model,
    noise: Tensor,
    *,
    schedule: Schedule,
    steps: int | None = None,
    method: str | Method | None = None,
    grid: str | Grid | None = None,
    rho: float | None = None,
    prediction: str | None = None,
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
            By default "epsilon"; for `FlowMatching(noise_at_zero=True)`, "flow", which is then x0 − ε.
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
    check_schedule(schedule)
    check_seed(seed)
    check_guidance(guidance)
    if noise_fn and not (generator is None and seed is None):
        raise ValueError("noise_fn takes the place of generator and seed; pass one or the other")
    asked = (
        schedule,
        steps,
        method,
        grid,
        rho,
        prediction,
        start,
        end,
        denoise_final,
        timesteps,
        sigmas,
        threshold,
        churn,
    )
    # A policy makes the same request in every cycle of its control loop. Lists and the user's code may change.
    is_plain = _PLAIN.issuperset(map(type, asked[1:]))
    engine = (partial(owned, _remembered_engine) if is_plain else _engine)(
        *asked,
        as_calibration(calibration),
        time_format(noise, integer_timesteps),
        guidance_of(model) if guidance is None else guidance,
        math.prod(noise.shape[1:]),
    )
    warn_if_unused(engine.plan.unused_calibration)
    scale = schedule.noise_scale(engine.plan.levels[0]) if start is None else 1
    with torch.set_grad_enabled(grad):
        x = noise if scale == 1 else noise * scale
        return run(engine, model, x, integer_timesteps, noise_fn or NoiseSource(seed, generator), callback, progress)


def _engine(
    schedule: Schedule,
    steps: int | None,
    method: str | Method | None,
    grid: str | Grid | None,
    rho: float | None,
    prediction: str | None,
    start: float | None,
    end: float | None,
    denoise_final: bool,
    timesteps: Any,
    sigmas: Any,
    threshold: Threshold | None,
    churn: float | Churn | None,
    calibration: Calibration | None,
    time_format: str,
    guidance: float | None,
    size: int,
) -> Engine:
    churn = churn if isinstance(churn, Churn) else Churn(churn) if churn else None
    solver = _with_rho(Solver(method, grid, calibration, churn=churn), rho)
    if calibration:
        calibration.check(schedule)
    start, end = (None if t is None else schedule.model_time(t) for t in (start, end))
    timesteps = None if timesteps is None else schedule.model_time(as_array(timesteps))
    request = Request.read(schedule, steps, timesteps, sigmas, denoise_final, start, end)
    if solver.grid and request.times:
        raise ValueError("timesteps and sigmas take the place of a grid; pass one or the other")
    plan = choose_plan(replace(request, time_format=time_format, guidance=guidance, size=size), solver)
    return Engine(plan, schedule, prediction or schedule.usual_prediction, threshold)


_remembered_engine = lru_cache(maxsize=32, typed=True)(_engine)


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
    prediction: str | None = None,
    integer_timesteps: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
    grad: bool = False,
) -> Tensor:
    """The unit noise from which `sample()` makes `image`: the same ODE, solved upwards in `steps` calls.

    The arguments are those of `sample()`. The method must be deterministic.
    """
    check_schedule(schedule)
    request = Request.read(schedule, steps, denoise_final=False)
    request = replace(request, time_format=time_format(image, integer_timesteps), size=math.prod(image.shape[1:]))
    plan = choose_inverse_plan(request, Solver(method or INVERSION_METHOD, grid))
    engine = Engine(plan, schedule, prediction or schedule.usual_prediction)
    with torch.set_grad_enabled(grad):
        x = run(engine, model, image * plan.levels[0].alpha, integer_timesteps, callback=callback, progress=progress)
        return x / schedule.noise_scale(plan.levels[-1])
