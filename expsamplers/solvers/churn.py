"""Churn: raising the noise level a little before each step (Karras et al. 2022, arXiv:2206.00364, algorithm 2)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from expsamplers.core.levels import Level
from expsamplers.core.plan import Plan, Row
from expsamplers.core.schedules import Schedule
from expsamplers.solvers.base import Method


@dataclass(frozen=True)
class Churn:
    """Before each of N steps, fresh noise multiplies σ/α by 1 + min(`amount` / N, √2 − 1).

    Only steps that begin at `low` ≤ σ/α ≤ `high` are churned, and never the first, whose noise is the caller's.
    """

    amount: float
    low: float = 0.0
    high: float = math.inf

    def __post_init__(self) -> None:
        if not (0 <= self.amount < math.inf and self.low <= self.high):
            raise ValueError(f"{self!r} needs a finite amount ≥ 0, and low ≤ high")

    def compile(
        self, method: Method, schedule: Schedule, levels: Sequence[Level], level_at: Callable[[float], Level]
    ) -> Plan:
        """Each step runs from its raised level, and its last row adds the next step's noise."""
        if method.stochastic or method.looks_back:
            raise ValueError("churn needs a deterministic method without history, such as euler, heun or dpm_2")
        starts = method.step_starts(schedule, levels)
        factor, top = 1 + min(self.amount / (len(starts) - 1), math.sqrt(2) - 1), schedule.level(schedule.t_max).ratio
        raised = list(levels)
        for index in starts[1:-1]:
            if self.low <= levels[index].ratio <= self.high:
                raised[index] = level_at(min(factor * levels[index].ratio, top))
        rows: list[Row] = []
        for start, end in pairwise(starts):
            *early, last = method.compile(schedule, [*raised[start:end], levels[end]]).rows
            scale = raised[end].alpha / levels[end].alpha
            fresh = math.sqrt(max(0.0, raised[end].sigma ** 2 - (scale * levels[end].sigma) ** 2))
            rows += [*early, replace(last, a=scale * last.a, b=tuple(scale * b for b in last.b), c=fresh)]
        return Plan(tuple(raised), tuple(rows))
