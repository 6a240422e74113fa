"""Fitting rows by regression, inside the runs that use them.

A pipeline runs whole trajectories, one after another. So at each call a run adds its own normal equations
to those of the other runs, solves, and steps with the result. Later rows thereby learn to undo the error
of earlier ones.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from expsamplers.calibration.reference import Trajectory, subset
from expsamplers.core.levels import DATA, Level
from expsamplers.core.plan import Plan, Row
from expsamplers.core.schedules import Array
from expsamplers.runtime.engine import RowSource
from expsamplers.solvers.derivation import HISTORY, regress

_REWEIGHTINGS = 3


def regress_robustly(products: Array, ridge: float = 0.0) -> Array:
    """Minimise the sum of the samples' distances, not of their squares: a few images always branch off.

    A weight w costs `ridge`·w² times the target's own square.
    """
    shares, identity = np.ones(len(products)), np.eye(products.shape[-1])
    for _ in range(1 + _REWEIGHTINGS):
        total = np.tensordot(shares, products, 1)
        weights = regress(total + ridge * total[-1, -1] * identity)
        residual = np.append(weights, -1)
        distances = np.sqrt(np.abs(products @ residual @ residual))
        shares = 1 / (distances + 0.01 * distances.mean() + 1e-30)
    return weights


class RowFit:
    """The rows for one grid, as far as the runs so far have determined them."""

    def __init__(self, levels: Sequence[Level]) -> None:
        self.levels = tuple(levels)
        self._products: dict[int, list[Array]] = {}  # for each run and call: sample × vector × vector

    def _row(self, call: int, without: int | None = None) -> Row:
        if not self._products:
            return Row(DATA, 0.0, (1.0,) * min(call + 1, HISTORY))
        products = [each[call] for run, each in self._products.items() if run != without]
        a, *b = regress_robustly(np.concatenate(products)).tolist()
        return Row(DATA, a, tuple(b))

    def plan(self, without: int | None = None) -> Plan:
        """The plan that the runs' equations give, if need be `without` those of one run."""
        return Plan(self.levels, tuple(self._row(call, without) for call in range(len(self.levels) - 1)))

    def rows_for(self, run: int, reference: Trajectory) -> RowSource:
        """Rows that are refitted just before the engine applies them."""
        states = reference.paths_at(np.array([level.angle for level in self.levels]))[:, 0]
        predictions = np.empty_like(states)

        def refit(call: int, x: Tensor, x0: Tensor) -> Row:
            predictions[call], target = subset(x0), states[call + 1] * self.levels[call + 1].norm
            vectors = np.stack([subset(x), *predictions[call::-1][:HISTORY], target], axis=1)
            self._products.setdefault(run, []).append(vectors @ vectors.transpose(0, 2, 1))
            return self._row(call)

        return refit
