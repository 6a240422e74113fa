"""What a single checkpoint file says of its prediction and its schedule. diffusers reads none of it."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import safetensors
import yaml

PREDICTIONS = {
    **dict.fromkeys(("v", "v_prediction", "v-prediction", "vpred", "v_pred"), "v_prediction"),
    **dict.fromkeys(("eps", "epsilon"), "epsilon"),
    **dict.fromkeys(("x0", "sample"), "sample"),
}
_YAML_SCHEDULE = {"linear_start": "beta_start", "linear_end": "beta_end", "timesteps": "num_train_timesteps"}
_YAML_ZERO_SNR = ("zsnr", "ztsnr", "zero_terminal_snr", "rescale_betas_zero_snr")

Declaration = tuple[str, Any, str]
"""A key of a scheduler's config, its value, and where the file says so."""


def declared_config(path: Path, tensor_names: Collection[str], prediction: str | None) -> dict[str, Any]:
    """The scheduler's keys that the file, its metadata or a YAML file beside it sets. `prediction` overrules them."""
    if any(name.startswith("edm_vpred.") for name in tensor_names):
        raise ValueError("it is a v-prediction EDM model, such as CosXL, which diffusers does not load from one file")
    config: dict[str, Any] = {"prediction_type": PREDICTIONS[prediction]} if prediction else {}
    sources: dict[str, str] = {}
    for key, value, source in (*_in_tensors(tensor_names), *_in_metadata(path), *_in_yaml(path)):
        if key == "prediction_type":
            if prediction:
                continue
            if (value := PREDICTIONS.get(str(value).strip().casefold(), value)) not in PREDICTIONS.values():
                raise ValueError(f"{source} says that it predicts {value!r}; say what that is with --prediction")
        if config.setdefault(key, value) != value:
            remedy = "; choose with --prediction" if key == "prediction_type" else ""
            raise ValueError(f"{sources[key]} says that {key} is {config[key]}, but {source} says {value}{remedy}")
        sources.setdefault(key, source)
    return config


def _in_tensors(names: Collection[str]) -> Iterator[Declaration]:
    """Trainers mark these with empty tensors."""
    if "v_pred" in names:
        yield "prediction_type", "v", "its v_pred tensor"
    if "ztsnr" in names:
        yield "rescale_betas_zero_snr", True, "its ztsnr tensor"


def _in_metadata(path: Path) -> Iterator[Declaration]:
    """The keys of Stability's ModelSpec, and of kohya's trainer."""
    if path.suffix.casefold() != ".safetensors":
        return
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    if prediction := metadata.get("modelspec.prediction_type"):
        yield "prediction_type", prediction, "its metadata"
    if metadata.get("ss_v_parameterization", "").casefold() == "true":
        yield "prediction_type", "v", "its metadata"
    if metadata.get("ss_zero_terminal_snr", "").casefold() == "true":
        yield "rescale_betas_zero_snr", True, "its metadata"


def _in_yaml(path: Path) -> Iterator[Declaration]:
    """A config in the format of the original Stable Diffusion, under the file's own name, as A1111 looks for it."""
    names = {f"{path.stem}{suffix}".casefold() for suffix in (".yaml", ".yml")}
    for beside in sorted(each for each in path.parent.iterdir() if each.name.casefold() in names):
        try:
            parameters = dict(yaml.safe_load(beside.read_bytes())["model"]["params"])
        except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{beside.name} beside it is not a YAML config with model.params") from error
        # SDXL's configs name a class instead.
        scaling = str(parameters.get("denoiser_config", {}).get("params", {}).get("scaling_config", {}).get("target"))
        if prediction := parameters.get("parameterization", "v" if scaling.endswith(".VScaling") else None):
            yield "prediction_type", prediction, beside.name
        if any(parameters.get(name) is True for name in _YAML_ZERO_SNR):
            yield "rescale_betas_zero_snr", True, beside.name
        for theirs, ours in _YAML_SCHEDULE.items():
            if theirs in parameters:
                yield ours, _number(theirs, parameters[theirs], beside), beside.name
        if parameters.get("beta_schedule", "linear") != "linear":
            raise ValueError(
                f"{beside.name} names the beta schedule {parameters['beta_schedule']}, which is not supported"
            )


def _number(key: str, value: Any, file: Path) -> float:
    """YAML reads 1e-4 as text."""
    try:
        return int(value) if key == "timesteps" else float(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file.name} gives {key} as {value!r}, which is not a number") from error
