"""What a few pictures say of those that nobody has seen."""

import math

import numpy as np
lazy from scipy.special import stdtrit

from expsamplers.core.schedules import Array

MOST_PSNR = 99.0  # stands for equal pictures
_SHARE = 0.9


def decibels(distances: Array, peak: float) -> Array:
    """The PSNR of each RMS distance."""
    return np.clip(20 * np.log10((peak or 1) / np.maximum(distances, 1e-30)), 0, MOST_PSNR)


def promised(psnrs: Array, prompts: int) -> float:
    """The PSNR that nine new pictures in ten will reach: the lower of two bounds.

    Of n pictures, a new one falls below the k-th worst with the chance k / (n + 1), whatever their distribution. But
    that needs nine pictures, and independent ones. Student's prediction bound serves fewer too. Pictures of one prompt
    resemble each other, so it counts the prompts as the observations.
    """
    if len(psnrs) < 2:
        return 0.0
    count = min(prompts, len(psnrs)) if prompts > 1 else len(psnrs)
    margin = stdtrit(count - 1, _SHARE) * psnrs.std(ddof=1) * math.sqrt(1 + 1 / count)
    rank = max(1, int((len(psnrs) + 1) * (1 - _SHARE) + 1e-9))
    return max(0.0, float(min(psnrs.mean() - margin, np.sort(psnrs)[rank - 1])))
