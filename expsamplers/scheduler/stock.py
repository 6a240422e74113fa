"""The diffusers scheduler that ours replaced. It defines what `strength` means, and a distilled model's timesteps."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

import diffusers
import numpy as np

from expsamplers.core.schedules import Array, FlowMatching, Schedule

Config = Mapping[str, Any]

STOCK_CLASSES = tuple(
    f"{name}Scheduler"
    for name in (
        "DDIM", "DDIMInverse", "DDIMParallel", "DDPM", "DDPMParallel", "PNDM", "LMSDiscrete", "EulerDiscrete",
        "EulerAncestralDiscrete", "HeunDiscrete", "KDPM2Discrete", "KDPM2AncestralDiscrete", "DPMSolverMultistep",
        "DPMSolverMultistepInverse", "DPMSolverSinglestep", "DPMSolverSDE", "DEISMultistep", "UniPCMultistep",
        "SASolver", "EDMEuler", "EDMDPMSolverMultistep", "FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete",
    )
)  # fmt: skip
"""The schedulers whose configs are understood."""

_USUAL = {"betas": "EulerDiscreteScheduler", "flow": "FlowMatchEulerDiscreteScheduler", "edm": "EDMEulerScheduler"}


@cache
def _parameters(name: str) -> frozenset[str]:
    return frozenset(inspect.signature(getattr(diffusers, name).__init__).parameters) - {"self"}


def class_of(config: Config) -> str | None:
    """The stock class that a config came from. One that was never saved has no name, but that class's keys first."""
    if config.get("_class_name") in STOCK_CLASSES:
        return str(config["_class_name"])
    keys = [key for key in config if not key.startswith("_")]

    def fit(name: str) -> tuple[bool, int]:
        return _parameters(name) == set(keys[: len(_parameters(name))]), len(_parameters(name))

    return max((name for name in STOCK_CLASSES if _parameters(name) <= set(keys)), key=fit, default=None)


def replaced_scheduler(config: Config) -> Any:
    """A new scheduler like the one that our `config` came from; if there was none, Euler."""
    name, family = config.get("_replaced_class") or "", config["noise_schedule"]
    is_flow = name.startswith("FlowMatch") or config.get("use_flow_sigmas")
    if not name or "Inverse" in name or family != ("flow" if is_flow else "edm" if name.startswith("EDM") else "betas"):
        name, config = _USUAL[family], {"shift": config.get("flow_shift", 1.0), **config}
    return getattr(diffusers, name)(**{key: config[key] for key in _parameters(name) if key in config})


def stock_times(config: Config, schedule: Schedule, steps: int, mu: float | None) -> Array:
    """The level at which the replaced scheduler begins each of its steps."""
    stock = replaced_scheduler(config)
    stock.set_timesteps(steps, **({"mu": mu} if stock.config.get("use_dynamic_shifting") else {}))
    if isinstance(schedule, FlowMatching):  # some classes truncate their timesteps, but none its sigmas
        times = schedule.t_max * (1 - stock.sigmas if config.get("invert_sigmas") else stock.sigmas)
    else:
        times = stock.timesteps
    times = np.clip(times[:: stock.order][:steps].double().numpy(), schedule.t_min, schedule.t_max)
    # PNDM repeats a timestep, and rounding can make others equal.
    gaps = 1e-5 * (schedule.t_max - schedule.t_min) * np.arange(len(times))
    return np.minimum(np.maximum.accumulate((times + gaps)[::-1])[::-1] - gaps, schedule.t_max - gaps)
