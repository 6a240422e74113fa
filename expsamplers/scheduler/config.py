"""What a diffusers scheduler config says about the model, as opposed to the solver that it came with."""

import difflib
import math
from collections.abc import Mapping
from typing import Any

from expsamplers.core.schedules import DiscreteVP, FlowMatching, PreconditionedEDM, Schedule
from expsamplers.planning.calibration import Calibration
from expsamplers.runtime.thresholding import DynamicThreshold, StaticClamp, Threshold

Config = Mapping[str, Any]

CONFIG_VERSION = 1

OPTIONS: Config = {
    "method": None,
    "grid": None,
    "calibration": None,
    "seed": None,
    "denoise_final": True,
    "integer_timesteps": False,
    "clamp_x0": None,
    "noise_schedule": None,
}
"""Our own keys, with their defaults. No stock scheduler uses one, so none can leak in or out."""

_FAMILY_KEYS = {
    "betas": ("beta_start", "beta_end", "beta_schedule", "trained_betas", "rescale_betas_zero_snr"),
    "flow": (
        "shift", "flow_shift", "use_flow_sigmas", "use_dynamic_shifting", "time_shift_type", "shift_terminal",
        "invert_sigmas", "base_shift", "max_shift", "base_image_seq_len", "max_image_seq_len",
    ),
    "edm": ("sigma_min", "sigma_max", "sigma_data"),
}  # fmt: skip
_THRESHOLD_KEYS = ("thresholding", "dynamic_thresholding_ratio", "sample_max_value")
_COMMON_KEYS = ("num_train_timesteps", "prediction_type", "variance_type", "steps_offset", *_THRESHOLD_KEYS)
FAMILIES = tuple(_FAMILY_KEYS)
MODEL_KEYS = frozenset(_COMMON_KEYS).union(*_FAMILY_KEYS.values())
"""The stock keys that have an effect here, or that pipelines read."""

STOCK_CLASSES = tuple(
    f"{name}Scheduler"
    for name in [
        "DDIM",
        "DDIMInverse",
        "DDIMParallel",
        "DDPM",
        "DDPMParallel",
        "PNDM",
        "LMSDiscrete",
        "EulerDiscrete",
        "EulerAncestralDiscrete",
        "HeunDiscrete",
        "KDPM2Discrete",
        "KDPM2AncestralDiscrete",
        "DPMSolverMultistep",
        "DPMSolverMultistepInverse",
        "DPMSolverSinglestep",
        "DPMSolverSDE",
        "DEISMultistep",
        "UniPCMultistep",
        "SASolver",
        "EDMEuler",
        "EDMDPMSolverMultistep",
        "FlowMatchEulerDiscrete",
        "FlowMatchHeunDiscrete",
    ]
)
"""The schedulers whose configs are understood."""

_OUR_SPELLING = {
    "use_karras_sigmas": "grid='karras'",
    "use_exponential_sigmas": "grid='logsnr'",
    "use_beta_sigmas": "grid='beta'",
    "timestep_spacing": "grid=",
    "solver_order": "method=",
    "solver_type": "method=",
    "algorithm_type": "method=",
    "clip_sample": "clamp_x0=",
    "final_sigmas_type": "denoise_final=",
}

_FOREIGN_MODELS = {
    "original_inference_steps": "a consistency-distilled model (LCM, TCD)",
    "scale_factors": "a consistency-distilled flow model",
    "clip_denoised": "a consistency model",
    "snr_shift_scale": "CogVideoX's shifted schedule",
    "stages": "a pyramid of flows",
    "n_grid": "a policy-based flow",
    "shift_provided_sigmas": "a flow with its own time convention",
}

_PREDICTIONS = {"epsilon": "epsilon", "v_prediction": "v", "sample": "x0", "flow_prediction": "flow"}


def check_keywords(keywords: Config) -> None:
    """Refuse a keyword that would have no effect."""
    for name in keywords.keys() - OPTIONS.keys() - MODEL_KEYS:
        close = difflib.get_close_matches(name, [*OPTIONS, *MODEL_KEYS], n=1)
        advice = _OUR_SPELLING.get(name) or (f"{close[0]}=" if close else f"one of {', '.join(OPTIONS)}")
        raise TypeError(f"unknown scheduler option {name!r}; use {advice}")
    for name in ("denoise_final", "integer_timesteps"):
        if not isinstance(keywords.get(name, True), bool):
            raise TypeError(f"{name} must be True or False, not {keywords[name]!r}")
    if not isinstance(keywords.get("calibration"), Calibration | Mapping | None):
        raise TypeError("calibration must be a Calibration; read a file with Calibration.load(path)")


def _foreign_model(config: Config) -> str | None:
    origin = config.get("_class_name", STOCK_CLASSES[0])
    if config.get("timestep_type") == "continuous":
        return "a model with continuous timesteps (Stable Video Diffusion)"
    if "sigma_data" in config and "solver_order" in config and "algorithm_type" not in config:
        return "Stable Audio's cosine schedule"
    reason = next((reason for key, reason in _FOREIGN_MODELS.items() if key in config), None)
    return reason or (None if origin in STOCK_CLASSES else origin)


