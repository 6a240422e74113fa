"""The replaced scheduler's run, as a plan of ours.

A stock step is linear in the sample, the model's outputs and fresh noise. So its row is found by stepping the
scheduler on a few random numbers, and solving for the weights. No stock formula is repeated here, so none can drift.
"""

import inspect
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from expsamplers.core.levels import DATA, Level
from expsamplers.core.plan import Plan, Row
from expsamplers.core.schedules import Schedule
from expsamplers.hosts.diffusers.stock import adds_noise
from expsamplers.solvers.methods import METHODS

_VALUES = 64
_LONGEST_HISTORY = 16  # PNDM's Runge–Kutta start reaches back furthest
_ROUNDING = 1e-4  # stock's tables are float32, and it divides by α


class Imitation(NamedTuple):
    """`noise_scale` turns unit noise into the stock scheduler's first sample, at our scale."""

    plan: Plan
    noise_scale: float


def imitate(
    stock: Any, schedule: Schedule, prediction: str, levels: Sequence[Level], start: int, eta: float
) -> Imitation:
    """The plan of a stock scheduler whose timesteps are set, from position `start` on. That uses the scheduler up.

    One that is not of that form, as with noise from a Brownian tree, gets first order on the same levels.
    """
    generator, twin = torch.Generator().manual_seed(0), torch.Generator()
    options = {"generator": generator, "eta": eta}
    options = {name: value for name, value in options.items() if name in inspect.signature(stock.step).parameters}
    if hasattr(stock, "set_begin_index"):
        stock.set_begin_index(start)

    def draw(source: torch.Generator) -> Tensor:
        return torch.randn(1, 1, 1, _VALUES, generator=source)

    def unit_scale(position: int) -> float:
        """Euler and its kin carry x0 + σ·ε, and scale that for the model."""
        if position == len(stock.timesteps) or not hasattr(stock, "scale_model_input"):
            return 1.0
        return float(stock.scale_model_input(torch.ones(()), stock.timesteps[position]))

    scale = unit_scale(start)
    noise_scale = float(getattr(stock, "init_noise_sigma", 1.0)) * scale
    x, predictions, rows = draw(generator), list[Tensor](), []
    for position, (level, end) in enumerate(pairwise(levels), start):
        predictions = [draw(generator), *predictions[: _LONGEST_HISTORY - 1]]
        of_x, of_output = schedule.output_form(prediction, level).convert(DATA, level)
        fresh_noise = draw(twin.set_state(generator.get_state()))
        result = stock.step((predictions[0] - of_x * x) / of_output, stock.timesteps[position], x / scale, **options)[0]
        scale = unit_scale(position + 1)
        row = _solve(result * scale, x, predictions, fresh_noise, level, end)
        if row is None:
            first_order = METHODS["euler_ancestral" if adds_noise(type(stock).__name__, stock.config) else "euler"]
            return Imitation(first_order.compile(schedule, levels), 1.0)
        rows.append(row)
        x = result * scale
    return Imitation(Plan(tuple(levels), tuple(rows)), noise_scale)


def _solve(result: Tensor, x: Tensor, predictions: list[Tensor], noise: Tensor, level: Level, end: Level) -> Row | None:
    """The row that gives `result`, or None."""
    target, *columns = (each.flatten().double().numpy() for each in (result, x, noise, *predictions))
    if not np.isfinite(target).all():
        return None
    tolerance = _ROUNDING * np.abs(target).max()
    exact = METHODS["euler"].first_order(level, end)
    if np.abs(exact.a * columns[0] + exact.b[0] * columns[2] - target).max() < tolerance / 10:
        return exact  # with all its digits
    operands = np.stack(columns, axis=1)
    weights = np.linalg.lstsq(operands, target, rcond=None)[0]
    if np.abs(operands @ weights - target).max() > 10 * tolerance:
        return None
    a, c, *b = np.where(np.abs(weights) > tolerance / 100, weights, 0.0).tolist()
    return Row(DATA, a, tuple(np.trim_zeros(b, "b")) or (0.0,), c)
