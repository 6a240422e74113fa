"""Whether a plan beats the default, as far as a few images can tell."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from expsamplers.calibration.reference import typical
from expsamplers.core.schedules import Array

LEAST_FIT_GAIN = 1.02  # a fit is less general than the default, so it must win by more than rounding
_DOUBTFUL_STEPS = (5, 8)  # between these, the doubt about a fit grows from none to its standard error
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


def shared_gain(checks: Sequence[Check], guidance: float | None) -> float:
    """The gain at one scale. Its neighbours' plans are made in the same way, and so count as evidence too."""
    weights = [len(check.ours) * check.weight_at(guidance) for check in checks]
    return math.exp(np.average([math.log(check.gain) for check in checks], weights=weights))


def fit_passes(check: Check, checks: Sequence[Check], steps: int) -> bool:
    """Whether the fit won on its own images, and by more than luck on those of all the scales.

    It is the many weights of a longer fit that can pass on a few images and lose on others; see bench_checks.py.
    """
    gains = np.concatenate([np.log(each.default / each.ours) for each in checks])
    weights = np.concatenate([np.full(len(each.ours), each.weight_at(check.guidance)) for each in checks])
    standard_error = gains.std(ddof=1) * np.linalg.norm(weights) / weights.sum()
    safe_gain = math.exp(
        np.average(gains, weights=weights) - np.interp(steps, _DOUBTFUL_STEPS, (0, 1)) * standard_error
    )
    return min(check.gain, safe_gain) >= LEAST_FIT_GAIN
