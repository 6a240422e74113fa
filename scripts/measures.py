"""The measures that only the benchmarks use."""

import math

import numpy as np
import torch
from torch import Tensor

from expsamplers.calibration.metrics import image_errors


def mean_error(latents: Tensor, reference: Tensor) -> float:
    return float(image_errors(latents, reference).mean())


def fine_amplitude(images: Tensor) -> Tensor:
    """The mean amplitude above half the Nyquist frequency. Blur makes it less than the reference's."""
    rows, columns = (torch.fft.fftfreq(size) for size in images.shape[-2:])
    return torch.fft.fft2(images)[..., torch.hypot(rows[:, None], columns) > 0.25].abs().mean()


def worst_tenth(errors: np.ndarray) -> float:
    """The mean of the greatest tenth of the errors."""
    return float(np.sort(errors)[-math.ceil(len(errors) / 10) :].mean())
