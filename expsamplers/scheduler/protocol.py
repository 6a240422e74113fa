"""The diffusers scheduler protocol, over the engine."""

import copy
import uuid
import weakref
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from expsamplers.core.plan import Plan
from expsamplers.core.schedules import Schedule
from expsamplers.planning.planner import choose_plan
from expsamplers.runtime.engine import Engine, Run, RunState
from expsamplers.runtime.noise import Generators, NoiseSource
from expsamplers.runtime.trial import Trial
from expsamplers.scheduler import compiled
from expsamplers.scheduler.base import ConfiguredScheduler
from expsamplers.scheduler.caller import Caller
from expsamplers.scheduler.course import Chooser, Course, lay_out
from expsamplers.scheduler.output import CompiledStepOutput, StepOutput
from expsamplers.scheduler.refusals import check_pipeline
from expsamplers.scheduler.stock import Config
from expsamplers.scheduler.timeline import SHARED, Timeline

Scheduler = TypeVar("Scheduler", bound="ExpScheduler")


class _Setup(NamedTuple):
    """What stays the same from a run's first step to its last."""

    course: Course
    timeline: Timeline
    thread: int
    engine: Engine
    begin_index: int | None = None


class ExpScheduler(ConfiguredScheduler):
    """A drop-in diffusers scheduler: `es.attach(pipe)`, or `ExpScheduler.from_config(pipe.scheduler.config)`.

    `attach`, `from_config` and the constructor take these options, and the stock keys that describe a model
    (`prediction_type`, `beta_schedule`, `rescale_betas_zero_snr`, `shift`, `thresholding`, …).

    Args:
        method: A key of `METHODS`, or a UI's name such as "DPM++ 2M Karras". None chooses.
        grid: A key of `GRIDS`. None follows the sigmas that a pipeline sends, and otherwise chooses.
        calibration: A `Calibration`, the path of its file, or a Hub repository that holds it.
        guidance: The guidance scale, for a loop of your own. None reads it from each call of the pipeline.
        distilled: Whether the model is distilled for few steps. None tells from the config and the call.
        seed: For a stochastic method, where the pipeline passes no generator: one seed, or one per image.
        denoise_final: End at σ = 0. Otherwise end at the schedule's lowest level.
        integer_timesteps: Round the grid, for a loop that casts its timesteps.
        clamp_x0: Clamp each predicted x0 to ± this value. For pixel-space models only.
        noise_schedule: "betas", "flow" or "edm", where the config does not tell.
        tuning: The edition of the default's constants. A saved config keeps its edition, and so its pictures.
    """

    order = 1  # diffusers' name for model calls per timestep
    init_noise_sigma = 1.0
    on_step: Callable[[Tensor], Any] | None = None  # is shown each new state; the one hook that all pipelines reach
    trial: Trial | None = None  # set by a calibration, on a scheduler of its own

    # A run is one value that is replaced and never changed, so any copy of a scheduler, or of its __dict__, holds.
    _run: tuple[_Setup, RunState, tuple[Tensor, ...]] | None = None
    _pipeline: weakref.ref[Any] | None = None

    def configure(self, inherited: Config, keywords: Config) -> None:
        super().configure(inherited, keywords)
        self._is_stochastic = self._settings.solver.is_stochastic
        self._handle = compiled.register(self)
        self._origin = uuid.uuid4()
        self._unfinished: set[int] = set()  # the threads that began a run

    def serve(self, pipe: Any) -> None:
        """Refuse a pipeline that this scheduler would mislead, and remember one that it suits. `attach` calls this."""
        self._check(Caller(pipe))
        self.schedule.check_prediction(self.prediction, self.schedule.level(self.schedule.t_max))
        self._pipeline = weakref.ref(pipe)

    def _check(self, caller: Caller) -> None:
        check_pipeline(type(caller.pipe))
        if calibration := self.settings.solver.calibration:
            calibration.check_architecture(caller.architecture)

    def _is_copy(self, other: object) -> bool:
        """Some pipelines step copies of their scheduler, and each must lay out the same levels."""
        return isinstance(other, ExpScheduler) and other._origin == self._origin

    def fork(self: Scheduler) -> Scheduler:
        """An independent scheduler with the same settings, for another request. It shares no run state."""
        twin = copy.copy(self)
        twin._run, twin._unfinished, twin._pipeline = None, set(), self._pipeline
        twin.reset_tables()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pipeline": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._handle = compiled.register(self)

    @property
    def schedule(self) -> Schedule:
        """The model's noise schedule, with the shift of the latest run."""
        return self.settings.schedule_at(self._run and self._run[0].course.mu)

    @property
    def plan(self) -> Plan | None:
        """The plan of the latest run. Its `reason` says what it is, and why it was chosen."""
        return self._run[0].course.plan if self._run else None

    @property
    def num_inference_steps(self) -> int | None:
        """The number of timesteps of the latest run."""
        return len(self._run[0].timeline.values) if self._run else None

    @property
    def begin_index(self) -> int | None:
        """What `set_begin_index` was given."""
        return self._run[0].begin_index if self._run else None

    @property
    def step_index(self) -> int | None:
        """The position of the next model call, once the run has begun."""
        return self._run[0].course.start + self._run[1].call if self._run and self._run[1].call else None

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
        caller = Caller.find(self._is_copy, self._pipeline and self._pipeline())
        self._check(caller)
        course = lay_out(self.settings, caller, num_inference_steps, timesteps, sigmas, mu, self._choose)
        dtype = torch.int64 if course.request.time_format == "int64" else torch.float32
        run = self._run
        timeline = Timeline.of(course.timesteps, dtype, device, run[0].timeline if run else None)
        self._unfinished.add(get_ident())
        self._publish(course, timeline)

    def _publish(self, course: Course, timeline: Timeline, begin_index: int | None = None) -> None:
        engine = self._engine(course)
        engine.upload(timeline.tensor.device)
        self._run = _Setup(course, timeline, get_ident(), engine, begin_index), RunState(), ()
        self.timesteps, self.sigmas = timeline.tensor, course.sigmas

    def _engine(self, course: Course) -> Engine:
        taps = (self.trial.observer, self.trial.rows) if self.trial else ()
        return Engine(
            course.plan, course.request.schedule, course.settings.prediction, course.settings.threshold, *taps
        )

    def set_begin_index(self, begin_index: int = 0) -> None:
        """Start the run at this position of `timesteps`, as img2img does."""
        if run := self._run:
            if not 0 <= begin_index <= len(run[0].timeline.values):
                raise ValueError(
                    f"begin index {begin_index} is outside this run of {len(run[0].timeline.values)} steps"
                )
            self._check_thread(run[0])
            self._run = run[0]._replace(begin_index=int(begin_index)), *run[1:]

    def _check_thread(self, setup: _Setup) -> None:
        if setup.thread != get_ident() and get_ident() in self._unfinished:
            raise RuntimeError(f"another thread began a run on this scheduler. {SHARED}")

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor | float) -> Tensor:
        """α·original_samples + σ·noise, at one timestep or one per sample, on or off the grid.

        Noising for the timestep at `begin_index` shows that a loop edits a picture. The published timesteps then
        move, in place, so that the edit starts where it would under the replaced scheduler.
        """
        if (run := self._run) and not run[1].call and run[0].course.may_move and (start := run[0].begin_index):
            setup, times = run[0], torch.as_tensor(timesteps)
            if (
                times.numel()
                and start < len(setup.timeline.values)
                and bool((times == setup.timeline.values[start]).all())
            ):
                course = setup.course.for_edit(start, self._choose)
                self._publish(course, setup.timeline.moved(course.timesteps), start)
                timesteps = self.timesteps[start]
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
        setup, run.state, streams = taken
        del taken
        try:
            if setup.thread != get_ident():
                self._check_thread(setup)
            call = run.state.call
            if call <= 0:
                setup = self._begin(setup, call, timestep, sample, eta)
            course, timeline, _, engine, _ = setup
            timeline.check(timestep, len(course.skipped) + call)
            if course.settings.learns_variance and model_output.shape[1] == 2 * sample.shape[1]:
                model_output = model_output[:, : sample.shape[1]]
            if engine.draws_noise:
                noise = NoiseSource(course.settings.config["seed"], generator, streams)
                prev_sample, prediction = engine.step(run, sample, model_output, noise)
                streams = noise.streams
            else:
                prev_sample, prediction = engine.step(run, sample, model_output)
        finally:
            self.__dict__.setdefault("_run", (setup, run.state, streams))
        if call + 1 == engine.calls:
            self._unfinished.discard(setup.thread)
        if self.on_step:
            self.on_step(prev_sample)
        return StepOutput.of(prev_sample, prediction)

    def _begin(self, setup: _Setup, call: int, timestep: Tensor | float, sample: Tensor, eta: float) -> _Setup:
        """Find where the run starts. From anywhere unforeseen, it needs a plan that has no history yet."""
        if call < 0:
            raise RuntimeError(f"a step of this run failed. {SHARED}")
        start = setup.timeline.locate(timestep, setup.begin_index)
        can_move = isinstance(timestep, Tensor) and setup.timeline.position(timestep) is not None
        course = setup.course.begun(start, eta, tuple(sample.shape[1:]), can_move, self._choose)
        if course is setup.course:
            return setup
        if course.timesteps != setup.timeline.values:
            setup = setup._replace(timeline=setup.timeline.moved(course.timesteps))
            self.sigmas = course.sigmas
        return setup._replace(course=course, engine=self._engine(course))
