"""The calibration file, as `docs/calibration.md` describes it.

Each version's keys are spelt out here, apart from the dataclasses, so that a new field changes no stored checksum.
"""

import base64
import hashlib
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
lazy import huggingface_hub
lazy from huggingface_hub import errors

from expsamplers.core.files import write_atomically
from expsamplers.core.grids import check_steps
from expsamplers.solvers.architecture import Architecture
from expsamplers.solvers.fits import LEAST_PSNR, Coverage, Fit, Match, ScheduleRecord
from expsamplers.solvers.fitted_forecast import FittedForecast, Setting
from expsamplers.solvers.profile import Profile, Response

FORMAT = "expsamplers-calibration"
VERSIONS = (1, 2, 3)
MAX_FILE_BYTES = 4 << 20
FILE_NAME = "calibration.json"  # in a folder or a Hub repository

Stored = Mapping[str, Any]

_SCHEDULE_KEYS = ("times", "alphas", "sigmas", "flow")
_VERSION_1_KEYS = {"schedule", "latent_shape", "guidance", "fits"}
_FIT_KEYS = ("steps", "timesteps", "rows", "error", "default_error", "guidance", "levels")
_MATCH_KEYS = ("steps", "error", "baseline", "baseline_calls", "baseline_error", "seconds", "baseline_seconds")
_OPTIONAL_MATCH_KEYS = ("calls", "distance", "psnr", "forecast")
_SETTING_KEYS = ("steps", "angles", "pivots", "scales", "size", "is_clamped", "is_masked")
_FORECAST_KEYS = ("calls", "rows", "gain", "median_psnr", "promised_psnr", "pictures", "prompts")


def encode(fields: Stored) -> dict[str, Any]:
    """The file's content, as plain JSON values, from the fields of a `Calibration`."""
    architecture = fields["architecture"]
    content = {
        "schedule": fields["schedule"] and _pick(fields["schedule"], _SCHEDULE_KEYS),
        **{key: fields[key] for key in ("latent_shape", "guidance", "latent_shapes", "shifts")},
        "fits": [_pick(fit, _FIT_KEYS) for fit in fields["fits"]],
        "architecture": architecture and {"network": architecture.network, "sizes": dict(architecture.sizes)},
        "match": fields["match"] and _pick(fields["match"], _MATCH_KEYS + _OPTIONAL_MATCH_KEYS),
        "profiles": [_encode_profile(profile) for profile in fields["profiles"]],
        "forecasts": [
            {"speedup": fit.speedup, "setting": _pick(fit.setting, _SETTING_KEYS), **_pick(fit, _FORECAST_KEYS)}
            for fit in fields["forecasts"]
        ],
        "least_psnr": fields["least_psnr"],
    }
    content = json.loads(json.dumps(content, allow_nan=False))
    return {"format": FORMAT, "version": VERSIONS[-1], "sha256": _digest(content), **content}


def _encode_profile(profile: Profile) -> dict[str, Any]:
    paths = base64.b64encode(profile.paths.astype("<f8").tobytes()).decode()
    return _pick(profile, ("guidance", "gains", "responses")) | {"angles": profile.angles.tolist(), "paths": paths}


def _decode_profile(stored: Stored) -> Profile:
    angles = np.array(stored["angles"], dtype=np.float64)
    paths = np.frombuffer(base64.b64decode(stored["paths"]), "<f8").reshape(len(angles), 2, -1)
    responses = tuple(Response(*map(float, each)) for each in stored["responses"])
    gains = tuple((check_steps(int(calls)), float(gain)) for calls, gain in stored["gains"])
    return Profile(angles, paths, responses, stored["guidance"] and float(stored["guidance"]), gains)


def decode(stored: Stored) -> dict[str, Any]:
    """The fields of a `Calibration`. Content that was changed since `encode` is refused."""
    if not isinstance(stored, Mapping) or stored.get("format") != FORMAT:
        raise ValueError("this is not an expsamplers calibration")
    version = stored.get("version")
    if version not in VERSIONS:
        raise ValueError(
            f"this calibration has format version {version!r}, and this release reads up to version {VERSIONS[-1]}; "
            "upgrade expsamplers to read a newer one"
        )
    content = {key: value for key, value in stored.items() if key not in ("format", "version", "sha256")}
    if stored.get("sha256") != _digest(content):
        raise ValueError("this calibration was edited or damaged: its checksum does not match")
    apparent_version = 1 if content.keys() == _VERSION_1_KEYS else 3 if "forecasts" in content else 2
    if version != apparent_version:  # no checksum covers it
        raise ValueError(f"this calibration was edited or damaged: it does not have the keys of version {version}")
    try:
        if version == 1:
            return _from_version_1(content)
        if content["schedule"] and len(content["profiles"]) != (len(content["guidance"]) or 1):
            raise ValueError("it needs one profile for each guidance scale")
        return _fields(content)
    except (TypeError, KeyError, ValueError, OverflowError, AttributeError) as error:
        raise ValueError(f"this calibration is malformed: {error}") from error


