"""How a calibration makes runs of a model, and how that is done for a bare one."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from expsamplers.core.schedules import Schedule
from expsamplers.runtime import loop
from expsamplers.runtime.engine import Engine
from expsamplers.runtime.guidance import Guidance, Model, guidance_of
from expsamplers.runtime.noise import NoiseSource
from expsamplers.runtime.thresholding import Threshold
from expsamplers.runtime.trial import Trial
from expsamplers.solvers.architecture import Architecture
from expsamplers.solvers.request import Request

Arguments = Mapping[str, Any]
"""The keyword arguments of one call of a pipeline, or of a bare model."""

_LIKE = "the index of its shape"  # no keyword can have this name
_RESERVED = ("timesteps", "sigmas", "latents", "denoising_start", "denoising_end")


def check_calls(calls: object, reserved: tuple[str, ...] = _RESERVED) -> None:
    """Refuse calls that are not keyword arguments, or that fix what each run must choose."""
    if not isinstance(calls, list | tuple) or not calls or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError("calls must be a list of one or more dicts, each the keyword arguments of one pipeline call")
    if taken := [name for name in reserved for call in calls if name in call]:
        raise ValueError(f"calls must not set {taken[0]!r}: each run chooses its own levels and noise")


class Runner(Protocol):
    """A model that can be run from seeded noise."""

    @property
    def schedule(self) -> Schedule: ...

    @property
    def architecture(self) -> Architecture | None: ...

    @property
    def scale_keywords(self) -> tuple[str, ...]:
        """Those that a call's guidance follows from."""

    def run(self, arguments: Arguments, seed: int, trial: Trial) -> None:
        """Make one whole run. The same arguments and seed give the same noise."""


@dataclass(frozen=True)
class ModelRunner:
    """A run is `sample()` on noise with the shape, dtype and device of one of `likes`.

    The arguments are keywords of the model; for a `Guidance`, they replace its attributes. `guidance` is the scale of
    a model that guides without being one.
    """

    model: Model
    likes: tuple[Tensor, ...]
    schedule: Schedule
    prediction: str
    threshold: Threshold | None
    time_format: str
    guidance: float | None = None

    architecture, scale_keywords = None, ("scale",)

    def at_each_shape(self, calls: Sequence[Arguments]) -> list[Arguments]:
        """As many calls as shapes are taken in pairs. Otherwise each call is made at each shape."""
        if len(self.likes) == 1:
            return list(calls)
        if len(calls) == len(self.likes):
            return [{**call, _LIKE: index} for index, call in enumerate(calls)]
        return [{**call, _LIKE: index} for index in range(len(self.likes)) for call in calls]

    def of_one_shape(self, calls: Sequence[Arguments]) -> list[Arguments]:
        """Those that have the last one's shape."""
        return [call for call in calls if call.get(_LIKE) == calls[-1].get(_LIKE)]

    def model_for(self, arguments: Arguments) -> Model:
        keywords = {name: value for name, value in arguments.items() if name != _LIKE}
        if isinstance(self.model, Guidance):
            return replace(self.model, **keywords)
        return functools.partial(self.model, **keywords) if keywords else self.model

    def noise_for(self, arguments: Arguments, seed: int) -> Tensor:
        like = self.likes[arguments.get(_LIKE, 0)]
        return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like)

    def run(self, arguments: Arguments, seed: int, trial: Trial) -> None:
        model, noise = self.model_for(arguments), self.noise_for(arguments, seed)
        guidance = guidance_of(model) if self.guidance is None else self.guidance
        request = Request(self.schedule, trial.steps, guidance=guidance, size=noise[0].numel())
        plan = trial.choose(replace(request, time_format=self.time_format))
        engine = Engine(plan, self.schedule, self.prediction, self.threshold, trial.observer, trial.rows)
        with torch.no_grad():
            x = noise * self.schedule.noise_scale(plan.levels[0])
            loop.run(engine, model, x, self.time_format == "int64", NoiseSource(seed))
