"""The sampling loop: one model call and one row, until the plan ends."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from expsamplers.core.levels import Level
from expsamplers.runtime.engine import Engine, Run
from expsamplers.runtime.guidance import CallContext, Guidance, Model


class Step(NamedTuple):
    """What a callback is told after a model call: the new state `x` at `level`, and the predicted `x0`."""

    call: int
    level: Level
    x: Tensor
    x0: Tensor


Callback = Callable[[Step], Tensor | None]


def time_format(x: Tensor, integer_timesteps: bool) -> str:
    """What `run` rounds the model's times to, for samples like `x`."""
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.ndim):
        raise TypeError("the noise or image must be a floating-point torch tensor with a batch dimension")
    return "int64" if integer_timesteps else "float64" if x.dtype == torch.float64 else "float32"


def run(
    engine: Engine,
    model: Model,
    x: Tensor,
    integer_timesteps: bool = False,
    draw_noise: Callable[[Tensor], Tensor] = torch.randn_like,
    callback: Callback | None = None,
    progress: bool = False,
) -> Tensor:
    """Take `x` from the plan's first level to its last."""
    levels, holder = engine.plan.levels, Run()
    dtype = torch.int64 if integer_timesteps else torch.promote_types(x.dtype, torch.float32)
    shape = x.shape[:1]
    memory: dict[str, Tensor] = {}
    calls = range(len(levels) - 1)
    for call in tqdm(calls, unit="call") if progress else calls:
        level = levels[call]
        t = torch.full(shape, engine.times[call], dtype=dtype, device=x.device)
        if isinstance(model, Guidance):
            following = next((other for other in levels[call + 1 : call + 3] if other != level), level)
            output = model(x, t, CallContext(level, following, engine.times[call], engine.output_forms[call], memory))
        else:
            output = model(x, t)
        if not isinstance(output, Tensor):
            raise TypeError(f"the model must return a tensor, not a {type(output).__name__}")
        x, prediction = engine.step(holder, x, output, draw_noise)
        if callback:
            edited = callback(Step(call, levels[call + 1], x, prediction.x0().to(x.dtype)))
            x = edited if isinstance(edited, Tensor) else x
        del prediction  # so that the next step can reuse its memory
    return x