def _fields(content: Stored) -> dict[str, Any]:
    named, match = content["architecture"], content["match"]
    return {
        "schedule": content["schedule"] and ScheduleRecord(*_values(content["schedule"], _SCHEDULE_KEYS)),
        "latent_shape": tuple(map(int, content["latent_shape"])),
        "guidance": tuple(map(float, content["guidance"])),
        "fits": tuple(Fit(*_values(fit, _FIT_KEYS)) for fit in content["fits"]),
        "profiles": tuple(map(_decode_profile, content["profiles"])),
        "latent_shapes": tuple(tuple(map(int, shape)) for shape in content["latent_shapes"]),
        "shifts": tuple(map(float, content["shifts"])),
        "architecture": named and Architecture(named["network"], tuple(sorted(named["sizes"].items()))),
        "match": match and Match(*_values(match, _MATCH_KEYS), *map(match.get, _OPTIONAL_MATCH_KEYS)),
        "forecasts": tuple(
            FittedForecast(
                fit["speedup"], Setting(*_values(fit["setting"], _SETTING_KEYS)), *_values(fit, _FORECAST_KEYS)
            )
            for fit in content.get("forecasts", ())  # before version 3 there were none
        ),
        "least_psnr": float(content.get("least_psnr", LEAST_PSNR)),
    }


def _from_version_1(content: Stored) -> dict[str, Any]:
    """Version 1 has fitted plans alone. Each was fitted over all the scales, and serves any size of latent."""
    fits: list[Stored] = [{**fit, "guidance": None, "levels": []} for fit in content["fits"]]
    absent: Stored = {"profiles": [], "latent_shapes": [], "shifts": [], "architecture": None, "match": None}
    fields = _fields({**content, **absent, "fits": fits})
    scales = [max(1.0, scale) for scale in fields["guidance"]]
    low, high = (min(scales) / 1.5, max(scales) * 1.5) if scales else (1.0, math.inf)
    # It holds the scale as it was typed. For FLUX and HunyuanVideo that is an input of the network, and the true one 1.
    if fields["schedule"].flow and len(fields["latent_shape"]) != 3:
        low = 1.0
    return fields | {"coverage": Coverage(low, high, is_any_size=True)}


def as_bytes(stored: Stored) -> bytes:
    return (json.dumps(stored, indent=1) + "\n").encode()


def write(path: str | os.PathLike[str], stored: Stored) -> None:
    write_atomically(Path(path), as_bytes(stored))


def locate(source: str | os.PathLike[str]) -> Path:
    """The file that `source` means. A mistyped path is not sent to the Hub unless it can only be a repository."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path / FILE_NAME
    named = isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?<!\.json)(?:/(.+\.json))?", source)
    # A repository's own calibration.json goes without saying, and no account has the name "models".
    if not named or named[2] == FILE_NAME or path.parts[0].casefold() == "models" or Path(path.parts[0]).exists():
        return path

    try:
        return Path(huggingface_hub.hf_hub_download(named[1], named[2] or FILE_NAME))
    except (errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
        raise FileNotFoundError(f"{source} is no file here, and none on the Hub that can be read") from error


def read(path: str | os.PathLike[str]) -> Stored:
    with open(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"it is too large for a calibration: the limit is {MAX_FILE_BYTES >> 20} MiB")
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is truncated or is not JSON: {error}") from error


def _pick(record: object, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: getattr(record, key) for key in keys}


def _values(stored: Stored, keys: tuple[str, ...]) -> list[Any]:
    return [_with_tuples(stored[key]) for key in keys]


def _digest(content: Stored) -> str:
    """A hash of the values alone, so that reformatting is harmless, even by a tool that writes 1.0 as 1."""
    values = json.loads(json.dumps(content), parse_int=float)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
