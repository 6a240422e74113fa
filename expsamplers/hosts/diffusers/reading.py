"""What a stock scheduler's run is, read from the scheduler once its timesteps are set."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from expsamplers.core.levels import DATA, NOISE, VELOCITY, Form, Level
from expsamplers.core.schedules import Array
from expsamplers.hosts.diffusers.stock import STOCK_CLASSES, adds_noise
from expsamplers.runtime.thresholding import DynamicThreshold, StaticClamp, Threshold

FEW_STEP_CLASSES = (
    "LCMScheduler", "TCDScheduler", "SCMScheduler", "FlowMatchLCMScheduler", "CMStochasticIterativeScheduler",
)  # fmt: skip
_SERVED_CLASSES = (
    *(name for name in STOCK_CLASSES if "Inverse" not in name),
    *("CogVideoXDDIMScheduler", "CogVideoXDPMScheduler", "CosineDPMSolverMultistepScheduler"),
)


class StockRun(NamedTuple):
    """`levels` has one entry for each timestep and one for the end, at the scale of the scheduler's samples."""

    timesteps: list[float]
    levels: tuple[Level, ...]
    output_forms: tuple[Form, ...]
    adds_noise: bool
    threshold: Threshold | None


def class_name(scheduler: Any) -> str:
    """The name of its class in diffusers, also for a subclass. A scheduler that cannot be forecast is refused."""
    names = [each.__name__ for each in type(scheduler).__mro__]
    if "ExpScheduler" in names:
        raise ValueError("forecast keeps your own scheduler, and attach replaces it; use one of the two")
    if name := next((name for name in names if name in (*_SERVED_CLASSES, *FEW_STEP_CLASSES)), None):
        return name
    raise ValueError(f"the noise levels of a {names[0]} are not known, so its model calls cannot be forecast")


def read_run(scheduler: Any) -> StockRun:
    """This reads from the device, so it is done before the first step."""
    name, config = class_name(scheduler), scheduler.config
    count = len(scheduler.timesteps)
    sigmas = _on_host(getattr(scheduler, "sigmas", torch.empty(0)))
    is_flow = name.startswith("FlowMatch") or config.get("use_flow_sigmas")
    if is_flow and sigmas.max() <= 1:
        sigmas = 1 - sigmas if config.get("invert_sigmas") else sigmas
        # The multistep classes lower the top by a millionth, to keep their logarithms finite.
        alphas = np.where(sigmas > 1 - 1e-5, 0.0, 1 - sigmas)
    elif is_flow:  # Cosmos steps x0 + σ·ε with the flow's class
        alphas = np.ones(count + 1)
    else:
        alphas, sigmas = _diffusion_levels(scheduler, name, sigmas)
    # A step at σ = 0 changes nothing, but its output must still have a meaning.
    sigmas = np.append(np.maximum(sigmas[:count], 1e-6), 0.0)
    levels = tuple(map(Level, range(count + 1), [*alphas[:count].tolist(), 1.0], sigmas.tolist(), strict=True))
    if is_flow:
        slope = NOISE if sigmas.max() > 1 else Form(1.0, -1.0) if config.get("invert_sigmas") else VELOCITY
        forms = (slope,) * count
    else:
        forms = tuple(_output_form(config, level) for level in levels[:-1])
    is_noisy = adds_noise(name, config) or name.startswith(("CogVideoXDPM", "Cosine"))
    return StockRun(scheduler.timesteps.tolist(), levels, forms, is_noisy, _threshold(name, config))


def _on_host(values: Any) -> Array:
    return np.array(values.tolist(), dtype=np.float64)


def _diffusion_levels(scheduler: Any, name: str, ratios: Array) -> tuple[Array, Array]:
    """α and σ, from the scheduler's σ/α if it has one for each timestep."""
    if len(ratios) != len(scheduler.timesteps) + 1 or name.startswith(("KDPM2", "DPMSolverSDE")):
        signal = _on_host(scheduler.alphas_cumprod)
        signal = np.interp(_on_host(scheduler.timesteps), range(len(signal)), signal)
        alphas, sigmas = np.sqrt(signal), np.sqrt(1 - signal)
    else:
        alphas, sigmas = 1 / np.hypot(1, ratios), ratios / np.hypot(1, ratios)
    if float(scheduler.init_noise_sigma) == 1:
        return alphas, sigmas
    return np.ones_like(alphas), sigmas / alphas  # Euler and its kin carry x0 + σ·ε


def _output_form(config: Any, level: Level) -> Form:
    prediction = config.get("prediction_type", "epsilon")
    if prediction in ("sample", "original_sample"):
        return DATA
    if "sigma_data" in config:  # the raw output F of a preconditioned network, or −F
        sign, spread = 1 if prediction == "epsilon" else -1, config["sigma_data"]
        norm = math.hypot(level.sigma, spread)
        return Form(sign * level.sigma / (spread * norm), -sign * spread / norm)
    return NOISE if prediction == "epsilon" else Form(-level.sigma / level.norm, level.alpha / level.norm)


def _threshold(name: str, config: Any) -> Threshold | None:
    """A class ignores the keys that it only inherited."""
    if config.get("thresholding") and name.startswith(("DDIM", "DDPM", "DPMSolver", "DEIS", "UniPC", "SASolver")):
        return DynamicThreshold(config["dynamic_thresholding_ratio"], config["sample_max_value"])
    if config.get("clip_sample") and name.startswith(("DDIM", "DDPM", "Heun")):
        return StaticClamp(config["clip_sample_range"])
    return None
