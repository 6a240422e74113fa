"""Reference runs, recorded on a fixed subset of coordinates: enough to fit scalars, and small for any latent."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from expsamplers.core.plan import Plan
from expsamplers.core.schedules import Array, Level

_VALUES_PER_SAMPLE = 8192
_VALUES_PER_BATCH = 32768


@lru_cache(maxsize=8)
def _coordinates(size: int, count: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.sort(np.random.default_rng(0).choice(size, count, replace=False))).to(device)


def subset(x: Tensor) -> Array:
    """The same coordinates of each sample, on the host, with shape (batch, coordinates)."""
    flat = x.detach().reshape(len(x), -1)
    count = min(flat.shape[1], _VALUES_PER_SAMPLE, max(256, _VALUES_PER_BATCH // len(x)))
    values = flat[:, _coordinates(flat.shape[1], count, x.device)].cpu().double().numpy()
    if not np.isfinite(values).all():
        raise ValueError("a calibration run gave values that are not finite; try the model in float32")
    return values


def angle(level: Level) -> float:
    """atan(σ/α). States of unit length are smooth in it all the way to pure noise."""
    return float(np.arctan2(level.sigma, level.alpha))


class Trajectory:
    """An engine's observer that remembers the run: each state, the last included, and each predicted x0."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def __call__(self, call: int, x: Tensor, x0: Tensor, result: Tensor) -> None:
        if call == 0:
            # One block for the run. Small arrays kept from each step would pin gigabytes of freed latents in the heap.
            self.shape, start, calls = tuple(x.shape), subset(x), len(self.plan.rows)
            self.states, self.predictions = np.split(np.empty((2 * calls + 1, *start.shape)), [calls + 1])
            self.states[0] = start
        self.predictions[call], self.states[call + 1] = subset(x0), subset(result)

    @cached_property
    def _spline(self) -> CubicSpline:
        angles = [-angle(level) for level in self.plan.levels[:-1]]
        return CubicSpline(angles, np.eye(len(angles)))

    def weights(self, levels: Sequence[Level]) -> Array:
        """For each of `levels`, the weights that interpolate between the recorded calls."""
        return self._spline([-angle(level) for level in levels])

    def unit_states(self) -> Array:
        """The state at each call, over √(α² + σ²)."""
        lengths = np.array([np.hypot(level.alpha, level.sigma) for level in self.plan.levels[:-1]])
        return self.states[:-1] / lengths[:, None, None]

    def states_at(self, levels: Sequence[Level]) -> list[Array]:
        """The state at each level of another plan. The last of them is the clean one."""
        unit = np.tensordot(self.weights(levels[:-1]), self.unit_states(), 1)
        return [
            *(state * np.hypot(level.alpha, level.sigma) for state, level in zip(unit, levels, strict=False)),
            self.states[-1],
        ]


class Ending:
    """An engine's observer that remembers only where the run ended."""

    def __call__(self, call: int, x: Tensor, x0: Tensor, result: Tensor) -> None:
        self._result = result

    def errors(self, reference: Trajectory) -> Array:
        """Each sample's RMS distance from the end of the reference."""
        return rms(subset(self._result) - reference.states[-1])


def rms(difference: Array) -> Array:
    """One value per sample."""
    return np.sqrt(np.mean(difference**2, axis=-1))