def detect_family(config: Config) -> str:
    """Which of FAMILIES a config describes. Keys decide, as a config may have passed through several classes."""
    if (family := config.get("noise_schedule")) is not None:
        if family not in FAMILIES:
            raise ValueError(f"noise_schedule must be one of {', '.join(FAMILIES)}, not {family!r}")
        return family
    remedy = f"if the model is an ordinary one, say which kind with noise_schedule= ({', '.join(FAMILIES)})"
    if reason := _foreign_model(config):
        raise ValueError(f"this config is for {reason}, which is not supported; {remedy}")
    if config.get("use_flow_sigmas") or config.get("prediction_type") == "flow_prediction":
        return "flow"
    if "sigma_data" in config and "sigma_max" in config:
        return "edm"
    has_betas = any(config.get(key) is not None for key in ("beta_start", "beta_schedule", "trained_betas"))
    if has_betas != ("shift" in config):
        return "betas" if has_betas else "flow"
    if has_betas:  # and a shift: one of the two is a default that some other class filled in
        defaults = config.get("_use_default_values", ())
        if config["shift"] != 1 or config.get("use_dynamic_shifting") or "beta_start" in defaults:
            return "flow"
        if "shift" in defaults:
            return "betas"
    raise ValueError(f"cannot tell the noise schedule from this config; {remedy}")


def read_prediction(config: Config) -> str:
    """The model's output type, by `sample()`'s name for it."""
    name = config["prediction_type"]
    if name not in _PREDICTIONS:
        raise ValueError(f"prediction_type must be one of {', '.join(_PREDICTIONS)}, not {name!r}")
    if config["noise_schedule"] == "flow" and name == "epsilon" and "shift" in config:
        name = "flow_prediction"  # flow Euler has no such key: this is the default of a class that it passed through
    return "reversed_flow" if name == "flow_prediction" and config.get("invert_sigmas") else _PREDICTIONS[name]


def read_schedule(config: Config, mu: float | None = None) -> Schedule:
    """The model's noise schedule. `mu` is the resolution-dependent shift that some flow pipelines send."""
    if config["noise_schedule"] == "flow":
        return _read_flow(config, mu)
    if config["noise_schedule"] == "edm":
        return PreconditionedEDM(
            **{key: config[key] for key in ("sigma_min", "sigma_max", "sigma_data") if key in config}
        )
    options = bool(config.get("rescale_betas_zero_snr")), config.get("steps_offset", 0)
    if config.get("trained_betas") is not None:
        return DiscreteVP(config["trained_betas"], *options)
    table = config["beta_schedule"], config["beta_start"], config["beta_end"], config["num_train_timesteps"]
    return DiscreteVP.named(*table, *options)


def _read_flow(config: Config, mu: float | None) -> FlowMatching:
    t_min, t_max = 1.0, float(config["num_train_timesteps"])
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


def read_threshold(config: Config) -> Threshold | None:
    """The clamp on x0. `clip_sample` is not read: stock classes default it to True, even on latents."""
    if config["clamp_x0"] is not None:
        return StaticClamp(config["clamp_x0"])
    if config.get("thresholding"):
        return DynamicThreshold(config.get("dynamic_thresholding_ratio", 0.995), config.get("sample_max_value", 1.0))
    return None


def complete(inherited: Config, keywords: Config) -> dict[str, Any]:
    """The config to store: every inherited key, so that a stock class can take over again, and the keywords."""
    check_keywords(keywords)
    if (version := inherited.get("_expsamplers_version", CONFIG_VERSION)) != CONFIG_VERSION:
        raise ValueError(f"this scheduler config has format version {version!r}; upgrade expsamplers to read it")
    given = dict(keywords)
    if not inherited and not keywords.get("noise_schedule"):  # the constructor: its keywords name the family
        named = (family for family, keys in _FAMILY_KEYS.items() if any(keywords.get(key) is not None for key in keys))
        is_flow = keywords.get("use_flow_sigmas") or keywords.get("prediction_type") == "flow_prediction"
        given["noise_schedule"] = "flow" if is_flow else next(named, "betas")
    for name, twin in (("shift", "flow_shift"), ("flow_shift", "shift")):
        if name in keywords and twin in inherited:
            given.setdefault(twin, keywords[name])
    config = {**inherited, **given}
    # Where a config shows a family of its own, a keyword for another is a mistake and not a change of family.
    restates_family = given.keys() & {"noise_schedule", "use_flow_sigmas", "prediction_type"}
    config["noise_schedule"] = family = detect_family(config if restates_family else inherited)
    for name in keywords.keys() & MODEL_KEYS - {*_COMMON_KEYS, *_FAMILY_KEYS[family]}:
        if keywords[name]:
            raise ValueError(f"{name} has no effect on this model, whose noise_schedule is {family!r}")
    prediction = "flow_prediction" if family == "flow" else "epsilon"
    defaults = {**OPTIONS, "num_train_timesteps": 1000, "prediction_type": prediction, "variance_type": None}
    if family == "betas":
        defaults |= {"beta_schedule": "linear", "beta_start": 1e-4, "beta_end": 0.02}
        if config.get("trained_betas") is not None:
            defaults["num_train_timesteps"] = len(config["trained_betas"])
    # Stock classes skip the keys on this list, in favour of their own defaults.
    unset = {*inherited.get("_use_default_values", ()), *defaults.keys() - config.keys()} - given.keys()
    config = {**defaults, **config, "_use_default_values": sorted(unset), "_expsamplers_version": CONFIG_VERSION}
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in config.items()}
