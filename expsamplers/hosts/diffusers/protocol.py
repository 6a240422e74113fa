"""The diffusers scheduler protocol, over the engine."""

import copy
import math
import uuid
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from threading import get_ident
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from expsamplers.core.plan import Plan
from expsamplers.core.schedules import Schedule
from expsamplers.hosts.diffusers import compiled
from expsamplers.hosts.diffusers.base import ConfiguredScheduler
from expsamplers.hosts.diffusers.course import Chooser, Course, Job
from expsamplers.hosts.diffusers.frames import running_call
from expsamplers.hosts.diffusers.imitation import StockRun
from expsamplers.hosts.diffusers.output import CompiledStepOutput, StepOutput
from expsamplers.hosts.diffusers.stock import Arguments, Config
from expsamplers.hosts.diffusers.timeline import SHARED, Timeline, position_in
from expsamplers.hosts.diffusers.traits import Traits, traits_of
from expsamplers.runtime.engine import Engine, Run, RunState
from expsamplers.runtime.noise import Generators, NoiseSource
from expsamplers.runtime.trial import Trial
from expsamplers.solvers.calibration import warn_if_unused
from expsamplers.solvers.planner import choose_plan

_new = tuple.__new__  # a named tuple's own constructor takes three times as long


class _Setup(NamedTuple):
    """What stays the same from a run's first step to its last."""

    job: Job
    course: Course
    timeline: Timeline
    thread: int
    engine: Engine
    begin_index: int | None = None


class _Run(NamedTuple):
    """A run is one value that is replaced and never changed, so any copy of a scheduler, or of its __dict__, holds."""

    setup: _Setup
    state: RunState = RunState()
    noise_streams: tuple[Tensor, ...] = ()
    stock: StockRun | None = None  # where the replaced scheduler stands, once it has taken a step


