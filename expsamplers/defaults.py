"""The method and grid used when the caller names none.

The numbers were tuned for the least error at 7 to 14 calls, over guidance scales from 1 to 7.5, on the
networks that docs/benchmarks.md names. Only the schedule's top noise level decides which set applies.
"""

import math
from typing import NamedTuple

import numpy as np

from expsamplers.grids import logistic
from expsamplers.methods import Method, Multistep, averages
from expsamplers.methods.damped import Damping, damped_adams
from expsamplers.schedules import Array, DiscreteVP, FlowMatching, Schedule


class _Tuning(NamedTuple):
    damping: Damping
    centre: float  # of the logistic grid, in log(σ/α)
    width: float
    last_of_ten: float  # σ/α at the last call of a 10-call run


_LOW_TOP = _Tuning(Damping(0.35, 1.55, (1.7, 0.56), (0.44, -0.39), (-0.10, -0.33), 0.52), 1.66, 2.03, 0.056)
_HIGH_TOP = _Tuning(Damping(0.53, 2.4, (2.2, 0.14), (0.56, -0.10), (-0.12, -0.25), 0.52), 1.1, 2.2, 0.07)
_PURE_NOISE_TOP = _Tuning(Damping(1.35, 1.45, None, (0.12, -0.77), (-0.02, -0.44), 0.75), 0.73, 1.38, 0.078)


def _tuning(schedule: Schedule) -> _Tuning:
    top = schedule.level(schedule.t_max)
    return _PURE_NOISE_TOP if top.is_pure_noise else _LOW_TOP if top.ratio < 40 else _HIGH_TOP


def default_method(schedule: Schedule) -> Method:
    return damped_adams(_tuning(schedule).damping)


def default_grid(schedule: Schedule, count: int) -> Array:
    _, centre, width, last_of_ten = _tuning(schedule)
    if isinstance(schedule, FlowMatching):  # a shift beyond the usual 3 says that the structure forms earlier
        centre += max(0.0, math.log(schedule.shift / 3))
    times = logistic(schedule, count, centre, width, floor=count * last_of_ten * (10 / count) ** 1.75)
    top = schedule.level(schedule.t_max)
    if isinstance(schedule, DiscreteVP) and top.ratio > 1000 and not top.is_pure_noise:
        # The cosine schedule's last entry multiplies an ε model's error by 20,000, so begin just below it.
        start = max(200.0, 2 * schedule.level(times[1]).ratio) if count > 1 else 200.0
        times[0] = schedule.time(np.array(min(start, top.ratio)))
    return times


INVERSION_METHOD = Multistep(order=2, paper="Adams–Bashforth", form=None, nodes=2, average=averages.polynomial)
