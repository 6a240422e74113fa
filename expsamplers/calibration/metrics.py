"""The measures: error, PSNR, calls saved, and their intervals."""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from expsamplers.core.schedules import Array

_RESAMPLES = 400
_WORST_SLACK = 1.1  # the worst few of a few images are a noisy measure

Metric = Callable[[Tensor, Tensor], Any]
"""`metric(samples, reference)` gives one number for each sample, or one for all. Less is better."""


def image_errors(latents: Tensor, reference: Tensor) -> Array:
    """Each image's RMS distance to the reference. Infinite where a run blew up."""
    errors = (latents - reference).flatten(1).square().mean(1).sqrt().double().numpy()
    return np.where(np.isfinite(errors), errors, math.inf)


def per_image(metric: Metric, latents: Tensor, reference: Tensor) -> Array:
    """The user's metric, with a value for each image."""
    values = torch.as_tensor(metric(latents, reference)).detach().cpu().double().numpy()
    if values.shape not in ((), (len(latents),)):
        raise ValueError(
            f"a metric must give one number, or one for each of the {len(latents)} samples, not {values.shape}"
        )
    return np.where(np.isnan(values), math.inf, np.broadcast_to(values, len(latents)))


def is_as_accurate(errors: Array, baseline: Array) -> bool:
    """On average, and on the worst tenth. A sampler that now and then flips to another mode can pass on its mean."""
    worst = max(2, math.ceil(len(errors) / 10))  # one sample alone says too little
    ours, theirs = (np.sort(each)[-worst:].mean() for each in (errors, baseline))
    return bool(errors.mean() <= baseline.mean() and ours <= theirs + (_WORST_SLACK - 1) * abs(theirs))


def resamples(images: int) -> NDArray[np.int64]:
    """The bootstrap's draws of images. They are the same for every sampler, so that ratios are paired."""
    return np.random.default_rng(0).integers(images, size=(_RESAMPLES, images))


def interval(values: Array) -> tuple[float, float]:
    """The central 95% of a statistic's values over the `resamples`."""
    low, high = np.quantile(values, [0.025, 0.975], method="nearest")
    return float(low), float(high)


class Saving(NamedTuple):
    """A baseline's calls over ours at equal error. `bound` is ">" or "<" where its measured range ran out."""

    ratio: float
    bound: str = ""

    def __str__(self) -> str:
        return f"{self.bound}{self.ratio:.2f}"


def calls_saved(error: float, calls: float, baseline: Mapping[float, float]) -> Saving:
    """Find where the baseline's error, by its number of calls, first falls to `error`. Interpolates log-log."""
    points = [point for point in sorted(baseline.items()) if math.isfinite(point[1])]
    if not points:
        return Saving(math.nan)
    if error >= points[0][1]:
        return Saving(points[0][0] / calls, "<")
    for (fewer, above), (more, below) in pairwise(points):
        if 0 < below <= error:
            return Saving(fewer * (more / fewer) ** (math.log(above / error) / math.log(above / below)) / calls)
    return Saving(points[-1][0] / calls, ">")
