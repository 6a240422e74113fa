"""The method and grid used when the caller names none.

The numbers were tuned for the least error at 5 to 20 calls, over guidance scales from 1 to 7.5, on the
networks that docs/benchmarks.md names. Only the schedule's top noise level decides which set applies.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from expsamplers.core.grids import logistic
from expsamplers.core.schedules import Array, DiscreteVP, FlowMatching, Schedule
from expsamplers.methods import Method
from expsamplers.methods.damped import Damping, Reach, damped_adams


class _Tuning(NamedTuple):
    damping: Damping
    centre: float  # of the logistic grid, in log(σ/α)
    width: float
    last_of_ten: float  # σ/α at the last call of a 10-call run


_LOW_TOP = _Tuning(Damping(0.47, Reach(1.43, 0.09), Reach(1.46, 0.64), (0.39, -0.4), (-0.11, -0.33)), 1.41, 2.2, 0.045)
_HIGH_TOP = _Tuning(Damping(0.62, Reach(2.4, -0.19), Reach(2.3), (0.24, -0.28), (-0.28, -0.32)), 0.85, 1.84, 0.076)
_PURE_NOISE_TOP = _Tuning(Damping(1.2, Reach(1.5), None, (0.15, -0.78), (0.0, -0.45)), 0.73, 1.38, 0.075)


def _tuning(schedule: Schedule) -> _Tuning:
    top = schedule.level(schedule.t_max)
    return _PURE_NOISE_TOP if top.is_pure_noise else _LOW_TOP if top.ratio < 40 else _HIGH_TOP


def default_method(schedule: Schedule) -> Method:
    return damped_adams(replace(_tuning(schedule).damping, lowest=schedule.level(schedule.t_min).ratio))


def default_grid(schedule: Schedule, count: int) -> Array:
    _, centre, width, last_of_ten = _tuning(schedule)
    if isinstance(schedule, FlowMatching):  # a shift beyond the usual 3 says that the structure forms earlier
        centre += max(0.0, math.log(schedule.shift / 3))
    times = logistic(schedule, count, centre, width, floor=count * last_of_ten * (10 / count) ** 2.2)
    top = schedule.level(schedule.t_max)
    if isinstance(schedule, DiscreteVP) and top.ratio > 1000 and not top.is_pure_noise:
        # The cosine schedule's last entry multiplies an ε model's error by 20,000, so begin just below it.
        start = max(200.0, 2 * schedule.level(times[1]).ratio) if count > 1 else 200.0
        times[0] = schedule.time(np.array(min(start, top.ratio)))
    return times


# Upwards it is the data form that forgets its errors: half the round-trip error of the noise form, or less.
INVERSION_METHOD = "dpmpp_2m"
