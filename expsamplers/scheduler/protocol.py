"""The diffusers scheduler protocol, over the engine."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from diffusers.configuration_utils import ConfigMixin
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from torch import Tensor

from expsamplers.core.grids import within
from expsamplers.core.plan import Plan
from expsamplers.core.schedules import DiscreteVP, FlowMatching
from expsamplers.planning.calibration import Calibration
from expsamplers.planning.planner import Solver, choose_plan
from expsamplers.planning.request import Request
from expsamplers.runtime.engine import Engine, RunState
from expsamplers.runtime.noise import Generators, NoiseSource, check_seed
from expsamplers.runtime.trial import Trial
from expsamplers.scheduler import compiled
from expsamplers.scheduler import config as configs
from expsamplers.scheduler.output import CompiledStepOutput, StepOutput
from expsamplers.scheduler.timeline import Timeline

_SHARED = "Call set_timesteps() before each run, and give each concurrent request its own scheduler.fork()."


class ExpScheduler(SchedulerMixin, ConfigMixin):
    """A drop-in diffusers scheduler: `pipe.scheduler = ExpScheduler.from_config(pipe.scheduler.config)`.

    `from_config` and the constructor take these options, and the stock keys that describe a model
    (`prediction_type`, `beta_schedule`, `rescale_betas_zero_snr`, `shift`, `thresholding`, …).

    Args:
        method: A key of `METHODS`, or a UI's name such as "DPM++ 2M Karras". None chooses.
        grid: A key of `GRIDS`. None follows the sigmas that a pipeline sends, and otherwise chooses.
        calibration: A `Calibration`, used for the numbers of steps that it covers.
        seed: For a stochastic method, where the pipeline passes no generator: one seed, or one per image.
        denoise_final: End at σ = 0. Otherwise end at the schedule's lowest level.
        integer_timesteps: Round the grid, for a model with a learned time table.
        clamp_x0: Clamp each predicted x0 to ± this value. For pixel-space models only.
        noise_schedule: "betas", "flow" or "edm", where the config does not tell.
    """

    order = 1  # diffusers' name for model calls per timestep
    init_noise_sigma = 1.0
    default_method: ClassVar[str | None] = None
    on_step: Callable[[Tensor], Any] | None = None  # is shown each new state; the one hook that all pipelines reach
    trial: Trial | None = None  # set by a calibration, on a scheduler of its own
    _compatibles = list(configs.STOCK_CLASSES)  # noqa: RUF012

    def __init__(self, **keywords: Any) -> None:
        self._configure({}, keywords)

    @classmethod
    def from_config(cls, config: Any = None, return_unused_kwargs: bool = False, **keywords: Any) -> Any:
        """Take the model's facts from any supported scheduler's config, and the options from `keywords`."""
        if not isinstance(config, Mapping):
            raise TypeError(f"from_config needs a config such as pipe.scheduler.config, not a {type(config).__name__}")
        inherited = dict(config)
        # A solver that was chosen earlier must not override the one that is chosen now.
        if "method" in keywords or inherited.get("_class_name", cls.__name__) != cls.__name__:
            inherited.update(method=None, grid=None, calibration=None)
        elif "grid" in keywords:
            inherited.update(calibration=None)
        scheduler = cls.__new__(cls)
        scheduler._configure(inherited, keywords)
        return (scheduler, {}) if return_unused_kwargs else scheduler

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Any,
        subfolder: str | None = None,
        return_unused_kwargs: bool = False,
        **keywords: Any,
    ) -> Any:
        """Load a saved scheduler config, ours or a stock one."""
        for tensor_option in ("torch_dtype", "dtype", "variant", "use_safetensors"):
            keywords.pop(tensor_option, None)  # commonly passed to every component, and no concern of a scheduler's
        config, keywords = cls.load_config(
            pretrained_model_name_or_path, subfolder=subfolder, return_unused_kwargs=True, **keywords
        )
        if "_expsamplers_version" in config and cls.default_method is None:
            config["_class_name"] = cls.__name__  # the base class opens what any subclass saved, solver and all
        return cls.from_config(config, return_unused_kwargs, **keywords)

    def _configure(self, inherited: configs.Config, keywords: configs.Config) -> None:
        config = configs.complete(inherited, keywords)
        calibration = config["calibration"]
        if calibration is not None and not isinstance(calibration, Calibration):
            calibration = Calibration.from_dict(calibration)
        check_seed(config["seed"])
        method = config["method"] if config["method"] is not None else self.default_method
        self._solver = Solver(method, config["grid"], calibration)
        if not isinstance(self._solver.method, str | None):
            raise TypeError("a scheduler's config is saved as JSON, so its method must be a name")
        config.update(method=self._solver.method, grid=self._solver.grid, _class_name=type(self).__name__)
        self.register_to_config(**{**config, "calibration": calibration and calibration.to_dict()})

        self.schedule = configs.read_schedule(config)
        self.prediction = configs.read_prediction(config)
        self.schedule.check_prediction(self.prediction, self.schedule.level(self.schedule.t_max))
        if calibration:
            calibration.check(self.schedule)
        self._threshold = configs.read_threshold(config)
        self._learns_variance = str(config["variance_type"]).startswith("learned")
        self._is_stochastic = self._solver.method_for(Request(self.schedule, 1)).stochastic
        self._handle = compiled.register(self)
        self._reset()

    def _reset(self) -> None:
        self.num_inference_steps: int | None = None
        self.begin_index: int | None = None
        self.plan: Plan | None = None
        self._first_index: int | None = None
        self._engine: Engine | None = None
        self.state = RunState()
        self._timeline: Timeline | None = None
        self._streams: tuple[Tensor, ...] = ()
        times = np.linspace(self.schedule.t_max, self.schedule.t_min, self.config["num_train_timesteps"])
        self.timesteps = torch.tensor(self._model_time(times), dtype=torch.float32)
        self.sigmas = self._sigmas(*self.schedule.alpha_sigma(times))

    def fork(self) -> Any:
        """An independent scheduler with the same settings, for another request. It shares no run state."""
        twin = copy.copy(self)
        twin._reset()
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._handle = compiled.register(self)

    def __len__(self) -> int:
        return int(self.config["num_train_timesteps"])

    @property
    def alphas_cumprod(self) -> Tensor:
        """α² at each training timestep of a beta schedule."""
        if not isinstance(self.schedule, DiscreteVP):
            raise AttributeError("only a beta schedule has alphas_cumprod")
        return torch.tensor(self.schedule.alphas_cumprod, dtype=torch.float32)

    @property
    def step_index(self) -> int | None:
        """The position of the next model call, once the run has begun."""
        return None if self._first_index is None or self._engine is None else self._first_index + self.state.call

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        timesteps: Sequence[float] | None = None,
        sigmas: Sequence[float] | None = None,
        mu: float | None = None,
    ) -> None:
        """Begin a run of `num_inference_steps` model calls, or one on the given `timesteps` or `sigmas`."""
        schedule = self.schedule
        is_flow = isinstance(schedule, FlowMatching)
        if is_flow:
            if self.config.get("use_dynamic_shifting") and mu is None and timesteps is None:
                raise ValueError("this model shifts its noise levels with the resolution, so set_timesteps needs mu=")
            schedule = configs.read_schedule(self.config, mu)
        if timesteps is not None and self.config.get("invert_sigmas"):
            timesteps = self._model_time(torch.as_tensor(timesteps).cpu().numpy()).tolist()
        self._request = replace(
            Request.read(schedule, num_inference_steps, timesteps, sigmas, self.config["denoise_final"]),
            times_are_default=is_flow and sigmas is not None,
            time_format="int64" if self.config["integer_timesteps"] else "float32",
        )
        plan = self.trial.choose(self._request) if self.trial else choose_plan(self._request, self._solver)

        self.schedule, self.plan, self.num_inference_steps = schedule, plan, len(plan.rows)
        self.begin_index = self._first_index = None
        self.state, self._streams = RunState(), ()
        self._engine = self._make_engine(plan)
        times, alphas, sigmas_ = np.array(plan.levels).T
        dtype = torch.int64 if self.config["integer_timesteps"] else torch.float32
        self._timeline = Timeline(self._model_time(times[:-1]).tolist(), dtype, device, self._timeline)
        self.timesteps, self.sigmas = self._timeline.tensor, self._sigmas(alphas, sigmas_)
        self._engine.upload(self.timesteps.device)

    def _make_engine(self, plan: Plan) -> Engine:
        taps = (self.trial.observer, self.trial.rows) if self.trial else ()
        return Engine(plan, self.schedule, self.prediction, self._threshold, *taps)

    def _model_time(self, t: np.ndarray) -> np.ndarray:
        """From the schedule's time to the model's, or back. Mochi's runs the other way."""
        return self.schedule.t_max - t if self.config.get("invert_sigmas") else t

    def _sigmas(self, alpha: np.ndarray, sigma: np.ndarray) -> Tensor:
        if isinstance(self.schedule, FlowMatching):
            return torch.tensor(alpha if self.config.get("invert_sigmas") else sigma, dtype=torch.float32)
        return torch.tensor(sigma / np.maximum(alpha, 1e-12), dtype=torch.float32)

    def set_begin_index(self, begin_index: int = 0) -> None:
        """Start the run at this position of `timesteps`, as img2img does."""
        if self.plan and not 0 <= begin_index <= len(self.plan.rows):
            raise ValueError(f"begin index {begin_index} is outside this run of {len(self.plan.rows)} steps")
        self.begin_index = int(begin_index)

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        """The sample itself: latents stay at unit scale."""
        return sample

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor | float,
        sample: Tensor,
        eta: float = 0.0,
        use_clipped_model_output: bool | None = None,
        generator: Generators = None,
        return_dict: bool = True,
    ) -> Any:
        """Advance `sample` to the next timestep, in its own dtype and on its own device.

        The result is (prev_sample, pred_original_sample), by index or by name, whatever `return_dict` is.
        `eta` adds noise to `ddim`. `use_clipped_model_output` has no effect: ε always follows a clamped x0.
        """
        if torch.compiler.is_compiling():
            if eta or (generator is not None and self._is_stochastic):
                raise ValueError("a compiled step takes no eta or generator; use a stochastic method and seed=")
            return CompiledStepOutput(*compiled.step(self._handle, model_output, torch.as_tensor(timestep), sample))
        engine, timeline = self._engine, self._timeline
        if engine is None or timeline is None:
            raise RuntimeError(f"step() was called outside a run. {_SHARED}")
        if self._first_index is None:
            engine = self._begin(engine, timeline, timestep, sample, eta)
        assert self._first_index is not None
        index = self._first_index + self.state.call
        if index >= len(timeline.values):
            raise RuntimeError(f"this run's {len(timeline.values)} steps are done. {_SHARED}")
        if timeline.contradicts(timestep, index):
            raise RuntimeError(
                f"step() got timestep {timestep}, but the next one is {timeline.values[index]}. {_SHARED}"
            )
        if self._learns_variance and model_output.shape[1] == 2 * sample.shape[1]:
            model_output = model_output[:, : sample.shape[1]]
        noise = NoiseSource(self.config["seed"], generator, self._streams)
        prev_sample, prediction = engine.step(self, sample, model_output, noise)
        self._streams = noise.streams
        if self.on_step:
            self.on_step(prev_sample)
        return StepOutput.of(prev_sample, prediction)

    def _begin(
        self, engine: Engine, timeline: Timeline, timestep: Tensor | float, sample: Tensor, eta: float
    ) -> Engine:
        """Find where the run starts. From anywhere but the top, it needs a plan that has no history yet."""
        first = timeline.locate(timestep) if self.begin_index is None else self.begin_index
        if (first or eta) and first < len(timeline.values):
            if self.trial:
                raise ValueError("a calibration runs from pure noise: calls cannot use eta or a strength below 1")
            rest = choose_plan(self._request.on(engine.plan.levels[first:]), replace(self._solver, eta=eta))
            self._engine = engine = self._make_engine(rest)
        calibration = self._solver.calibration
        if calibration and tuple(sample.shape[1:]) != calibration.latent_shape:
            warnings.warn(
                f"the calibration was fitted on latents of shape {calibration.latent_shape}, not "
                f"{tuple(sample.shape[1:])}; check it at this size with `expsamplers compare`",
                stacklevel=3,
            )
        self._first_index = first
        return engine

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor | float) -> Tensor:
        """α·original_samples + σ·noise, at one timestep or one per sample, on or off the grid."""
        alpha, sigma = self._alpha_sigma(timesteps, original_samples, noise)
        return (alpha * original_samples + sigma * noise).to(original_samples.dtype)

    def scale_noise(self, sample: Tensor, timestep: Tensor | float, noise: Tensor) -> Tensor:
        """`add_noise`, as flow pipelines spell it."""
        return self.add_noise(sample, noise, timestep)

    def get_velocity(self, sample: Tensor, noise: Tensor, timesteps: Tensor | float) -> Tensor:
        """The training target α·noise − σ·sample; for a flow, noise − sample."""
        alpha, sigma = self._alpha_sigma(timesteps, sample, noise)
        if isinstance(self.schedule, FlowMatching):
            return sample - noise if self.config.get("invert_sigmas") else noise - sample
        return (alpha * noise - sigma * sample).to(sample.dtype)

    def _alpha_sigma(self, timesteps: Tensor | float, like: Tensor, noise: Tensor) -> Tensor:
        try:
            batch = torch.broadcast_shapes(like.shape, noise.shape)[0]
        except RuntimeError as error:
            raise ValueError(
                f"noise of shape {tuple(noise.shape)} does not fit samples of {tuple(like.shape)}"
            ) from error
        times = self._model_time(np.array(torch.as_tensor(timesteps).flatten().tolist(), dtype=np.float64))
        if len(times) not in (1, batch):
            raise ValueError(f"{len(times)} timesteps do not match a batch of {batch}")
        times = within(times, *self.schedule.domain, "timesteps", slack=0.005)  # bfloat16 rounds 999 to 1000
        dtype = torch.promote_types(like.dtype, torch.float32)
        columns = torch.tensor(np.array(self.schedule.alpha_sigma(times)), dtype=dtype, device=like.device)
        return columns.view(2, -1, *[1] * (like.ndim - 1))
