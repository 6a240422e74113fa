"""What a comparison measured, and the figures that follow from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from expsamplers.calibration.metrics import Saving, calls_saved, interval, resamples
from expsamplers.core.schedules import Array


class Measurement(NamedTuple):
    """One sampler at one number of steps.

    Attributes:
        calls: Model calls per image, which need not be the steps. A cache's partial passes count as fractions.
        errors: Each image's RMS distance to the reference, or the value of the user's metric.
        seconds: Per image.
    """

    sampler: str
    steps: int
    calls: float
    errors: Array
    seconds: float
    latents: Tensor

    @property
    def key(self) -> tuple[str, int]:
        """What tells it from the others in a comparison."""
        return self.sampler, self.steps

    @property
    def error(self) -> float:
        """The mean over the images."""
        return float(self.errors.mean())

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% bootstrap interval of `error`. One image, or one value for all, has none."""
        return interval(self.errors[resamples(len(self.errors))].mean(1)) if len(set(self.errors)) > 1 else None


class Closeness(NamedTuple):
    """How near a run is to the user's own pictures.

    Attributes:
        distance: The mean RMS distance of the latents.
        psnr: Of the mean square over all pictures, so that one far-off picture counts.
        promised_psnr: What nine new pictures in ten will reach. One picture promises nothing.
    """

    distance: float
    psnr: float
    promised_psnr: float


@dataclass
class Results:
    """`own` holds the user's samples, and `baseline` their setting without any noise or clipping.

    `failures` says why a rival could not run.
    """

    reference: Tensor
    own: Tensor
    baseline: Measurement
    ours: list[Measurement] = field(default_factory=list)
    stock: list[Measurement] = field(default_factory=list)
    forecasts: list[Measurement] = field(default_factory=list)
    caches: list[Measurement] = field(default_factory=list)
    closeness: dict[tuple[str, int], Closeness] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    perceptual: dict[tuple[str, int], float] = field(default_factory=dict)

    def best_stock(self) -> dict[int, Measurement]:
        """The best rival at each number of steps, in hindsight."""
        worst_first = sorted(self.stock, key=lambda measured: (measured.steps, -measured.error))
        return {
            measured.steps: measured
            for measured in worst_first
            if measured.calls <= measured.steps + 1 or self._is_own(measured)
        }

    def _is_own(self, measured: Measurement) -> bool:
        return measured.sampler == self.baseline.sampler and len({each.sampler for each in self.stock}) == 1

    def shown(self) -> list[Measurement]:
        """The baseline; at each of our budgets, ours, the user's scheduler and the best rival; then the rest."""
        best, rows = self.best_stock(), [self.baseline]
        for steps in sorted({measured.steps for measured in self.ours or self.stock}):
            rows += [each for each in self.ours if each.steps == steps]
            rivals = (each for each in self.stock if each.steps == steps and each is not self.baseline)
            rows += [each for each in rivals if each.sampler == self.baseline.sampler or each is best.get(steps)]
        return [*rows, *self.forecasts, *self.caches]

    def change(self, measured: Measurement) -> float:
        """How far the error is above the baseline's, in %."""
        return 100 * (measured.error / self.baseline.error - 1) if self.baseline.error else math.nan

    def saving(self, measured: Measurement) -> Saving:
        """Calls saved against the best rivals."""
        curve = {each.calls: each.error for each in self.best_stock().values()}
        return calls_saved(measured.error, measured.calls, curve)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values; a figure that is not finite becomes None."""

        def numbers(values: Sequence[float]) -> list[float | None]:
            return [value if math.isfinite(value) else None for value in values]

        def row(measured: Measurement) -> dict[str, Any]:
            saving, closeness = (
                self.saving(measured),
                self.closeness.get(measured.key, Closeness(math.nan, math.nan, math.nan)),
            )
            figures = {
                "error": measured.error,
                "worst_error": float(measured.errors.max()),
                "change_percent": self.change(measured),
                "perceptual_distance": self.perceptual.get((measured.sampler, measured.steps), math.nan),
                "calls_saved": saving.ratio,
                "distance_from_yours": closeness.distance,
                "psnr_against_yours": closeness.psnr,
                "promised_psnr": closeness.promised_psnr,
            }
            return {
                **{"sampler": measured.sampler, "steps": measured.steps, "calls": measured.calls},
                **dict(zip(figures, numbers([*figures.values()]), strict=True)),
                "error_interval": measured.interval and numbers(measured.interval),
                "worst_image": int(measured.errors.argmax()),
                "calls_saved_bound": saving.bound,
                "seconds_per_image": measured.seconds,
            }

        return {
            "images": len(self.reference),
            "baseline": row(self.baseline),
            "ours": [row(measured) for measured in self.ours],
            "stock": [row(measured) for measured in self.stock],
            "forecasts": [row(measured) for measured in self.forecasts],
            "caches": [row(measured) for measured in self.caches],
            "failures": self.failures,
        }
