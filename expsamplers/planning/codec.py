"""The calibration file, as `docs/calibration.md` describes it.

Each version's keys are spelt out here, apart from the dataclasses, so that a new field changes no stored checksum.
"""

import base64
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from expsamplers.core.files import write_atomically
from expsamplers.core.grids import check_steps
from expsamplers.planning.architecture import Architecture
from expsamplers.planning.fits import Fit, Match, ScheduleRecord
from expsamplers.planning.profile import Profile, Response

if TYPE_CHECKING:
    from expsamplers.planning.calibration import Calibration

FORMAT = "expsamplers-calibration"
VERSIONS = (1, 2)
MAX_FILE_BYTES = 4 << 20
FILE_NAME = "calibration.json"  # in a folder or a Hub repository

Stored = Mapping[str, Any]

_SCHEDULE_KEYS = ("times", "alphas", "sigmas", "flow")
_FIT_KEYS = {
    1: ("steps", "timesteps", "rows", "error", "default_error"),
    2: ("steps", "timesteps", "rows", "error", "default_error", "guidance", "levels"),
}
_MATCH_KEYS = ("steps", "error", "baseline", "baseline_calls", "baseline_error", "seconds", "baseline_seconds")


def encode(calibration: "Calibration") -> dict[str, Any]:
    """The file's content, as plain JSON values. What was read from version 1 stays in version 1."""
    version = 2 if calibration.profiles else 1
    content: dict[str, Any] = {
        "schedule": _pick(calibration.schedule, _SCHEDULE_KEYS),
        "latent_shape": calibration.latent_shape,
        "guidance": calibration.guidance,
        "fits": [_pick(fit, _FIT_KEYS[version]) for fit in calibration.fits],
    }
    if version == 2:
        architecture = calibration.architecture
        content |= {
            "latent_shapes": calibration.latent_shapes,
            "shifts": calibration.shifts,
            "architecture": architecture and {"network": architecture.network, "sizes": dict(architecture.sizes)},
            "match": calibration.match and _pick(calibration.match, _MATCH_KEYS),
            "profiles": [_encode_profile(profile) for profile in calibration.profiles],
        }
    content = json.loads(json.dumps(content, allow_nan=False))
    return {"format": FORMAT, "version": version, "sha256": _digest(content), **content}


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
    try:
        return _fields(content, int(version))
    except (TypeError, KeyError, ValueError, OverflowError, AttributeError) as error:
        raise ValueError(f"this calibration is malformed: {error}") from error


def _fields(content: Stored, version: int) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "schedule": ScheduleRecord(*_values(content["schedule"], _SCHEDULE_KEYS)),
        "latent_shape": tuple(map(int, content["latent_shape"])),
        "guidance": tuple(map(float, content["guidance"])),
        "fits": tuple(Fit(*_values(fit, _FIT_KEYS[version])) for fit in content["fits"]),
    }
    if version == 1:
        return fields
    if len(content["profiles"]) != (len(fields["guidance"]) or 1):
        raise ValueError("it needs one profile for each guidance scale")
    named = content["architecture"]
    return fields | {
        "profiles": tuple(map(_decode_profile, content["profiles"])),
        "latent_shapes": tuple(tuple(map(int, shape)) for shape in content["latent_shapes"]),
        "shifts": tuple(map(float, content["shifts"])),
        "architecture": named and Architecture(named["network"], tuple(sorted(named["sizes"].items()))),
        "match": content["match"] and Match(*_values(content["match"], _MATCH_KEYS)),
    }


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
    if not named or Path(path.parts[0]).exists():
        return path
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(named[1], named[2] or FILE_NAME))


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
