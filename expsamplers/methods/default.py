"""The method and grid used when the caller names none.

`scripts/tune_default.py` writes the latest edition of their constants to `tunings.json`. Earlier editions stay there
unchanged, because a saved scheduler config names the one that made its pictures.
"""

import json
import math
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from expsamplers.core.grids import logistic
from expsamplers.core.schedules import Array, DiscreteVP, FlowMatching, Schedule
from expsamplers.methods import Method
from expsamplers.methods.damped import Damping, damped_adams

STIFF_GUIDANCE = 7.5
HIGH_TOP = 40.0  # in σ/α; a state up there holds next to nothing of the picture
_ASSUMED_GUIDANCE = 4.0  # where the scale is not known: between the two that are tuned

# Upwards it is the data form that forgets its errors: half the round-trip error of the noise form, or less.
INVERSION_METHOD = "dpmpp_2m"


class Tuning(NamedTuple):
    """The constants for one kind of schedule.

    Attributes:
        centre: Of the logistic grid, in log(σ/α).
        width: Of the same.
        last_of_ten: σ/α at the last call of a 10-call run.
        last_power: That level falls as the number of calls to this power.
        first_over_second: The most that the first call's σ/α may be of the second's, or 0 for no limit.
        low_shift: The share by which the centre follows a flow's shift below the usual 3. Above, it follows fully.
        unguided: The constants of a `Damping` without guidance.
        guided: The same at `STIFF_GUIDANCE`. In between, they are linear in the logarithm of the scale.
    """

    centre: float
    width: float
    last_of_ten: float
    last_power: float
    first_over_second: float
    low_shift: float
    unguided: dict[str, float]
    guided: dict[str, float]

    def method(self, schedule: Schedule, guidance: float | None) -> Method:
        scale = min(max(_ASSUMED_GUIDANCE if guidance is None else guidance, 1.0), STIFF_GUIDANCE)
        share = math.log(scale, STIFF_GUIDANCE)
        constants = {name: low + share * (self.guided[name] - low) for name, low in self.unguided.items()}
        return damped_adams(Damping(lowest=schedule.level(schedule.t_min).ratio, **constants))

    def grid(self, schedule: Schedule, count: int) -> Array:
        """It ignores guidance, so that runs at different scales can hand over to each other."""
        lean = math.log(schedule.shift / 3) if isinstance(schedule, FlowMatching) else 0.0
        centre = self.centre + max(lean, self.low_shift * lean)
        times = logistic(
            schedule, count, centre, self.width, floor=count * self.last_of_ten * (10 / count) ** self.last_power
        )
        top = schedule.level(schedule.t_max)
        if isinstance(schedule, DiscreteVP) and top.ratio > 1000 and not top.is_pure_noise:
            # The cosine schedule's last entry multiplies an ε model's error by 20,000, so begin just below it.
            start = max(200.0, 2 * schedule.level(times[1]).ratio) if count > 1 else 200.0
            times[0] = schedule.time(np.array(min(start, top.ratio)))
        if self.first_over_second and count > 1:
            # x0 divides an ε model's error by α, so a prediction from far above the second level is mostly that error.
            highest = max(HIGH_TOP, self.first_over_second * schedule.level(times[1]).ratio)
            times[0] = min(times[0], schedule.time(np.array(highest)))
        return times


EDITIONS: dict[str, dict[str, Any]] = json.loads(resources.files(__package__).joinpath("tunings.json").read_bytes())
LATEST_TUNING = max(map(int, EDITIONS))


def kind_of(schedule: Schedule) -> str:
    """Only the top noise level decides which constants apply."""
    top = schedule.level(schedule.t_max)
    return "pure_noise_top" if top.is_pure_noise else "low_top" if top.ratio < HIGH_TOP else "high_top"


def tuning_for(schedule: Schedule, edition: int = LATEST_TUNING) -> Tuning:
    return Tuning(**EDITIONS[str(edition)][kind_of(schedule)])
