"""Classifier-free guidance and its variants, as wrappers that turn `model(x, t, condition)` into `model(x, t)`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from expsamplers.core.levels import DATA, Form, Level
from expsamplers.runtime import conditions
from expsamplers.runtime.ownership import owned

Model = Callable[[Tensor, Tensor], Tensor]
Scale = float | Sequence[float] | Tensor


class CallContext(NamedTuple):
    """What `sample()` knows about a model call, all of it on the host."""

    level: Level
    next_level: Level  # the next one that differs
    time: float  # as the model is told it
    output: Form
    memory: dict[str, Tensor]  # lasts for one run


def _per_sample(reduce: Callable[..., Tensor], x: Tensor) -> Tensor:
    return reduce(x.reshape(len(x), -1), dim=1).view(-1, *[1] * (x.ndim - 1))


@lru_cache(maxsize=8)
def _on_device(scales: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Copied once, and not at each call."""
    with torch.inference_mode(False):
        return torch.tensor(scales, dtype=dtype, device=device)


@dataclass(frozen=True)
class Guidance:
    """Classifier-free guidance: ε∅ + scale·(εc − ε∅) (Ho and Salimans 2022, arXiv:2207.12598).

    At `scale` 1, and outside `interval`, only the conditional branch runs.

    Attributes:
        model: `model(x, t, condition)`, of any prediction type.
        condition: A tensor with one entry per sample, or one for all; or None; or dicts, lists and tuples of these.
        null_condition: The same for the unconditional, or negative, branch.
        scale: A number, one number per sample, or a function of the `Level` that returns either.
        rescale: From 0 to 1, how far to restore the conditional output's deviation (Lin et al., arXiv:2305.08891).
        interval: Guide only while low ≤ t ≤ high (Kynkäänniemi et al. 2024, arXiv:2404.07724).
        batched: Run both branches as one batch, if their conditions have the same shapes. False halves the memory.
    """

    model: Callable[[Tensor, Tensor, Any], Tensor]
    condition: Any
    null_condition: Any
    scale: Scale | Callable[[Level], Scale]
    _: KW_ONLY
    rescale: float = 0.0
    interval: tuple[float, float] | None = None
    batched: bool = True

    def __post_init__(self) -> None:
        if not (callable(self.scale) or torch.as_tensor(self.scale).isfinite().all()):
            raise ValueError(f"the guidance scale must be finite, not {self.scale}")
        if not 0 <= self.rescale <= 1:
            raise ValueError(f"rescale must be from 0 to 1, not {self.rescale}")
        if self.interval and not self.interval[0] <= self.interval[1]:
            raise ValueError(f"the interval must be (low, high), not {self.interval}")

    def __call__(self, x: Tensor, t: Tensor, context: CallContext | None = None) -> Tensor:
        scale = self._scale_at(x, context)
        if self.interval and not self.interval[0] <= (context.time if context else float(t[0])) <= self.interval[1]:
            scale = 1.0
        if isinstance(scale, float) and scale == 1:
            return self.model(x, t, conditions.batched(len(x), self.condition))
        conditional, unconditional = (
            each.to(torch.promote_types(each.dtype, torch.float32)) for each in self._branches(x, t)
        )
        guided = self._combine(x, conditional, unconditional, scale, context)
        if self.rescale:
            restored = _per_sample(torch.std, conditional) / _per_sample(torch.std, guided)
            guided = guided * (1 + self.rescale * (restored.nan_to_num(1.0, 1.0) - 1))
        return guided

    def _branches(self, x: Tensor, t: Tensor) -> Sequence[Tensor]:
        if self.batched and (both := conditions.joined(len(x), self.condition, self.null_condition)):
            return self.model(torch.cat([x, x]), torch.cat([t, t]), *both).chunk(2)
        return [self.model(x, t, conditions.batched(len(x), each)) for each in (self.condition, self.null_condition)]

    def _scale_at(self, x: Tensor, context: CallContext | None) -> float | Tensor:
        scale = self.scale(self._require(context).level) if callable(self.scale) else self.scale
        if isinstance(scale, Real):
            return float(scale)
        dtype = torch.promote_types(x.dtype, torch.float32)
        if isinstance(scale, Tensor) and (scale.device == x.device or scale.requires_grad):
            scales = scale.to(x.device, dtype)
        else:
            scales = owned(_on_device, tuple(torch.as_tensor(scale, dtype=dtype).flatten().tolist()), x.device, dtype)
        if scales.numel() not in (1, len(x)):
            raise ValueError(f"{scales.numel()} guidance scales do not match a batch of {len(x)}")
        return scales.view(-1, *[1] * (x.ndim - 1))

    def _combine(
        self, x: Tensor, conditional: Tensor, unconditional: Tensor, scale: float | Tensor, context: CallContext | None
    ) -> Tensor:
        return torch.lerp(unconditional, conditional, scale if isinstance(scale, float) else scale.to(conditional))

    def _require(self, context: CallContext | None) -> CallContext:
        if context is None:
            raise TypeError(f"{type(self).__name__} needs the noise level: pass it to sample() itself, unwrapped")
        return context


@dataclass(frozen=True, kw_only=True)
class ProjectedGuidance(Guidance):
    """Adaptive projected guidance, which damps the part of the push on x0 that only saturates it.

    Sadat et al. 2025, arXiv:2410.02416.

    Attributes:
        parallel: The weight of the push's component along the conditional x0.
        max_norm: A cap on the push's length, per sample.
        momentum: How much of the previous push is added; the paper's values are negative.
    """

    parallel: float = 0.0
    max_norm: float | None = None
    momentum: float = 0.0

    def _combine(
        self, x: Tensor, conditional: Tensor, unconditional: Tensor, scale: float | Tensor, context: CallContext | None
    ) -> Tensor:
        context = self._require(context)
        u, v = context.output.convert(DATA, context.level)
        x0 = torch.add(v * conditional, x, alpha=u)
        push = v * (conditional - unconditional)
        if self.momentum:
            push = context.memory["push"] = push + self.momentum * context.memory.get("push", 0.0)
        if self.max_norm:
            push = push * (self.max_norm / _per_sample(torch.linalg.vector_norm, push).clamp(min=self.max_norm))
        along = _per_sample(torch.sum, push * x0) / _per_sample(torch.sum, x0 * x0).clamp(min=1e-30)
        return conditional + (scale - 1) / v * (push - (1 - self.parallel) * along * x0)


class CFGPlusPlus(Guidance):
    """CFG++: denoise with guidance `scale`, from 0 to 1, and renoise with ε∅ (Chung et al. 2025, arXiv:2406.08070).

    For `ddim` that is exactly plain guidance at scale / (1 − e^(−h)), which is what every method is given.
    """

    def _scale_at(self, x: Tensor, context: CallContext | None) -> float | Tensor:
        level, next_level, *_ = self._require(context)
        return super()._scale_at(x, context) / ((1 - next_level.ratio / level.ratio) or 1.0)


def guidance_of(model: Model) -> float | None:
    """The scale for a `Request`: None if the model does not tell, and infinite if it is not one number."""
    if not isinstance(model, Guidance):
        return None
    return float(model.scale) if isinstance(model.scale, Real) and not isinstance(model, CFGPlusPlus) else math.inf
