"""`sample()`, its CUDA graph, and `invert()`, for any torch callable."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from expsamplers.calibration_file import Calibration
from expsamplers.defaults import INVERSION_METHOD
from expsamplers.engine import Engine
from expsamplers.guidance import Guidance, Model, Site
from expsamplers.methods import Method
from expsamplers.noise import Generators, NoiseSource, Seed
from expsamplers.plan import Plan
from expsamplers.recipe import Recipe
from expsamplers.schedules import NOISE, Level, Schedule
from expsamplers.thresholding import Threshold


class Step(NamedTuple):
    """What a callback is told after a model call: the new state `x` at `level`, and the predicted `x0`."""

    call: int
    level: Level
    x: Tensor
    x0: Tensor


Callback = Callable[[Step], Tensor | None]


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
    loop = prepare(
        noise, schedule, steps, method, grid, prediction, denoise_final,
        timesteps, sigmas, integer_timesteps, calibration, threshold,
    )  # fmt: skip
    with torch.set_grad_enabled(grad):
        return loop.run(model, noise, NoiseSource(seed, generator), callback, progress)


def prepare(
    noise: Tensor,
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
) -> "Loop":
    """The host's part of `sample()`, which a CUDA graph does once."""
    recipe = Recipe(method, grid, denoise_final, time_format(noise, integer_timesteps), calibration)
    if recipe.grid and not (timesteps is None and sigmas is None):
        raise ValueError("timesteps and sigmas take the place of a grid; pass one or the other")
    plan = recipe.plan(schedule, steps, timesteps, sigmas)
    return Loop(Engine(plan, schedule, prediction, threshold), schedule.noise_scale(plan.levels[0]), integer_timesteps)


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
    recipe = Recipe(method or INVERSION_METHOD, grid, False, time_format(image, integer_timesteps))
    solver = recipe.solver(schedule)
    if solver.stochastic:
        raise ValueError(f"inversion needs a deterministic method, not {method!r}")
    plan = solver.compile(schedule, recipe.ascending_levels(schedule, steps))
    # The image lies at σ = 0, where no model can be called. The first call stands in for that short step too.
    lowest, first = plan.levels[0], plan.rows[0]
    u, v = first.form.convert(NOISE, lowest)
    first = replace(first, a=first.a * (1 + lowest.sigma * u), b=(first.b[0] + first.a * lowest.sigma * v,))
    loop = Loop(
        Engine(Plan(plan.levels, (first, *plan.rows[1:])), schedule, prediction), lowest.alpha, integer_timesteps
    )
    with torch.set_grad_enabled(grad):
        return loop.run(model, image, callback=callback, progress=progress) / schedule.noise_scale(plan.levels[-1])


class Loop(NamedTuple):
    """One model call and one row, until the plan ends."""

    engine: Engine
    input_scale: float
    integer_timesteps: bool

    def run(
        self,
        model: Model,
        x: Tensor,
        draw_noise: Callable[[Tensor], Tensor] = torch.randn_like,
        callback: Callback | None = None,
        progress: bool = False,
    ) -> Tensor:
        engine, levels = self.engine, self.engine.plan.levels
        engine.rewind()
        x = x if self.input_scale == 1 else x * self.input_scale
        dtype = torch.int64 if self.integer_timesteps else torch.promote_types(x.dtype, torch.float32)
        memory: dict[str, Any] = {}
        calls = range(len(levels) - 1)
        for call in tqdm(calls, unit="call") if progress else calls:
            level = levels[call]
            t = torch.full((len(x),), level.t, dtype=dtype, device=x.device)
            if isinstance(model, Guidance):
                following = next((other for other in levels[call + 1 : call + 3] if other != level), level)
                output = model(x, t, Site(level, following, engine.output_form(call), memory))
            else:
                output = model(x, t)
            if not isinstance(output, Tensor):
                raise TypeError(f"the model must return a tensor, not a {type(output).__name__}")
            previous, x = x, engine.step(x, output, draw_noise)
            if callback:
                edited = callback(Step(call, levels[call + 1], x, engine.x0(call, previous, output).to(x.dtype)))
                x = edited if isinstance(edited, Tensor) else x
        return x


def time_format(x: Tensor, integer_timesteps: bool) -> str:
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.ndim):
        raise TypeError("the noise or image must be a floating-point torch tensor with a batch dimension")
    return "int64" if integer_timesteps else "float64" if x.dtype == torch.float64 else "float32"
