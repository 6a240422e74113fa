"""Reference runs, recorded on a fixed subset of coordinates: enough to fit scalars, and small for any latent."""

from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from expsamplers.core.plan import Plan
from expsamplers.core.schedules import Array
from expsamplers.solvers.profile import PathSpline

_VALUES_PER_SAMPLE = 8192
_VALUES_PER_BATCH = 32768


@lru_cache(maxsize=8)
def _coordinates(size: int, count: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.sort(np.random.default_rng(0).choice(size, count, replace=False))).to(device)


def subset(x: Tensor, count: int | None = None) -> Array:
    """The same coordinates of each sample, on the host, with shape (batch, coordinates)."""
    flat = x.detach().reshape(len(x), -1)
    count = min(flat.shape[1], count or min(_VALUES_PER_SAMPLE, max(256, _VALUES_PER_BATCH // len(x))))
    values = flat[:, _coordinates(flat.shape[1], count, x.device)].cpu().double().numpy()
    if not np.isfinite(values).all():
        raise ValueError("a calibration run gave values that are not finite; try the model in float32")
    return values


class Trajectory:
    """An engine's observer that remembers the run. `paths` has shape (levels, 2, samples, coordinates).

    At each call it holds the unit state and the predicted x0, and at the end the result twice.
    """

    def __init__(self, on_call: Callable[[], object], data_scale: float) -> None:
        self._on_call, self._data_scale = on_call, data_scale

    def follow(self, plan: Plan) -> Plan:
        """Take note of the run's plan, which comes before its first call."""
        self.plan, self.angles = plan, np.array([level.angle for level in plan.levels])
        return plan

    def __call__(self, call: int, x: Tensor, x0: Tensor, result: Tensor) -> None:
        self._on_call()
        state = subset(x) / self.plan.levels[call].norm
        if call == 0:
            # One block for the run. Small arrays kept from each step would pin gigabytes of freed latents in the heap.
            self.shape, self.paths = tuple(x.shape), np.empty((len(self.angles), 2, *state.shape), np.float32)
        self.paths[call] = state, subset(x0)
        if call == len(self.plan.rows) - 1:
            self.paths[-1] = subset(result)

    def paths_at(self, angles: Array) -> Array:
        """The paths, interpolated."""
        return PathSpline(self.angles, self._data_scale)(self.paths.astype(float), angles)

    @property
    def result_size(self) -> float:
        """The RMS of the run's samples."""
        return float(np.sqrt(np.mean(self.paths[-1, 0] ** 2, dtype=np.float64)))

    def scale_against_grid(self) -> float:
        """By what factor the grid lies below the levels at which x0 moves, half way through either.

        A step's error grows with its length times x0's move over it, so the roots of those products are shared out.
        """
        logs = np.log(np.tan(self.angles[1:-1]))
        logs = np.array([min(logs[0] + 2, np.log(np.tan(self.angles[0]))), *logs, logs[-1] - 2])
        moves = np.sqrt(np.mean(np.diff(self.paths[:, 1], axis=0) ** 2, axis=-1, dtype=np.float64)).mean(1)
        shares = np.append(0, np.sqrt(np.abs(np.diff(logs)) * moves).cumsum())
        return float(np.exp(np.interp(shares[-1] / 2, shares, logs) - np.median(logs))) if shares[-1] else 1.0

    def errors(self, reference: Trajectory) -> Array:
        """Each sample's RMS distance between the ends of the two runs."""
        return np.sqrt(np.mean((self.paths[-1, 0] - reference.paths[-1, 0]) ** 2, axis=-1, dtype=np.float64)) + 1e-30


def typical(errors: Iterable[Array]) -> float:
    """Half way between the mean and the geometric mean: an image that branches off counts, but cannot decide."""
    return float(np.sqrt(np.concatenate(list(errors))).mean() ** 2)
