"""Methods that use nothing from earlier steps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from expsamplers.core.levels import DATA, NOISE, Form, Level
from expsamplers.core.plan import Row
from expsamplers.core.schedules import Array, Schedule
from expsamplers.solvers.averages import Average
from expsamplers.solvers.base import Method
from expsamplers.solvers.updates import Update, advance

_MUCH_NOISE, _LONGEST_FALL = 0.1, 4.0  # in σ/α, to the last stage; Heun on six Karras steps of SD falls by less


@dataclass(frozen=True, kw_only=True)
class RungeKutta(Method):
    """Exponential Runge–Kutta, with further calls at the fractions `stages` of each step in λ.

    Each stage u_i, and the result, is a first-order step from x_n on a mean of the first prediction and the latest:

        u_{i+1} = a_i·x_n + g_i·(w_i·m(u_i) + (1 − w_i)·m(x_n))

    The weights follow from the levels, so a caller's grid is used as it is.
    Calls left over make one shorter step.
    """

    stages: tuple[float, ...]
    average: Average
    noisy_stages: bool = False  # whether each stage takes its share of the step's fresh noise
    has_stages = True

    def _steps(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        return pairwise([*range(first, last, len(self.stages) + 1), last])

    def _variable_for(self, schedule: Schedule, before: Level, start: Level, stage: Level, end: Level) -> Form:
        """The noise form multiplies a change in ε by the fall in σ/α. So a very long step from much noise takes x0."""
        if self.variable(schedule) != NOISE or start.ratio < _MUCH_NOISE:
            return self.variable(schedule)
        is_sudden = before != start and not self.may_extrapolate(DATA, before, start, end)
        # An ancestral step falls further, and adds noise after.
        reached = stage.ratio * math.sqrt(self.kept(start, end))
        return DATA if is_sudden or start.ratio > _LONGEST_FALL * reached else NOISE

    def step_starts(self, schedule: Schedule, levels: Sequence[Level]) -> list[int]:
        first, last = self.regular_span(schedule, levels)
        return sorted({0, *range(first, last, len(self.stages) + 1), last, len(levels) - 1})

    def with_stages(self, schedule: Schedule, times: Array, last: float | None) -> Array:
        ends = np.append(times, [] if last is None else [last])
        first, final = self.regular_span(schedule, schedule.levels(ends))
        counts = [1 + len(self.stages) * (first <= index < final) for index in range(len(ends))]
        return self.place(schedule, np.repeat(ends, counts))[: None if last is None else -1]

    def place(self, schedule: Schedule, times: Array) -> Array:
        times, levels = times.copy(), schedule.levels(times)
        for start, end in self._steps(*self.regular_span(schedule, levels)):
            for index, fraction in zip(range(start + 1, end), self.stages, strict=False):
                ratio = np.array(levels[start].ratio ** (1 - fraction) * levels[end].ratio ** fraction)
                times[index] = times[end] if fraction == 1 else schedule.time(ratio)
        return times

    def rows(self, schedule: Schedule, levels: Sequence[Level]) -> Iterator[Row]:
        first = self._finish_interrupted_step(levels)
        yield from (self.first_order(*pair) for pair in pairwise(levels[: first + 1]))
        for start, end in self._steps(first, len(levels) - 1):
            before = levels[max(first, start - len(self.stages) - 1)]
            form, reached = (
                self._variable_for(schedule, before, levels[start], levels[end - 1], levels[end]),
                Update(1.0, {}),
            )
            for n in range(start, end):
                origin, target = levels[start], levels[n + 1]
                has_slope = n > start and self.may_extrapolate(form, origin, levels[n], target)
                calls = [n, start] if has_slope else [n]
                weights = self.average(form, [levels[n], origin], origin, target) if has_slope else [1.0]
                kept = self.kept(origin, target) if n + 1 == end or self.noisy_stages else 1.0
                update = advance(form, origin, target, calls, weights, kept)
                yield update.given(reached).row(form, n)
                reached = update

    @staticmethod
    def _finish_interrupted_step(levels: Sequence[Level]) -> int:
        """The index of the first whole step. A run that starts on Heun's second call has a level twice."""
        return int(levels[0] == levels[1])


@dataclass(frozen=True, kw_only=True)
class EulerInTime(Method):
    """Plain Euler, which ignores that the linear part has an exact solution.

    x_{n+1} = x_n + (t_{n+1} − t_n)·(α′·x0 + σ′·ε)
    """

    def is_singular(self, schedule: Schedule, level: Level) -> bool:
        return level.sigma == 0

    def rows(self, schedule: Schedule, levels: Sequence[Level]) -> Iterator[Row]:
        nearby = schedule.levels([start.t + 1e-6 * (end.t - start.t) for start, end in pairwise(levels)])
        for (start, end), near in zip(pairwise(levels), nearby, strict=True):
            dt = (near.t - start.t) or 1.0
            slope = Form((near.alpha - start.alpha) / dt, (near.sigma - start.sigma) / dt)
            yield Row(slope, 1.0, (end.t - start.t,))
