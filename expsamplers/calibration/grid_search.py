"""Choosing a grid from the reference runs' inner products, which takes no model calls."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from expsamplers.calibration.reference import Trajectory
from expsamplers.calibration.rows import HISTORY, regress
from expsamplers.core.grids import logistic
from expsamplers.core.schedules import Array, Schedule

# The search is over the logistic grid's centre, log width and log floor. A free search does no better.
_STARTS = np.array(list(itertools.product((0.0, 1.3, 2.6), (0.0, 0.6), (-0.7, 0.5))))
_BOUNDS = ((-3.0, 6.0), (-1.0, 1.2), (-1.5, 2.5))
_FIRST_OVER_SECOND = 3.3


class GridSearch:
    """Scores a grid by how well each reference state follows from the state and the predictions before it."""

    def __init__(self, schedule: Schedule, references: Sequence[Trajectory]) -> None:
        self._schedule, self._reference = schedule, references[0]
        self._gram = sum(self._inner_products(reference) for reference in references)

    @staticmethod
    def _inner_products(reference: Trajectory) -> Array:
        vectors = np.concatenate([reference.unit_states(), reference.predictions])
        vectors = vectors.reshape(len(vectors), -1)
        return vectors @ vectors.T

    def best(self, steps: int, amplification: float) -> Array:
        """The best grid, if a squared error made at σ/α = ρ grows by (1 + ρ²)^(`amplification` / 2) on the way down."""

        def times(shape: Array) -> Array:
            return logistic(self._schedule, steps, shape[0], *np.exp(shape[1:]))

        def cost(shape: Array) -> float:
            return self._cost(times(shape), amplification)

        start = min(_STARTS, key=cost)
        options = {"initial_simplex": [start, *(start + 0.3 * np.eye(3))], "xatol": 0.03, "fatol": 3e-3}
        best = times(minimize(cost, start, method="Nelder-Mead", bounds=_BOUNDS, options=options).x)
        return self._lower_first(best)

    def _lower_first(self, times: Array) -> Array:
        """Tell the model a level nearer the second for the same initial noise; the first row makes up for it.

        x0 divides an ε model's error by α, so a prediction from far above the second level is mostly that error.
        """
        first, *others = self._schedule.levels(times[:2])
        if others and not first.is_pure_noise:
            times[0] = min(first.t, float(self._schedule.time(np.array(_FIRST_OVER_SECOND * others[0].ratio))))
        return times

    def _cost(self, times: Array, amplification: float) -> float:
        levels, steps = self._schedule.levels(times), len(times)
        weights = self._reference.weights(levels)
        # The grid's states, the result (the reference's last prediction), and the grid's predictions.
        mixing = np.zeros((2 * steps + 1, 2 * weights.shape[1]))
        mixing[:steps, : weights.shape[1]], mixing[steps, -1], mixing[steps + 1 :, weights.shape[1] :] = (
            weights,
            1,
            weights,
        )
        gram = mixing @ self._gram @ mixing.T
        # Later rows undo part of what an earlier one got wrong, but nothing follows the last.
        importance = [0.5 * np.hypot(1, level.ratio) ** amplification for level in levels[1:]] + [1.0]
        total = 1e-30
        for n, weight in enumerate(importance):
            used = [n, *range(steps + 1 + max(0, n + 1 - HISTORY), steps + 2 + n), n + 1]
            products = gram[np.ix_(used, used)]
            residual = np.append(regress(products), -1)
            total += weight * abs(residual @ products @ residual)
        return float(np.log(total))
