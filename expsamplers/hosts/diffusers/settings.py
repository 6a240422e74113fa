"""A scheduler's config, read: the model's schedule, output and clamp, and the user's choice of solver."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import diffusers
import numpy as np
import torch

from expsamplers.core.levels import Level
from expsamplers.core.schedules import Array, DiscreteVP, FlowMatching, PreconditionedEDM, Schedule, named_betas
from expsamplers.hosts.diffusers.stock import Config
from expsamplers.runtime.noise import check_seed
from expsamplers.runtime.thresholding import DynamicThreshold, StaticClamp, Threshold
from expsamplers.solvers.calibration import Calibration
from expsamplers.solvers.planner import Solver
from expsamplers.solvers.request import check_guidance

_PREDICTIONS = {"epsilon": "epsilon", "v_prediction": "v", "sample": "x0", "flow_prediction": "flow"}
_BORROWED_BETAS = {"sigmoid": "DDPMScheduler", "laplace": "DDPMScheduler", "exp": "HeunDiscreteScheduler"}
_BETA_KEYS = ("beta_schedule", "beta_start", "beta_end", "num_train_timesteps")


class Settings:
    """Nothing here changes. What only sampling needs is checked when a run begins, so that trainers can do without."""

    def __init__(self, config: Config) -> None:
        self.config = config = dict(config)
        check_seed(config["seed"])
        check_guidance(config["guidance"])
        calibration = None if config["calibration"] is None else Calibration.from_dict(config["calibration"])
        self.solver = Solver(config["method"], config["grid"], calibration)
        self.prediction = _read_prediction(config)
        self.threshold = _read_threshold(config)
        self.learns_variance = str(config["variance_type"]).startswith("learned")
        self.betas = _read_betas(config) if config["noise_schedule"] == "betas" else None
        if self.betas is None or calibration:
            schedule = self.schedule
            if calibration:
                calibration.check(schedule)

    def __deepcopy__(self, memo: dict[int, Any]) -> Settings:
        return self

    @cached_property
    def schedule(self) -> Schedule:
        config = self.config
        if self.betas is not None:
            return DiscreteVP(self.betas, bool(config.get("rescale_betas_zero_snr")), config.get("steps_offset", 0))
        if config["noise_schedule"] == "flow":
            return _read_flow(config, None)
        return PreconditionedEDM(
            **{key: config[key] for key in ("sigma_min", "sigma_max", "sigma_data") if key in config}
        )

    def schedule_at(self, mu: float | None) -> Schedule:
        """The schedule of one run. `mu` is the resolution-dependent shift that some flow pipelines send."""
        return _read_flow(self.config, mu) if self.config["noise_schedule"] == "flow" else self.schedule

    def model_time(self, t: Array) -> Array:
        """From the schedule's time to the model's, or back. Mochi's runs the other way."""
        return self.schedule.t_max - t if self.config.get("invert_sigmas") else t

    def sigmas_of(self, levels: Sequence[Level]) -> torch.Tensor:
        """What diffusers calls the sigmas of these levels."""
        _, alpha, sigma = torch.tensor(levels, dtype=torch.float64).T
        if self.config["noise_schedule"] == "flow":
            return (alpha if self.config.get("invert_sigmas") else sigma).float()
        return (sigma / alpha.clamp(min=1e-12)).float()


def _read_prediction(config: Config) -> str:
    """The model's output type, by `sample()`'s name for it."""
    name = config["prediction_type"]
    if name not in _PREDICTIONS:
        raise ValueError(f"prediction_type must be one of {', '.join(_PREDICTIONS)}, not {name!r}")
    if config["noise_schedule"] == "flow" and name == "epsilon" and "shift" in config:
        name = "flow_prediction"  # flow Euler has no such key: this is the default of a class that it passed through
    return "reversed_flow" if name == "flow_prediction" and config.get("invert_sigmas") else _PREDICTIONS[name]


def _read_betas(config: Config) -> Array:
    if config.get("trained_betas") is not None:
        betas = np.asarray(config["trained_betas"], dtype=np.float64)
    elif owner := _BORROWED_BETAS.get(config["beta_schedule"]):
        betas = getattr(diffusers, owner)(**{key: config[key] for key in _BETA_KEYS}).betas.double().numpy()
    else:
        betas = named_betas(*(config[key] for key in _BETA_KEYS))
    if betas.ndim != 1 or not ((betas >= 0) & (betas <= 1)).all():
        raise ValueError("betas must be a list of numbers between 0 and 1")
    return betas


def _read_flow(config: Config, mu: float | None) -> FlowMatching:
    t_max = float(config["num_train_timesteps"])
    t_min = 1.0 if t_max > 1 else 1e-3  # audio models count time from 0 to 1
    if config.get("use_dynamic_shifting"):
        kind = config.get("time_shift_type", "exponential")
        if kind not in ("exponential", "linear"):
            raise ValueError(f"time_shift_type must be exponential or linear, not {kind!r}")
        shift = 1.0 if mu is None else math.exp(mu) if kind == "exponential" else float(mu)
    elif "shift" not in config or (config.get("use_flow_sigmas") and config.get("flow_shift", 1) != 1):
        shift = config.get("flow_shift", 1.0)
    else:
        shift = config["shift"]
        t_min = FlowMatching(shift, None, t_min, t_max).t_lowest  # flow Euler shifts its lowest time twice
    return FlowMatching(shift, config.get("shift_terminal"), t_min, t_max)


def _read_threshold(config: Config) -> Threshold | None:
    """The clamp on x0. `clip_sample` is not read: stock classes default it to True, even on latents."""
    if config["clamp_x0"] is not None:
        return StaticClamp(config["clamp_x0"])
    if config.get("thresholding"):
        return DynamicThreshold(config.get("dynamic_thresholding_ratio", 0.995), config.get("sample_max_value", 1.0))
    return None
