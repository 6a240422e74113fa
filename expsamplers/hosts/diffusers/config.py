"""Making our config: the facts about the model from a diffusers config, and our own options."""

import difflib
import os
from collections.abc import Mapping
from typing import Any

from expsamplers.hosts.diffusers.stock import STOCK_CLASSES, Config, class_of
from expsamplers.solvers.calibration import Calibration
from expsamplers.solvers.methods import Method
from expsamplers.solvers.names import resolve_names

CONFIG_VERSION = 2

OPTIONS: Config = {
    "method": None,
    "grid": None,
    "calibration": None,
    "guidance": None,
    "latent_shape": None,
    "distilled": None,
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

SCHEDULE_KEYS = frozenset({"noise_schedule", "num_train_timesteps"}).union(*_FAMILY_KEYS.values())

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


def check_keywords(keywords: Config) -> None:
    """Refuse a keyword that would have no effect."""
    for name in keywords.keys() - OPTIONS.keys() - MODEL_KEYS:
        close = difflib.get_close_matches(name, [*OPTIONS, *MODEL_KEYS], n=1)
        advice = _OUR_SPELLING.get(name) or (f"{close[0]}=" if close else f"one of {', '.join(OPTIONS)}")
        raise TypeError(f"unknown scheduler option {name!r}; use {advice}")
    for name in ("denoise_final", "integer_timesteps", "distilled"):
        if not isinstance(keywords.get(name, True), bool | type(OPTIONS[name])):
            raise TypeError(f"{name} must be True or False, not {keywords[name]!r}")
    shape = keywords.get("latent_shape") or ()
    if not (isinstance(shape, list | tuple) and all(isinstance(side, int) and side > 0 for side in shape)):
        raise TypeError(f"latent_shape must be the shape of one sample, such as (16, 128, 128), not {shape!r}")
    if not isinstance(keywords.get("calibration"), Calibration | Mapping | str | os.PathLike | None):
        raise TypeError("calibration must be a Calibration, the path of its file, or a Hub repository")
    if isinstance(keywords.get("method"), Method):
        raise TypeError("a scheduler's config is saved as JSON, so its method must be a name; see register_method")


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


def as_edited(config: Config, before: Config | None = None) -> dict[str, Any]:
    """A config's values. Stock schedulers follow `config.key = value`, which sets an attribute and not the item."""
    items, attributes = dict(config), getattr(config, "__dict__", {})
    before = before or items
    return {key: attributes.get(key, item) if _is_same(item, before.get(key)) else item for key, item in items.items()}


def _is_same(value: Any, other: Any) -> bool:
    return value is other or _plain(value) == _plain(other)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _migrated(config: Config) -> dict[str, Any]:
    """The config in the current format. Version 1 did not name the stock class. A `tuning` key has no effect."""
    version = config.get("_expsamplers_version")
    if version not in (None, 1, CONFIG_VERSION):
        raise ValueError(f"this scheduler config has format version {version!r}; upgrade expsamplers to read it")
    is_ours = version == CONFIG_VERSION and config.get("_class_name") not in STOCK_CLASSES
    replaced = config.get("_replaced_class") if is_ours else class_of(config) if config else None
    return {key: value for key, value in config.items() if key != "tuning"} | {"_replaced_class": replaced}


def _with_consequences(changes: Config, config: Config) -> dict[str, Any]:
    """The changes, in the form that is stored, and whatever else must change for them to have an effect."""
    changes = {key: _plain(value) for key, value in changes.items()}
    for name, twin in (("shift", "flow_shift"), ("flow_shift", "shift")):
        if name in changes and twin in config:
            changes.setdefault(twin, changes[name])
        if name in changes and config.get("use_dynamic_shifting"):
            changes.setdefault("use_dynamic_shifting", False)
    if isinstance(changes.get("calibration"), str | os.PathLike):
        changes["calibration"] = Calibration.load(changes["calibration"])
    if isinstance(changes.get("calibration"), Calibration):
        changes["calibration"] = changes["calibration"].to_dict()
    return changes


def revised(before: Config, live: Config) -> dict[str, Any] | None:
    """The config to store if a live scheduler's has been changed since `before`."""
    now = as_edited(live, before)
    changes = {key: value for key, value in now.items() if key not in before or not _is_same(value, before[key])}
    if not changes:
        return None
    config = {**before, **_with_consequences(changes, before)}
    return config | {"_use_default_values": sorted(set(config["_use_default_values"]) - changes.keys())}


def complete(inherited: Config, keywords: Config, default_method: str | None) -> dict[str, Any]:
    """The config to store: every inherited key, so that a stock class can take over again, and the keywords."""
    check_keywords(keywords)
    given = _with_consequences(keywords, inherited)
    if not inherited and not keywords.get("noise_schedule"):  # the constructor: its keywords name the family
        named = (family for family, keys in _FAMILY_KEYS.items() if any(keywords.get(key) is not None for key in keys))
        is_flow = keywords.get("use_flow_sigmas") or keywords.get("prediction_type") == "flow_prediction"
        given["noise_schedule"] = "flow" if is_flow else next(named, "betas")
    config = {**_migrated(inherited), **given}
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
    method = default_method if config["method"] is None else config["method"]
    config["method"], config["grid"] = resolve_names(method, config["grid"])
    return {key: _plain(value) for key, value in config.items()}