class ExpScheduler(ConfiguredScheduler):
    """A drop-in diffusers scheduler: `es.attach(pipe)`, or `ExpScheduler.from_config(pipe.scheduler.config)`.

    `attach`, `from_config` and the constructor take these options, and the stock keys that describe a model
    (`prediction_type`, `beta_schedule`, `rescale_betas_zero_snr`, `shift`, `thresholding`, …).

    Args:
        method: A key of `METHODS`, or a UI's name such as "DPM++ 2M Karras". None chooses.
        grid: A key of `GRIDS`. None chooses.
        calibration: A `Calibration`, the path of its file, or a Hub repository that holds it.
        guidance: The guidance scale, for a loop of your own. None reads it from each call of the pipeline.
        latent_shape: The shape of one sample, for a loop of your own. A large latent gets higher levels.
        distilled: Whether the model is distilled for few steps. With None, a run that could be such a model's
            is the replaced scheduler's.
        seed: For a stochastic method, where the pipeline passes its scheduler no generator: one, or one per image.
        denoise_final: End at σ = 0. Otherwise end at the schedule's lowest level.
        integer_timesteps: Round the grid, for a loop that casts its timesteps.
        clamp_x0: Clamp each predicted x0 to ± this value. For pixel-space models only.
        noise_schedule: "betas", "flow" or "edm", where the config does not tell.
    """

    on_step: Callable[[Tensor], Any] | None = None  # is shown each new state; the one hook that all pipelines reach
    edit_start: float | None = None  # set by a comparison, whose reference must start where another run does
    trial: Trial | None = None  # set by a calibration, on a scheduler of its own

    _run: _Run | None = None
    _latest: weakref.ref[Tensor] | None = None  # the sample that the run is waiting to get back
    _abandoned: weakref.ref[Tensor] | None = None  # the same, of a run that was replaced half way
    _pipeline: weakref.ref[Any] | None = None

    def configure(self, inherited: Config, keywords: Config) -> None:
        super().configure(inherited, keywords)
        self._is_stochastic = self._settings.solver.is_stochastic
        self._handle = compiled.register(self)
        self._origin = uuid.uuid4()
        self._warnings: set[str] = set()
        self._unfinished: set[int] = set()  # the threads that began a run

    def serve(self, pipe: Any) -> None:
        """Refuse a pipeline that this scheduler would mislead, and remember one that it suits. `attach` calls this."""
        self._check(traits_of(pipe))
        self.schedule.check_prediction(self.prediction, self.schedule.level(self.schedule.t_max))
        self._pipeline = weakref.ref(pipe)

    def _check(self, traits: Traits) -> None:
        traits.check_swappable()
        if calibration := self.settings.solver.calibration:
            calibration.check_architecture(traits.architecture)

    def _is_copy(self, other: object) -> bool:
        """Some pipelines step copies of their scheduler, and each must lay out the same levels."""
        return isinstance(other, ExpScheduler) and other._origin == self._origin

    def fork(self) -> Self:
        """An independent scheduler with the same settings, for another request. It shares no run state."""
        twin = copy.copy(self)
        twin._run, twin._unfinished, twin._pipeline = None, set(), self._pipeline
        twin.reset_tables()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pipeline": None, "_latest": None, "_abandoned": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._handle = compiled.register(self)

    @property
    def schedule(self) -> Schedule:
        """The model's noise schedule, with the shift of the latest run."""
        return self.settings.schedule_at(self._run.setup.job.arguments.mu if self._run else None)

    @property
    def plan(self) -> Plan | None:
        """The plan of the latest run. Its `reason` says what it is, and why it was chosen."""
        return self._run.setup.course.plan if self._run else None

    @property
    def order(self) -> int:
        """diffusers' name for the timesteps in one step. It is 1, unless a run imitates a scheduler such as Heun."""
        return stock.scheduler.order if (stock := self._run and self._run.setup.course.stock) else 1

    @property
    def init_noise_sigma(self) -> float:
        """What pipelines multiply their noise by. It is 1, or very nearly."""
        return stock.noise_scale if (stock := self._run and self._run.setup.course.stock) else 1.0

    @property
    def num_inference_steps(self) -> int | None:
        """The number of steps of the latest run."""
        return self._run.setup.job.request.steps if self._run else None

    @property
    def begin_index(self) -> int | None:
        """What `set_begin_index` was given."""
        return self._run.setup.begin_index if self._run else None

    @property
    def step_index(self) -> int | None:
        """The position of the next model call, once the run has begun."""
        run = self._run
        return run.setup.course.start + run.state.call if run and run.state.call else None

    @property
    def _choose(self) -> Chooser:
        trial = self.trial
        return (lambda request, _: trial.choose(request)) if trial else choose_plan

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        timesteps: Sequence[float] | None = None,
        sigmas: Sequence[float] | None = None,
        mu: float | None = None,
    ) -> None:
        """Begin a run of `num_inference_steps` model calls, or one on the given `timesteps` or `sigmas`."""
        pipe, call = running_call(self._is_copy)
        traits = traits_of(self._pipeline() if pipe is None and self._pipeline else pipe)
        self._check(traits)
        job = Job.of(self.settings, traits, call, Arguments(num_inference_steps, timesteps, sigmas, mu), self._choose)
        job = job if self.edit_start is None else replace(job, edit_start=self.edit_start)
        course, replaced = job.course(), self._run
        dtype = torch.int64 if course.is_whole else torch.float32
        timeline = Timeline.of(course.timesteps, dtype, device, replaced.setup.timeline if replaced else None)
        self._unfinished.add(get_ident())
        self._abandoned, self._latest = self._latest or self._abandoned, None
        self._publish(job, course, timeline)

    def _publish(self, job: Job, course: Course, timeline: Timeline, begin_index: int | None = None) -> None:
        engine = self._engine(job, course)
        engine.upload(timeline.tensor.device)
        self._run = _Run(_Setup(job, course, timeline, get_ident(), engine, begin_index))
        self.timesteps, self.sigmas = timeline.tensor, job.settings.sigmas_of(course.levels)

    def _engine(self, job: Job, course: Course) -> Engine:
        settings, taps = job.settings, (self.trial.observer, self.trial.rows) if self.trial else ()
        return Engine(course.plan, job.request.schedule, settings.prediction, settings.threshold, *taps)

    def set_begin_index(self, begin_index: int = 0) -> None:
        """Start the run at this position of `timesteps`, as img2img does."""
        if run := self._run:
            length = len(run.setup.timeline.values)
            if not 0 <= begin_index <= length:
                raise ValueError(f"begin index {begin_index} is outside this run of {length} steps")
            self._check_thread(run.setup)
            self._run = run._replace(setup=run.setup._replace(begin_index=int(begin_index)))

    def _check_thread(self, setup: _Setup) -> None:
        if setup.thread != get_ident() and get_ident() in self._unfinished:
            raise RuntimeError(f"another thread began a run on this scheduler. {SHARED}")

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor | float) -> Tensor:
        """α·original_samples + σ·noise, at one timestep or one per sample, on or off the grid.

        Noising for the timestep at `begin_index` shows that a loop edits a picture. The published timesteps then
        move, in place, so that the edit starts where it would under the replaced scheduler.
        """
        if (run := self._run) is None:
            return super().add_noise(original_samples, noise, timesteps)
        job, course, timeline, *_, start = run.setup
        may_move = start and course.may_move and not run.state.call
        index = timeline.index_of(timesteps) if may_move or course.stock else None
        if may_move and index == start:
            course = job.course(start)
            self._publish(job, course, timeline.moved(course.timesteps), start)
        if index is not None:  # a stock scheduler may tell its model a rounded level
            timesteps = float(job.settings.model_time(np.array(course.levels[index].t)))
        return super().add_noise(original_samples, noise, timesteps)

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor | float,
        sample: Tensor,
        eta: float = 0.0,
        use_clipped_model_output: bool | None = None,
        generator: Generators = None,
        return_dict: bool = True,
        per_token_timesteps: Tensor | None = None,
    ) -> StepOutput | CompiledStepOutput:
        """Advance `sample` to the next timestep, in its own dtype and on its own device.

        The result is (prev_sample, pred_original_sample), by index or by name, whatever `return_dict` is.
        As in diffusers, only `ddim` uses `eta`. `use_clipped_model_output` has no effect: ε follows a clamped x0.
        """
        if per_token_timesteps is not None:
            raise ValueError("per_token_timesteps is not supported: a plan takes all tokens through the same levels")
        if torch.compiler.is_compiling():
            if (eta and self._settings.solver.method == "ddim") or (generator is not None and self._is_stochastic):
                raise ValueError("a compiled step takes no eta or generator; use a stochastic method and seed=")
            return CompiledStepOutput(*compiled.step(self._handle, model_output, torch.as_tensor(timestep), sample))
        # Taken out whole, so that no other thread steps it, and so that the engine can reuse the state's memory.
        taken = self.__dict__.pop("_run", None)
        if taken is None:
            raise RuntimeError(f"step() was called outside a run. {SHARED}")
        run = Run()
        setup, run.state, streams, stock = taken
        del taken
        try:
            if setup.thread != get_ident():
                self._check_thread(setup)
            call = run.state.call
            if call <= 0:
                setup = self._begin(setup, call, timestep, sample, eta)
            elif self._abandoned and self._abandoned() is sample:
                raise RuntimeError(f"step() got a sample of a run that another has replaced. {SHARED}")
            job, course, timeline, _, engine, _ = setup
            timeline.check(timestep, len(course.skipped) + call, not call)
            whole_output = model_output
            if job.settings.learns_variance and model_output.shape[1] == 2 * sample.shape[1]:
                model_output = model_output[:, : sample.shape[1]]
            if course.stock:
                # The engine checks the shapes, counts the calls, and gives x0.
                _, prediction = engine.step(run, sample, model_output)
                noise = NoiseSource(job.settings.config["seed"], generator, streams)
                with noise.generators(sample) as generators:
                    prev_sample, stock = (stock or course.stock).step(whole_output, sample, eta, generators)
                streams = noise.streams
            elif engine.draws_noise:
                seed = job.settings.config["seed"]
                noise = NoiseSource(
                    seed, job.call.generator if generator is None and seed is None else generator, streams
                )
                prev_sample, prediction = engine.step(run, sample, model_output, noise)
                streams = noise.streams
            else:
                prev_sample, prediction = engine.step(run, sample, model_output)
        finally:
            self.__dict__.setdefault("_run", _new(_Run, (setup, run.state, streams, stock)))
        if call + 1 < engine.calls:
            self._latest = weakref.ref(prev_sample)
        else:
            self._latest = None
            self._unfinished.discard(setup.thread)
        if self.on_step:
            self.on_step(prev_sample)
        return StepOutput.of(prev_sample, prediction)

    def _begin(self, setup: _Setup, call: int, timestep: Tensor | float, sample: Tensor, eta: float) -> _Setup:
        """Find where the run starts. From anywhere unforeseen, it needs a plan that has no history yet."""
        if call < 0:
            raise RuntimeError(f"a step of this run failed. {SHARED}")
        job, timeline = setup.job, setup.timeline.followed_by(timestep)
        start = timeline.locate(timestep, setup.begin_index)
        can_move = position_in(timeline.tensor, timestep) is not None
        course = job.at_first_step(setup.course, start, eta, math.prod(sample.shape[1:]), can_move)
        warn_if_unused(course.plan.unused_calibration, self._warnings)
        if course is setup.course:
            return setup if timeline is setup.timeline else setup._replace(timeline=timeline)
        if course.timesteps != timeline.values:
            timeline, self.sigmas = timeline.moved(course.timesteps), job.settings.sigmas_of(course.levels)
        return setup._replace(course=course, timeline=timeline, engine=self._engine(job, course))
