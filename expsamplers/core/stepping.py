"""What a sampler does with a model's predictions, as one lower-triangular matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from expsamplers.core.levels import Level
from expsamplers.core.schedules import Array


@dataclass(frozen=True, eq=False)
class Stepping:
    """A sampler of any order is linear in its first state and in the predictions m_j of x0 that it is given:

        x_{k+1} = start[k]·x_0 + Σ_{j ≤ k} weights[k, j]·m_j + noise

    Here x_k is the state at model call k, and the last one is the result.

    Attributes:
        kept: The share of x_k that reaches x_{k+1}.
        noise: The deviation of the fresh noise that joins it there.
        is_measured: False if Euler's steps stand in for a sampler that nobody has seen.
    """

    start: Array
    weights: Array
    kept: Array
    noise: Array
    is_measured: bool = True

    @classmethod
    def of_euler(cls, levels: Sequence[Level]) -> Stepping:
        """Each step adds to x/σ the prediction times the change in α/σ."""
        _, alpha, sigma = np.array(levels).T
        weights = np.tril(np.outer(sigma[1:-1], np.diff(alpha[:-1] / sigma[:-1])))
        weights = np.pad(weights, (0, 1))
        kept = sigma[1:] / sigma[:-1]
        weights[-1] = kept[-1] * weights[-2] if len(weights) > 1 else 0
        weights[-1, -1] = alpha[-1] - kept[-1] * alpha[-2]
        return cls(sigma[1:] / sigma[0], weights, kept, np.zeros(len(kept)), is_measured=False)

    @cached_property
    def pivots(self) -> Array:
        """The weight of each prediction in the very next state."""
        return np.diag(self.weights)

    @cached_property
    def forgets_its_path(self) -> bool:
        """Whether each state is the latest prediction under new noise, as for a consistency model."""
        return len(self.weights) > 1 and bool(np.abs(np.tril(self.weights, -1)).max() < 1e-4)
