"""What can be calibrated: a diffusers pipeline or a bare model. To the fitter, each is a way to make runs."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from expsamplers.driving import Call, drive
from expsamplers.engine import Engine
from expsamplers.guidance import Model
from expsamplers.plan import Plan
from expsamplers.recipe import Recipe
from expsamplers.sampling import Loop, time_format
from expsamplers.scheduler import ExpScheduler
from expsamplers.schedules import FlowMatching, Schedule
from expsamplers.thresholding import Threshold

MakeEngine = Callable[[Plan, Schedule, str, Threshold | None], Engine]


class Subject(Protocol):
    schedule: Schedule
    time_format: str

    def run(self, call: Call, seed: int, plan: Plan | int, make_engine: MakeEngine) -> Any:
        """Make a run on `plan`, or with the default sampler for that many steps, and return its engine."""


class _Probe(ExpScheduler):
    """A scheduler whose plan and engine the fitter supplies."""

    fixed_plan: Plan | None
    make_engine: MakeEngine

    def _make_plan(self, schedule: Schedule, *request: Any) -> Plan:
        return self.fixed_plan or super()._make_plan(schedule, *request)

    def _make_engine(self, plan: Plan) -> Engine:
        if plan is not self.plan:
            raise ValueError("calibration needs whole runs from pure noise: calls cannot use eta or a strength below 1")
        return self.make_engine(plan, self.schedule, self.prediction, self._threshold)


class PipelineSubject:
    """A run is one call of the pipeline."""

    def __init__(self, pipe: Any, integer_timesteps: bool) -> None:
        config = pipe.scheduler.config
        integers = integer_timesteps or config.get("integer_timesteps", False)
        self._pipe = pipe
        self._probe = _Probe.from_config(config, method=None, denoise_final=True, integer_timesteps=integers)
        self.schedule = self._probe.schedule
        # FLUX and its kin round each timestep to the latents' dtype before the model sees it.
        rounds = isinstance(self.schedule, FlowMatching) and getattr(pipe, "dtype", None) == torch.bfloat16
        self.time_format = "int64" if integers else "bfloat16" if rounds else "float32"

    def run(self, call: Call, seed: int, plan: Plan | int, make_engine: MakeEngine) -> Any:
        probe = self._probe.fork()
        probe.fixed_plan, steps = (None, plan) if isinstance(plan, int) else (plan, len(plan.rows))
        probe.make_engine = make_engine
        drive(self._pipe, probe, call, steps, seed)
        if probe.step_index != steps:
            raise ValueError(f"this {type(self._pipe).__name__} call did not take all {steps} steps of its scheduler")
        return probe._engine


class ModelSubject:
    """A run is `sample()` on fresh noise with the shape, dtype and device of `like`."""

    def __init__(
        self,
        model: Model,
        like: Tensor,
        schedule: Schedule,
        prediction: str,
        threshold: Threshold | None,
        integers: bool,
    ) -> None:
        self._model, self._like, self._prediction, self._threshold = model, like, prediction, threshold
        self.schedule, self.time_format = schedule, time_format(like, integers)

    def run(self, call: Call, seed: int, plan: Plan | int, make_engine: MakeEngine) -> Any:
        if isinstance(plan, int):
            plan = Recipe(time_format=self.time_format).plan(self.schedule, plan)
        engine = make_engine(plan, self.schedule, self._prediction, self._threshold)
        noise = torch.randn(self._like.shape, generator=torch.Generator().manual_seed(seed)).to(self._like)
        loop = Loop(engine, self.schedule.noise_scale(plan.levels[0]), self.time_format == "int64")
        with torch.no_grad():
            loop.run(functools.partial(self._model, **call) if call else self._model, noise)
        return engine
