"""Both distances of a run: from the converged sample, and from the user's own."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from expsamplers.calibration.metrics import Metric, image_errors, per_image
from expsamplers.calibration.promises import decibels, promised
from expsamplers.calibration.samplers import Sampler
from expsamplers.tools.results import Closeness, Measurement
from expsamplers.tools.workloads import Outcome, Workload


class Judge:
    """It measures samplers on one workload. `on_call` is told of each model call."""

    def __init__(
        self,
        workload: Workload,
        baseline_steps: int,
        reference_steps: int,
        metric: Metric | None = None,
        on_call: Callable[[], object] = lambda: None,
    ) -> None:
        self.workload, self.baseline_steps = workload, baseline_steps
        self._reference_steps, self._metric, self._on_call = reference_steps, metric, on_call
        self._references: dict[int | None, Tensor] = {}
        self._outcomes: dict[tuple[str, int], Outcome] = {}

    def reference(self, steps: int) -> Tensor:
        """The converged samples. An edit starts at another level for each number of steps, so each has its own."""
        workload = self.workload
        if not workload.can_swap:
            return self.own
        if (key := steps if workload.strength < 1 else None) not in self._references:
            sampler = workload.reference.starting_at(workload.start_of(steps))
            self._references[key] = workload.run_cached(sampler, self._reference_steps, self._on_call).latents
            if not self._references[key].isfinite().all():
                raise ValueError("the reference run is not finite; try the model in float32")
        return self._references[key]

    def _stock(self, sampler: Sampler, steps: int) -> Outcome:
        if (sampler.name, steps) not in self._outcomes:
            self._outcomes[sampler.name, steps] = self.workload.run_cached(sampler, steps, self._on_call)
        return self._outcomes[sampler.name, steps]

    @property
    def own(self) -> Tensor:
        """The user's samples, as they get them today."""
        return self._stock(self.workload.own, self.baseline_steps).latents

    @cached_property
    def baseline(self) -> Measurement:
        """The user's setting, without any noise or clipping, which would make our error look smaller than it is."""
        return self.rival(self.workload.rivals[0], self.baseline_steps)

    def rival(self, sampler: Sampler, steps: int) -> Measurement:
        return self.measure(sampler, steps, self._stock(sampler, steps))

    def measure(self, sampler: Sampler, steps: int, outcome: Outcome | None = None) -> Measurement:
        latents, seconds, calls = outcome or self.workload.run(sampler, steps, self._on_call)
        reference = self.reference(steps)
        errors = per_image(self._metric, latents, reference) if self._metric else image_errors(latents, reference)
        return Measurement(sampler.name, steps, calls, errors, seconds / len(errors), latents)

    def closeness(self, latents: Tensor) -> Closeness:
        """Against the user's own, on decoded pictures. Other samples get a photograph's peak: 4 deviations."""
        if self._own_pixels is None:
            distances, peak = image_errors(latents, self.own), 4 * float(self.own.std())
        else:
            distances, peak = image_errors(self._pixels(latents).float(), self._own_pixels.float()), 255.0
        pooled = decibels(np.sqrt(np.mean(distances**2, keepdims=True)), peak)[0]
        promise = promised(decibels(distances, peak), len(self.workload.calls))
        return Closeness(float(image_errors(latents, self.own).mean()), float(pooled), promise)

    @cached_property
    def _own_pixels(self) -> Tensor | None:
        return pixels if len(pixels := self._pixels(self.own)) else None

    def _pixels(self, latents: Tensor) -> Tensor:
        pictures = self.workload.pictures(latents.nan_to_num(), len(latents))
        return torch.from_numpy(np.array([np.asarray(picture) for picture in pictures], dtype=np.uint8))
