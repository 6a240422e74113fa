"""The diffusers scheduler that ours replaced. It defines what a call means."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch

from expsamplers.core.grids import as_array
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

_RESPACINGS = ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "use_lu_lambdas")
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


def adds_noise(name: str, config: Config) -> bool:
    """Whether the stock class of that name draws fresh noise under this config."""
    is_sde = name.startswith(("DPMSolver", "EDMDPM")) and str(config.get("algorithm_type")).startswith("sde-")
    return is_sde or any(word in name for word in ("Ancestral", "SDE", "SASolver", "DDPM"))


def replaced_scheduler(config: Config, first_order: bool = False) -> Any:
    """A new scheduler like the one that our `config` came from; if there was none, Euler.

    With `first_order`, a scheduler of higher order gives way to Euler, which keeps any ancestral noise.
    """
    name, family = config.get("_replaced_class") or "", config["noise_schedule"]
    is_flow = name.startswith("FlowMatch") or config.get("use_flow_sigmas")
    is_usable = name and "Inverse" not in name
    if not is_usable or family != ("flow" if is_flow else "edm" if name.startswith("EDM") else "betas"):
        name, config = _USUAL[family], {"shift": config.get("flow_shift", 1.0), **config}
    elif first_order and not name.startswith(("DDIM", "DDPM", "Euler", "FlowMatchEuler")):
        is_ancestral = family == "betas" and adds_noise(name, config)
        name = "EulerAncestralDiscreteScheduler" if is_ancestral else _USUAL[family]
        config = {**config, "shift": config["flow_shift"]} if config.get("use_flow_sigmas") else config
    return getattr(diffusers, name)(**{key: config[key] for key in _parameters(name) if key in config})


class Arguments(NamedTuple):
    """What `set_timesteps` was given."""

    steps: int | None = None
    timesteps: Sequence[float] | None = None
    sigmas: Sequence[float] | None = None
    mu: float | None = None


def started(config: Config, arguments: Arguments, first_order: bool = False) -> Any:
    """The replaced scheduler with its timesteps set. Euler stands in for one that cannot take these arguments."""
    config = {**config, "variance_type": config["variance_type"] or "fixed_small"}
    if config["clamp_x0"] is not None:
        config |= {"thresholding": False, "clip_sample": True, "clip_sample_range": config["clamp_x0"]}
    lists = {"timesteps": arguments.timesteps, "sigmas": arguments.sigmas}
    keywords: dict[str, Any] = {name: as_array(each) for name, each in lists.items() if each is not None}
    keywords = keywords or {"num_inference_steps": arguments.steps}
    if config.get("use_dynamic_shifting"):
        keywords["mu"] = arguments.mu
    stock = replaced_scheduler(config, first_order)
    if not keywords.keys() <= inspect.signature(stock.set_timesteps).parameters.keys():
        stock = replaced_scheduler(config | {"_replaced_class": None})
    if any(each is not None for each in lists.values()) and config["noise_schedule"] != "flow":
        stock.register_to_config(**dict.fromkeys(_RESPACINGS, False))  # with which it would refuse them
    stock.set_timesteps(**keywords)
    return stock


def call_times(stock: Any, schedule: Schedule) -> Array:
    """The level of each of a started scheduler's calls. Some classes round their timesteps, but none its sigmas."""
    told = stock.timesteps.double().numpy()
    sigmas = getattr(stock, "sigmas", torch.empty(0)).double().numpy()[:-1]
    if isinstance(schedule, FlowMatching):
        times = schedule.t_max * (1 - sigmas if stock.config.get("invert_sigmas") else sigmas)
        return np.clip(times, 1e-6 * schedule.t_max, schedule.t_max)
    if len(sigmas) == len(told) and stock.order == 1:
        times = schedule.time(sigmas)
        told = np.where(np.abs(times - told) > 0.01, times, told)
    return np.clip(told, schedule.t_min, schedule.t_max)


def step_times(stock: Any, schedule: Schedule, steps: int) -> Array:
    """The level at which a started scheduler begins each of its steps, strictly falling."""
    times = call_times(stock, schedule) if isinstance(schedule, FlowMatching) else stock.timesteps.double().numpy()
    times = np.clip(times[:: stock.order][:steps], schedule.t_min, schedule.t_max)
    # PNDM repeats a timestep, and rounding can make others equal.
    gaps = 1e-5 * (schedule.t_max - schedule.t_min) * np.arange(len(times))
    return np.minimum(np.maximum.accumulate((times + gaps)[::-1])[::-1] - gaps, schedule.t_max - gaps)
