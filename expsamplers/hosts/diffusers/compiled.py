"""`step` as a torch operator, for `torch.compile`.

Traced, a step's coefficients would become constants of the graph, and each step would compile anew. As
one opaque operator it runs the same engine as in eager mode, and one graph serves every step and budget.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_schedulers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_keys = itertools.count()


def register(scheduler: Any) -> Tensor:
    """A handle by which `step` finds the scheduler. As a tensor, it does not tie a graph to one scheduler."""
    key = next(_keys)
    _schedulers[key] = scheduler
    with torch.inference_mode(False):
        return torch.tensor(key, device="cpu")


# A replayed CUDA graph would repeat one row for ever; the tag keeps the operator out of Inductor's graphs.
@torch.library.custom_op("expsamplers::step", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def step(handle: Tensor, model_output: Tensor, timestep: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
    results = _schedulers[int(handle)].step(model_output, timestep, sample)
    prev_sample, x0 = (_laid_out_like(sample, result) for result in results)
    return prev_sample, x0


@step.register_fake
def _(handle: Tensor, model_output: Tensor, timestep: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(sample), torch.empty_like(sample)


def _laid_out_like(sample: Tensor, result: Tensor) -> Tensor:
    """The compiler relies on the strides that the fake function promised."""
    return result if result.stride() == sample.stride() else torch.empty_like(sample).copy_(result)
