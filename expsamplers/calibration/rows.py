"""Fitting rows by regression, inside the runs that use them.

A pipeline runs whole trajectories, one after another. So at each call a run adds its own normal equations
to those of the other runs, solves, and steps with the result. Later rows thereby learn to undo the error
of earlier ones. Repeating a run replaces its equations with ones made under better rows.
"""

import numpy as np
from torch import Tensor

from expsamplers.calibration.reference import Trajectory, subset
from expsamplers.core.plan import Plan, Row
from expsamplers.core.schedules import DATA, Array, Level

HISTORY = 10  # predictions that a row may weigh; older ones add nothing measurable
_RIDGE = 1e-6  # as if each operand had float16's rounding, so that no row leans on digits beyond it
_REWEIGHTINGS = 3


def regress(products: Array) -> Array:
    """Least-squares weights of the other vectors for the last one, from the inner products of them all."""
    normal = products[:-1, :-1]
    ridge = np.diag(_RIDGE * normal.diagonal() + 1e-30)
    return np.asarray(np.linalg.solve(normal + ridge, products[:-1, -1]), dtype=np.float64)


def _regress_robustly(products: Array) -> Array:
    """Minimise the sum of the samples' distances, not of their squares: a few images always branch off."""
    weights = regress(products.sum(0))
    for _ in range(_REWEIGHTINGS):
        residual = np.append(weights, -1)
        distances = np.sqrt(np.abs(products @ residual @ residual))
        weights = regress(np.tensordot(1 / (distances + 0.01 * distances.mean() + 1e-30), products, 1))
    return weights


class RowFit:
    """The rows for one grid, as far as the runs so far have determined them."""

    def __init__(self, levels: list[Level]) -> None:
        self._levels = tuple(levels)
        self._rows = [Row(DATA, 0.0, (1.0,) * min(call + 1, HISTORY)) for call in range(len(levels) - 1)]
        self._products: dict[int, Array] = {}  # for each run: call × sample × vector × vector
        self.errors: dict[int, Array] = {}

    @property
    def plan(self) -> Plan:
        return Plan(self._levels, tuple(self._rows))

    @property
    def error(self) -> float:
        """The mean error of the runs, each as it last ran."""
        return float(np.concatenate(list(self.errors.values())).mean())

    def update(self, call: int, run: int, operands: list[Array], target: Array) -> Row:
        """Refit one row with this run's equations, and return it."""
        vectors = np.stack([*operands, target], axis=1)
        if run not in self._products:
            self._products[run] = np.zeros((len(self._rows), len(target), HISTORY + 2, HISTORY + 2))
        used = np.s_[call, :, : vectors.shape[1], : vectors.shape[1]]
        self._products[run][used] = vectors @ vectors.transpose(0, 2, 1)
        weights = _regress_robustly(np.concatenate([products[used] for products in self._products.values()]))
        self._rows[call] = Row(DATA, float(weights[0]), tuple(weights[1:].tolist()))
        return self._rows[call]


class Refitting:
    """An engine's source of rows: it refits each row just before the engine applies it."""

    def __init__(self, fit: RowFit, run: int, reference: Trajectory) -> None:
        self._fit, self._run = fit, run
        self._targets = reference.states_at(fit.plan.levels[1:])
        self._predictions = np.empty((len(self._targets), *self._targets[0].shape))

    def __call__(self, call: int, x: Tensor, x0: Tensor) -> Row:
        self._predictions[call] = subset(x0)
        operands = [subset(x), *self._predictions[call::-1][:HISTORY]]
        return self._fit.update(call, self._run, operands, self._targets[call])
