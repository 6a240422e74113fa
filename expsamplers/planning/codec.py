"""The calibration file, as `docs/calibration.md` describes it.

Each version's keys are spelt out here, apart from the dataclasses, so that a new field changes no stored checksum.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from expsamplers.core.files import write_atomically
from expsamplers.planning.fits import Fit, ScheduleRecord

if TYPE_CHECKING:
    from expsamplers.planning.calibration import Calibration

FORMAT = "expsamplers-calibration"
VERSION = 1
MAX_FILE_BYTES = 4 << 20

Stored = Mapping[str, Any]

_SCHEDULE_KEYS = ("times", "alphas", "sigmas", "flow")
_FIT_KEYS = ("steps", "timesteps", "rows", "error", "default_error")


def encode(calibration: "Calibration") -> dict[str, Any]:
    """The file's content, as plain JSON values."""
    content = {
        "schedule": _pick(calibration.schedule, _SCHEDULE_KEYS),
        "latent_shape": calibration.latent_shape,
        "guidance": calibration.guidance,
        "fits": [_pick(fit, _FIT_KEYS) for fit in calibration.fits],
    }
    content = json.loads(json.dumps(content, allow_nan=False))
    return {"format": FORMAT, "version": VERSION, "sha256": _digest(content), **content}


def decode(stored: Stored) -> dict[str, Any]:
    """The fields of a `Calibration`. Content that was changed since `encode` is refused."""
    if not isinstance(stored, Mapping) or stored.get("format") != FORMAT:
        raise ValueError("this is not an expsamplers calibration")
    version = stored.get("version")
    if version != VERSION:
        raise ValueError(
            f"this calibration has format version {version!r}, and this release reads version {VERSION}; "
            "upgrade expsamplers to read a newer one"
        )
    content = {key: value for key, value in stored.items() if key not in ("format", "version", "sha256")}
    if stored.get("sha256") != _digest(content):
        raise ValueError("this calibration was edited or damaged: its checksum does not match")
    try:
        return {
            "schedule": ScheduleRecord(*(_with_tuples(content["schedule"][key]) for key in _SCHEDULE_KEYS)),
            "latent_shape": tuple(content["latent_shape"]),
            "guidance": tuple(content["guidance"]),
            "fits": tuple(Fit(*(_with_tuples(fit[key]) for key in _FIT_KEYS)) for fit in content["fits"]),
        }
    except (TypeError, KeyError) as error:
        raise ValueError(f"this calibration is malformed: {error}") from error


def write(path: str | os.PathLike[str], stored: Stored) -> None:
    write_atomically(Path(path), (json.dumps(stored, indent=1) + "\n").encode())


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


def _digest(content: Stored) -> str:
    """A hash of the values alone, so that reformatting is harmless, even by a tool that writes 1.0 as 1."""
    values = json.loads(json.dumps(content), parse_int=float)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
