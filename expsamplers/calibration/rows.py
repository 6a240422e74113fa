"""Fitting rows by regression, inside the runs that use them.

A pipeline runs whole trajectories, one after another. So at each call a run adds its own normal equations
to those of the other runs, solves, and steps with the result. Later rows thereby learn to undo the error
of earlier ones. Repeating a run replaces its equations with ones made under better rows.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from expsamplers.calibration.reference import Trajectory, rms, subset
from expsamplers.engine import Engine
from expsamplers.plan import Plan, Row
from expsamplers.schedules import DATA, Array, Level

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
        self._rows = [Row(DATA, 0.0, (1.0,))] * (len(levels) - 1)
        self._products: dict[int, Array] = {}  # for each run: call × sample × vector × vector
        self.errors: dict[int, Array] = {}

    @property
    def plan(self) -> Plan:
        return Plan(self._levels, tuple(self._rows))

    @property
    def error(self) -> float:
        """The mean error of the runs, each as it last ran."""
        return float(np.concatenate(list(self.errors.values())).mean())

    def update(self, call: int, run: int, operands: list[Array], target: Array) -> Array:
        """Refit one row with this run's equations, and return its weights."""
        vectors = np.stack([*operands, target], axis=1)
        if run not in self._products:
            self._products[run] = np.zeros((len(self._rows), len(target), HISTORY + 2, HISTORY + 2))
        used = np.s_[call, :, : vectors.shape[1], : vectors.shape[1]]
        self._products[run][used] = vectors @ vectors.transpose(0, 2, 1)
        weights = _regress_robustly(np.concatenate([products[used] for products in self._products.values()]))
        self._rows[call] = Row(DATA, float(weights[0]), tuple(weights[1:].tolist()))
        return weights


class FittingEngine(Engine):
    """An engine that refits each row just before it applies it."""

    def __init__(self, fit: RowFit, run: int, reference: Trajectory, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._fit, self._run = fit, run
        self._targets = reference.states_at(self.plan.levels[1:])

    def step(self, x: Tensor, output: Tensor, draw_noise: Callable[[Tensor], Tensor] = torch.randn_like) -> Tensor:
        call, x0, target = self.index, self.x0(self.index, x, output), self._targets[self.index]
        if call == 0:  # whole blocks, for the same reason as in a Trajectory
            depth = min(HISTORY, len(self._targets))
            self._predictions, self._subsets = x0.new_empty((depth, *x.shape)), np.empty((depth, *target.shape))
        slots = [(call - age) % HISTORY for age in range(min(call + 1, HISTORY))]
        self._predictions[slots[0]], self._subsets[slots[0]] = x0, subset(x0)
        weights = self._fit.update(call, self._run, [subset(x), *self._subsets[slots]], target).tolist()
        result = x.to(x0.dtype) * weights[0]
        for slot, weight in zip(slots, weights[1:], strict=True):
            result.add_(self._predictions[slot], alpha=weight)
        self.index += 1
        if self.index == len(self._targets):
            self._fit.errors[self._run] = rms(subset(result) - target)
            del self._predictions
        return result.to(x.dtype)
