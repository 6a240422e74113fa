"""Applies a forecast plan's rows to tensors, in float32 or better, and never reads a value from the device."""

import torch
from torch import Tensor

from expsamplers.core.levels import DATA, Form
from expsamplers.forecasting.plan import ForecastPlan, Sum
from expsamplers.runtime.thresholding import Threshold


class Forecaster:
    """It holds the latest predictions of one run.

    Args:
        threshold: What the user's sampler does to each x0. Only what it keeps is worth forecasting.
    """

    def __init__(self, plan: ForecastPlan, threshold: Threshold | None = None) -> None:
        self.plan, self._threshold = plan, threshold
        self._history: list[Tensor] = []

    def record(self, step: int, x: Tensor, output: Tensor, output_form: Form) -> Tensor | None:
        """Take in a real output. Return what to add to the sample `x`, if the earlier forecasts missed anything."""
        if not self.plan.depth:
            return None
        x, row = _widened(x), self.plan.rows[step]
        of_x, of_output = output_form.convert(DATA, self.plan.levels[step])
        x0 = (x * of_x).add_(output, alpha=of_output)
        self._history = [self._threshold(x0) if self._threshold else x0, *self._history[: self.plan.depth - 1]]
        return self._sum(row.correction, x) if row.correction and row.carried else None

    def output(self, step: int, x: Tensor, output_form: Form) -> Tensor:
        """What the model would return for `x`. At a step where it has just run, its x0 is held."""
        x = _widened(x)
        x0 = self._sum(self.plan.rows[step].forecast or Sum(0.0, (1.0,)), x)
        of_x, of_x0 = DATA.convert(output_form, self.plan.levels[step])
        return (self._threshold(x0) if self._threshold else x0).mul_(of_x0).add_(x, alpha=of_x)

    def _sum(self, weights: Sum, x: Tensor) -> Tensor:
        total = self._history[0] * weights.b[0]
        for weight, operand in zip((weights.a, *weights.b[1:]), (x, *self._history[1:]), strict=False):
            if weight:
                total.add_(operand, alpha=weight)
        return total


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
