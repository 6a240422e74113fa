"""How a calibration makes runs of a model, and how that is done for a bare one."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from expsamplers.core.schedules import Schedule
from expsamplers.planning.architecture import Architecture
from expsamplers.planning.request import Request
from expsamplers.runtime import loop
from expsamplers.runtime.engine import Engine
from expsamplers.runtime.guidance import Guidance, Model, guidance_of
from expsamplers.runtime.noise import NoiseSource
from expsamplers.runtime.thresholding import Threshold
from expsamplers.runtime.trial import Trial

Arguments = Mapping[str, Any]
"""The keyword arguments of one call of a pipeline, or of a bare model."""

_RESERVED = ("timesteps", "sigmas", "latents", "denoising_start", "denoising_end")


def check_calls(calls: object) -> None:
    """Refuse calls that are not keyword arguments, or that fix what each run must choose."""
    if not isinstance(calls, list | tuple) or not calls or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError("calls must be a list of one or more dicts, each the keyword arguments of one pipeline call")
    if taken := [name for name in _RESERVED for call in calls if name in call]:
        raise ValueError(f"calls must not set {taken[0]!r}: each run chooses its own levels and noise")


class Runner(Protocol):
    """A model that can be run from seeded noise."""

    @property
    def schedule(self) -> Schedule: ...

    @property
    def architecture(self) -> Architecture | None: ...

    def run(self, arguments: Arguments, seed: int, trial: Trial) -> None:
        """Make one whole run. The same arguments and seed give the same noise."""


@dataclass(frozen=True)
class ModelRunner:
    """A run is `sample()` on noise with the shape, dtype and device of `like`.

    The arguments are keywords of the model; for a `Guidance`, they replace its attributes.
    """

    model: Model
    like: Tensor
    schedule: Schedule
    prediction: str
    threshold: Threshold | None
    time_format: str

    architecture = None

    def run(self, arguments: Arguments, seed: int, trial: Trial) -> None:
        model = self.model
        if isinstance(model, Guidance):
            model = replace(model, **arguments)
        elif arguments:
            model = functools.partial(model, **arguments)
        request = Request(self.schedule, trial.steps, guidance=guidance_of(model), size=self.like[0].numel())
        plan = trial.choose(replace(request, time_format=self.time_format))
        engine = Engine(plan, self.schedule, self.prediction, self.threshold, trial.observer, trial.rows)
        noise = torch.randn(self.like.shape, generator=torch.Generator().manual_seed(seed)).to(self.like)
        with torch.no_grad():
            x = noise * self.schedule.noise_scale(plan.levels[0])
            loop.run(engine, model, x, self.time_format == "int64", NoiseSource(seed))
