"""Whether a plan beats the default, as far as a few images can tell. `attach`'s plans and forecasts share this."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from expsamplers.calibration.reference import typical
from expsamplers.core.schedules import Array
from expsamplers.solvers import calibration

_HALVING_FACTOR = 2.0  # an image counts for half at a guidance scale that is this many times its own


class Check(NamedTuple):
    """The default's error and a plan's, on each image that the plan was not made from."""

    guidance: float | None
    default: Array
    ours: Array

    @property
    def gain(self) -> float:
        return typical([self.default]) / typical([self.ours])

    def weight_at(self, guidance: float | None) -> float:
        """What each of its images counts for, as evidence about that scale."""
        return 0.5 ** abs(math.log((self.guidance or 1) / (guidance or 1), _HALVING_FACTOR))


def proven_gain(check: Check, checks: Sequence[Check]) -> float:
    """The gain that luck does not explain: the mean of the images' log gains, less its standard error.

    `checks` holds `check`, and any at other guidance scales. Their plans are made in the same way, and so count as
    evidence too. But no plan is credited with more than it gained on its own images.
    """
    gains = np.concatenate([np.log(each.default / each.ours) for each in checks])
    weights = np.concatenate([np.full(len(each.ours), each.weight_at(check.guidance)) for each in checks])
    standard_error = gains.std(ddof=1) * np.linalg.norm(weights) / weights.sum()
    return min(check.gain, math.exp(np.average(gains, weights=weights) - standard_error))


def passes(check: Check, checks: Sequence[Check]) -> bool:
    return proven_gain(check, checks) > calibration.LEAST_GAIN
