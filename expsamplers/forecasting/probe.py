"""Measuring a sampler: it is run on a few numbers, with a unit impulse in place of each prediction.

Each state that it then makes is a row of its own matrix. So a sampler is known by what it does, whatever its name.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from expsamplers.core.schedules import Array
from expsamplers.core.stepping import Stepping

_IMPULSE = 2.0**26  # beside it, any fresh noise is rounding
_QUIET_VALUES = 256  # which get no impulse, and so show that noise
_DRAWS = (torch.randn, torch.rand, torch.randint, torch.randn_like, torch.rand_like, torch.normal, Tensor.normal_)


class UnservedError(Exception):
    """The sampler does something that a forecast cannot follow. The message says what."""


class Probe:
    """Impulse 0 is the first state. The last value of each impulse is random, and checks that the sampler is linear."""

    def __init__(self, impulses: int, like: Tensor) -> None:
        self._impulses, self._device = impulses, like.device
        self._check = np.random.default_rng(0).normal(size=impulses)
        self.shape = (*[1] * (max(like.ndim, 2) - 1), impulses + _QUIET_VALUES + 1)
        self._made = 0

    def impulse(self) -> Tensor:
        if self._made == self._impulses:
            raise UnservedError("the sampler chooses its own steps")
        values = torch.zeros(self.shape[-1], device="cpu", dtype=torch.float32)
        values[self._made], values[-1] = _IMPULSE, _IMPULSE * self._check[self._made]
        self._made += 1
        return values.view(self.shape).to(self._device)

    def noise(self) -> Tensor:
        return torch.randn(self.shape, device=self._device)

    def read(self, states: Sequence[Tensor]) -> tuple[Array, Array]:
        """For each state, the weight of each impulse, and the fresh noise that it holds."""
        values = torch.stack(list(states)).reshape(len(states), -1).cpu().double().numpy()
        weights, check = values[:, : self._impulses] / _IMPULSE, values[:, -1] / _IMPULSE
        if not (np.abs(weights @ self._check - check) <= 1e-2 * np.abs(weights).sum(1)).all():
            raise UnservedError("the sampler is not linear in the model's outputs")
        return weights[:, : self._made], values[:, self._impulses : -1]


def stepping_from(weights: Array, noise: Array, columns: Sequence[int]) -> Stepping:
    """From `Probe.read` of the states at each call and at the end. `columns` are the impulses of those calls."""
    start = weights[:, 0]
    # What the state held before goes on by the same factor, be it noise or the first state.
    overlaps, lengths = (noise[1:] * noise[:-1]).sum(1), (noise[:-1] ** 2).sum(1)
    has_start = np.abs(start[:-1]) > 1e-4
    kept = np.where(has_start, start[1:], overlaps) / np.where(has_start, start[:-1], lengths + 1e-30)
    fresh = np.sqrt(((noise[1:] - kept[:, None] * noise[:-1]) ** 2).mean(1))
    is_rounding = fresh < 1e-3 * np.sqrt((noise[1:] ** 2).mean(1))
    return Stepping(start[1:], np.tril(weights[1:, columns]), kept, np.where(is_rounding, 0.0, fresh))


class OwnRandomness(TorchFunctionMode):
    """While this lasts, draws leave the user's generators as they were, the global one included."""

    def __init__(self) -> None:
        super().__init__()
        self._ours: dict[torch.device, torch.Generator] = {}
        self._theirs: dict[torch.Generator, Tensor] = {}

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), keywords: Any = None) -> Any:
        keywords = dict(keywords or {})
        if (generator := keywords.get("generator")) is not None:
            self._theirs.setdefault(generator, generator.get_state())
        elif function in _DRAWS:
            like = next((each.device for each in args if isinstance(each, Tensor)), torch.get_default_device())
            device = torch.device(keywords.get("device") or like)
            keywords["generator"] = self._ours.setdefault(device, torch.Generator(device).manual_seed(0))
        return function(*args, **keywords)

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        for generator, state in self._theirs.items():
            generator.set_state(state)
