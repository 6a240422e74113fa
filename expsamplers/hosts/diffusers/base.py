"""The part of `ExpScheduler` that needs no run: its config, its tables and the forward process."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from diffusers.configuration_utils import ConfigMixin
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from torch import Tensor

from expsamplers.hosts.diffusers import config as configs
from expsamplers.hosts.diffusers.settings import Settings
from expsamplers.hosts.diffusers.stock import STOCK_CLASSES, Config
from expsamplers.hosts.diffusers.tables import Table, alpha_sigma, training_tables


class ConfiguredScheduler(SchedulerMixin, ConfigMixin):
    """It follows its config, also when that is changed later."""

    default_method: ClassVar[str | None] = None
    _compatibles = list(STOCK_CLASSES)  # noqa: RUF012

    _tables: dict[str, Tensor]

    betas, alphas, alphas_cumprod, timesteps, sigmas = Table(), Table(), Table(), Table(), Table()

    def __init__(self, **keywords: Any) -> None:
        self.configure({}, keywords)

    @classmethod
    def from_config(cls, config: Config | None = None, return_unused_kwargs: bool = False, **keywords: Any) -> Self:
        """Take the model's facts from any supported scheduler's config, and the options from `keywords`."""
        if not isinstance(config, Mapping):
            raise TypeError(f"from_config needs a config such as pipe.scheduler.config, not a {type(config).__name__}")
        inherited = configs.as_edited(config)
        # A solver that was chosen earlier must not override the one that is chosen now.
        if "method" in keywords or inherited.get("_class_name", cls.__name__) != cls.__name__:
            inherited.update(method=None, grid=None, calibration=None)
        elif "grid" in keywords:
            inherited.update(calibration=None)
        elif keywords.get("calibration") is not None:
            inherited.update(method=None, grid=None)
        scheduler = cls.__new__(cls)
        scheduler.configure(inherited, keywords)
        return (scheduler, {}) if return_unused_kwargs else scheduler  # type: ignore[return-value]

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Any,
        subfolder: str | None = None,
        return_unused_kwargs: bool = False,
        **keywords: Any,
    ) -> Self:
        """Load a saved scheduler config, ours or a stock one."""
        for tensor_option in ("torch_dtype", "dtype", "variant", "use_safetensors"):
            keywords.pop(tensor_option, None)  # commonly passed to every component, and no concern of a scheduler's
        config, keywords = cls.load_config(
            pretrained_model_name_or_path, subfolder=subfolder, return_unused_kwargs=True, **keywords
        )
        if "_expsamplers_version" in config and cls.default_method is None:
            config["_class_name"] = cls.__name__  # the base class opens what any subclass saved, solver and all
        return cls.from_config(config, return_unused_kwargs, **keywords)

    def configure(self, inherited: Config, keywords: Config) -> None:
        """What the constructor and `from_config` share."""
        config = configs.complete(inherited, keywords, self.default_method) | {"_class_name": type(self).__name__}
        self._settings = Settings(config)
        self.reset_tables()
        self.register_to_config(**config)

    @property
    def settings(self) -> Settings:
        """The config as it stands now, read."""
        if config := configs.revised(self._settings.config, self.config):
            settings = Settings(config)
            if any(config.get(key) != self._settings.config.get(key) for key in configs.SCHEDULE_KEYS):
                self.reset_tables()
            self._settings = settings
            self.register_to_config(**config)
        return self._settings

    @property
    def prediction(self) -> str:
        """What the model returns, by `sample()`'s name for it."""
        return self.settings.prediction

    def __len__(self) -> int:
        return int(self.config["num_train_timesteps"])

    def tables(self, wanted: str) -> Mapping[str, Tensor]:
        """The tables, among them `wanted` if this kind of model has it."""
        if wanted in ("timesteps", "sigmas") and wanted in self._tables:  # loops read these at every step
            return self._tables
        settings = self.settings
        if wanted not in self._tables:
            self._tables = training_tables(settings) | self._tables
        return self._tables

    def reset_tables(self) -> None:
        """Go back to the tables that the config describes."""
        self._tables = {}

    def assign_table(self, name: str, value: Tensor) -> None:
        """Other values in `alphas_cumprod` make it the model's schedule, as they do in diffusers."""
        if (
            name == "alphas_cumprod"
            and not torch.allclose(
                signal := value.cpu().double(), self.alphas_cumprod.cpu().double(), rtol=1e-4, atol=1e-9
            )
            and not torch.equal(value.cpu(), self.alphas_cumprod.to("cpu", value.dtype))
        ):
            betas = 1 - signal / torch.cat([signal.new_ones(1), signal[:-1]])
            self.register_to_config(trained_betas=betas.tolist(), rescale_betas_zero_snr=False)
            self.tables(name)
        self._tables = {**self._tables, name: value}

    def set_shift(self, shift: float) -> None:
        """Change a flow's shift for the runs that follow."""
        self.register_to_config(shift=shift)

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        """The sample itself: latents stay at unit scale."""
        return sample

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
        if self.config["noise_schedule"] == "flow":
            return sample - noise if self.config.get("invert_sigmas") else noise - sample
        return (alpha * noise - sigma * sample).to(sample.dtype)

    def _alpha_sigma(self, timesteps: Tensor | float, like: Tensor, noise: Tensor) -> Tensor:
        settings = self.settings
        table = None if settings.betas is None else self.alphas_cumprod
        return alpha_sigma(settings, table, torch.as_tensor(timesteps), like, noise)
