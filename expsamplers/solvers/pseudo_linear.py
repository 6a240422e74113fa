"""PLMS, the sampler that Stable Diffusion was released with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from expsamplers.core.levels import Level
from expsamplers.core.plan import Row
from expsamplers.core.schedules import Array, Schedule
from expsamplers.solvers.multistep import Multistep
from expsamplers.solvers.updates import advance


@dataclass(frozen=True, kw_only=True)
class PseudoLinear(Multistep):
    """One Heun step, whose extra call is then forgotten, and Adams–Bashforth as if all steps were equal:

        m̄ = (55·m_n − 59·m_{n−1} + 37·m_{n−2} − 9·m_{n−3}) / 24

    On a caller's levels, none of which repeats, there is no Heun step.
    """

    has_stages = True

    def with_stages(self, schedule: Schedule, times: Array, last: float | None) -> Array:
        second = self.regular_span(schedule, schedule.levels(times))[0] + 1
        return np.insert(times, second, times[second]) if second < len(times) else times

    def step_starts(self, schedule: Schedule, levels: Sequence[Level]) -> list[int]:
        return [index for index in range(len(levels)) if tuple(levels[index + 1 : index + 2]) != (levels[index],)]

    def place(self, schedule: Schedule, times: Array) -> Array:
        if len(times) < 4:
            return times
        fewer = np.interp(np.linspace(0, 1, len(times) - 1), np.linspace(0, 1, len(times)), times)
        return self.with_stages(schedule, fewer, None)

    def rows(self, schedule: Schedule, levels: Sequence[Level]) -> Iterator[Row]:
        if levels[0] == levels[1]:  # a run that starts on the extra call
            yield self.first_order(levels[0], levels[1])
            levels = levels[1:]
        if len(levels) < 3 or levels[1] != levels[2]:
            yield from super().rows(schedule, levels)
            return
        form = self.variable(schedule)
        euler, heun = (
            advance(form, levels[0], levels[1], calls, weights)
            for calls, weights in (([0], [1.0]), ([1, 0], [0.5, 0.5]))
        )
        yield from (euler.row(form, 0), heun.given(euler).row(form, 1))
        for n, row in enumerate(super().rows(schedule, [levels[0], *levels[2:]])):
            if n:  # a row that reaches back to the first call steps over the extra one
                yield replace(row, b=(*row.b[:-1], 0.0, row.b[-1])) if len(row.b) == n + 1 else row
