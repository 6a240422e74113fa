"""`sample()` and `invert()`, for any torch callable."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from expsamplers.core.schedules import Schedule
from expsamplers.methods import Method
from expsamplers.methods.default import INVERSION_METHOD
from expsamplers.planning.calibration import Calibration
from expsamplers.planning.planner import Solver, choose_inverse_plan, choose_plan
from expsamplers.planning.request import Request
from expsamplers.runtime.engine import Engine
from expsamplers.runtime.guidance import Model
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
    grid: str | None = None,
    prediction: str = "epsilon",
    denoise_final: bool = True,
    timesteps: Sequence[float] | None = None,
    sigmas: Sequence[float] | None = None,
    integer_timesteps: bool = False,
    calibration: Calibration | None = None,
    threshold: Threshold | None = None,
    generator: Generators = None,
    seed: Seed = None,
    callback: Callback | None = None,
    progress: bool = False,
    grad: bool = False,
) -> Tensor:
    """Turn unit noise into samples of the same shape, dtype and device.

    Args:
        model: `model(x, t)`, where `t` holds one time per sample.
        noise: Standard normal values, batch first.
        schedule: The noise schedule that the model was trained on.
        steps: The number of model calls.
        method: A key of `METHODS`, a UI's name for one, or a `Method`. None chooses.
        grid: A key of `GRIDS`. None chooses.
        prediction: What the model returns: "epsilon", "v", "x0", "flow" (ε − x0) or "reversed_flow" (x0 − ε).
        denoise_final: End at σ = 0. Otherwise end at the schedule's lowest level.
        timesteps: Instead of a grid, the time of each call.
        sigmas: Instead of a grid, σ/α of each call and of the end; for a flow, the unshifted σ of each call.
        integer_timesteps: Round the grid, and pass `t` as int64.
        calibration: Fitted plans, used for the numbers of steps that they cover.
        threshold: A function of each predicted x0, such as `DynamicThreshold()`.
        generator: One generator, or one per sample, for a stochastic method.
        seed: Used if there is no generator: one seed, or one per sample.
        callback: Gets a `Step` after each call. A tensor that it returns replaces the state.
        progress: Show a progress bar.
        grad: Let gradients flow to the noise and to the model's parameters.
    """
    check_seed(seed)
    solver, request = Solver(method, grid, calibration), Request.read(schedule, steps, timesteps, sigmas, denoise_final)
    if solver.grid and request.times:
        raise ValueError("timesteps and sigmas take the place of a grid; pass one or the other")
    request = replace(request, time_format=time_format(noise, integer_timesteps), shape=tuple(noise.shape[1:]))
    plan = choose_plan(request, solver)
    engine, scale = Engine(plan, schedule, prediction, threshold), schedule.noise_scale(plan.levels[0])
    with torch.set_grad_enabled(grad):
        x = noise if scale == 1 else noise * scale
        return run(engine, model, x, integer_timesteps, NoiseSource(seed, generator), callback, progress)


def invert(
    model: Model,
    image: Tensor,
    *,
    schedule: Schedule,
    steps: int,
    method: str | Method | None = None,
    grid: str | None = None,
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
    request = replace(request, time_format=time_format(image, integer_timesteps))
    plan = choose_inverse_plan(request, Solver(method or INVERSION_METHOD, grid))
    engine = Engine(plan, schedule, prediction)
    with torch.set_grad_enabled(grad):
        x = run(engine, model, image * plan.levels[0].alpha, integer_timesteps, callback=callback, progress=progress)
        return x / schedule.noise_scale(plan.levels[-1])
