"""Analytic models, for tests and for studying solvers. Each is exact for its data on any schedule."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from expsamplers.core.levels import Level
from expsamplers.core.schedules import Schedule
from expsamplers.runtime.guidance import Model


def _float64_device(x: Tensor) -> torch.device:
    """MPS has no float64."""
    return torch.device("cpu") if x.is_mps else x.device


class AnalyticModel(nn.Module):
    """`model(x, t)` from exact posterior means, computed in float64 and returned in the dtype of `x`."""

    def __init__(self, schedule: Schedule, prediction: str = "epsilon") -> None:
        super().__init__()
        self.schedule, self.prediction = schedule, prediction

    def posterior(self, x: Tensor, alpha: Tensor, sigma: Tensor, label: Tensor | None) -> tuple[Tensor, Tensor]:
        """E[x0 | x] and E[ε | x]."""
        raise NotImplementedError

    def forward(self, x: Tensor, t: Tensor | float, label: Tensor | None = None) -> Tensor:
        """The output for the samples `x` at `t`, which is one time or one per sample."""
        device = _float64_device(x)
        times, positions = (
            torch.as_tensor(t, device="cpu", dtype=None if isinstance(t, Tensor) else torch.float64)
            .reshape(-1)
            .unique(return_inverse=True)
        )
        levels = self.schedule.levels([self.schedule.model_time(t) for t in times.tolist()])
        table = [(level.alpha, level.sigma, *self.schedule.output_form(self.prediction, level)) for level in levels]
        columns = torch.tensor(table, dtype=torch.float64)[positions].T.to(device)
        alpha, sigma, p, q = columns.reshape(4, -1, *[1] * (x.ndim - 1))
        x0, noise = self.posterior(x.to(device).double(), alpha, sigma, None if label is None else label.to(device))
        return (p * x0 + q * noise).to(x.dtype).to(x.device)


class TwoPoints(AnalyticModel):
    """Each coordinate is −`point` or `point`, with equal chance."""

    def __init__(self, schedule: Schedule, prediction: str = "epsilon", point: float = 1.5) -> None:
        super().__init__(schedule, prediction)
        self.point = point

    def posterior(self, x: Tensor, alpha: Tensor, sigma: Tensor, label: Tensor | None) -> tuple[Tensor, Tensor]:
        x0 = self.point * torch.tanh(self.point * alpha * x / sigma**2)
        return x0, (x - alpha * x0) / sigma


class Gaussian(AnalyticModel):
    """Each coordinate is N(`mean`, `std`²). The sampling ODE then has a closed form, `solution`."""

    def __init__(self, schedule: Schedule, prediction: str = "epsilon", mean: float = 0.3, std: float = 0.5) -> None:
        super().__init__(schedule, prediction)
        self.mean, self.std = mean, std

    def posterior(self, x: Tensor, alpha: Tensor, sigma: Tensor, label: Tensor | None) -> tuple[Tensor, Tensor]:
        pull = (x - alpha * self.mean) / ((alpha * self.std) ** 2 + sigma**2)
        return self.mean + alpha * self.std**2 * pull, sigma * pull

    def marginal(self, level: Level) -> tuple[float, float]:
        """The mean and standard deviation of the state at `level`."""
        return level.alpha * self.mean, math.hypot(level.alpha * self.std, level.sigma)

    def solution(self, x: Tensor, start: Level, end: Level) -> Tensor:
        """Where the ODE takes `x`: it keeps each coordinate's z-score."""
        (mean, std), (end_mean, end_std) = self.marginal(start), self.marginal(end)
        return end_mean + end_std / std * (x.to(_float64_device(x)).double() - mean)


class GaussianMixture(AnalyticModel):
    """Equally likely Gaussians of width `std` around `means`, whose shape is (components, *sample shape).

    `classes` gives each component's class; by default each is its own. `model(x, t, label)` conditions on
    one label per sample, and a negative label, or none, is unconditional.
    """

    means: Tensor
    classes: Tensor

    def __init__(
        self,
        schedule: Schedule,
        means: Tensor,
        prediction: str = "epsilon",
        std: float = 0.2,
        classes: Sequence[int] | None = None,
    ) -> None:
        super().__init__(schedule, prediction)
        self.std = std
        self.register_buffer("means", means)
        self.register_buffer("classes", torch.arange(len(means)) if classes is None else torch.tensor(classes))

    def posterior(self, x: Tensor, alpha: Tensor, sigma: Tensor, label: Tensor | None) -> tuple[Tensor, Tensor]:
        means, variance = (
            self.means.to(x.device).double().reshape(len(self.means), -1),
            (alpha * self.std) ** 2 + sigma**2,
        )
        a = alpha.reshape(-1, 1)
        logits = a * (x.reshape(len(x), -1) @ means.T - a * means.square().sum(1) / 2) / variance.reshape(-1, 1)
        if label is not None:
            logits = logits.masked_fill(
                (label[:, None] >= 0) & (label[:, None] != self.classes.to(x.device)), -math.inf
            )
        mean = (logits.softmax(1) @ means).view(x.shape)
        pull = (x - alpha * mean) / variance
        return mean + alpha * self.std**2 * pull, sigma * pull


class WithError(nn.Module):
    """`model`'s output plus `size`·sin(`frequency`·x): a known error, whose effect no solver can remove."""

    def __init__(self, model: Model, size: float, frequency: float = 3.0) -> None:
        super().__init__()
        self.model, self.size, self.frequency = model, size, frequency

    def forward(self, x: Tensor, t: Tensor, *condition: Tensor) -> Tensor:
        """The perturbed output."""
        return self.model(x, t, *condition) + self.size * torch.sin(self.frequency * x)
