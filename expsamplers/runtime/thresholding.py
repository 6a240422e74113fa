"""Clamps on the predicted x0, for pixel-space models under strong guidance."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

Threshold = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class StaticClamp:
    """Clamp x0 to ±`limit`."""

    limit: float = 1.0

    def __post_init__(self) -> None:
        if not self.limit > 0:
            raise ValueError(f"the clamp's limit must be positive, not {self.limit}")

    def __call__(self, x0: Tensor) -> Tensor:
        return x0.clamp(-self.limit, self.limit)


@dataclass(frozen=True)
class DynamicThreshold:
    """Clamp each sample to ±s and divide by s (Saharia et al. 2022, arXiv:2205.11487).

    s is the `ratio` quantile of the sample's magnitudes, kept between 1 and `max_value`.
    """

    ratio: float = 0.995
    max_value: float = math.inf

    def __post_init__(self) -> None:
        if not (0 <= self.ratio <= 1 and self.max_value >= 1):
            raise ValueError(f"{self!r} needs 0 ≤ ratio ≤ 1 and max_value ≥ 1")

    def __call__(self, x0: Tensor) -> Tensor:
        if self.max_value == 1:
            return x0.clamp(-1, 1)
        magnitudes = x0.reshape(len(x0), -1).abs()
        count = magnitudes.shape[1]
        below, fraction = divmod(self.ratio * (count - 1), 1)
        # Selecting the tail needs no full sort and, unlike torch.quantile, has no size limit.
        tail = magnitudes.topk(count - int(below), sorted=False).values
        neighbours = tail.topk(min(2, tail.shape[1]), largest=False).values
        s = neighbours[:, 0].lerp(neighbours[:, -1], fraction).clamp(1, self.max_value)
        return (x0 / s.view(-1, *[1] * (x0.ndim - 1))).clamp(-1, 1)
