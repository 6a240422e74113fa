"""The folder in which a pipeline's reference and stock runs are kept."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from expsamplers import __version__
from expsamplers.calibration.samplers import Sampler
from expsamplers.core.files import write_atomically
from expsamplers.tools.fingerprint import fingerprint


class Store:
    """`identity` is all that decides a run, besides its sampler and its steps."""

    def __init__(self, folder: Path, identity: object) -> None:
        self._folder = folder
        self._key = fingerprint([identity, __version__, version("diffusers"), version("torch")])

    def _path(self, sampler: Sampler, steps: int) -> Path:
        settings = [sampler.stock, sampler.grid, sampler.options, sampler.is_own, sampler.cache, sampler.start]
        return self._folder / f"{fingerprint([self._key, settings, steps])}.safetensors"

    def read(self, sampler: Sampler, steps: int) -> dict[str, Tensor] | None:
        """None if the entry is missing or damaged."""
        try:
            stored = safetensors.torch.load(self._path(sampler, steps).read_bytes())
        except OSError, KeyError, safetensors.SafetensorError:
            return None
        digest = bytes(stored.pop("digest", torch.empty(0, dtype=torch.uint8)).numpy())
        return stored if digest == fingerprint(stored).encode() else None

    def write(self, sampler: Sampler, steps: int, values: Mapping[str, Any]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        tensors = {name: torch.as_tensor(value) for name, value in values.items()}
        tensors["digest"] = torch.tensor([*fingerprint(tensors).encode()], dtype=torch.uint8)
        write_atomically(self._path(sampler, steps), safetensors.torch.save(tensors))
