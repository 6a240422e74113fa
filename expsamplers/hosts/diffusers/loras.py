"""Adding LoRAs to a pipeline, through diffusers' own loader."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from expsamplers.hosts.diffusers.loading import loading, local_file

_SUFFIXES = (".safetensors", ".bin")
_SECOND_FACTORS = (
    "lora_B.weight",
    "lora.up.weight",
    "lora_up.weight",
    "lora_linear_layer.up.weight",
    "_lora.up.weight",
)


def apply_loras(pipe: Any, loras: Sequence[tuple[str, float]]) -> None:
    """Load each LoRA at its weight. Their layers are then merged, so that they cost nothing at each call."""
    names = [f"lora_{index}" for index in range(len(loras))]
    for name, (source, _) in zip(names, loras, strict=True):
        with loading(f"the LoRA {source}"):
            _load(pipe, source, name)
    if loras:
        pipe.set_adapters(names, [weight for _, weight in loras])
        # `fuse_lora` would leave out the components that it does not name by default, such as FLUX's text encoder.
        for layer in _adapted_layers(pipe):
            layer.merge()


def _adapted_layers(pipe: Any) -> list[Any]:
    networks = (part for part in pipe.components.values() if isinstance(part, torch.nn.Module))
    return [layer for network in networks for layer in network.modules() if isinstance(layer, BaseTunerLayer)]


def _load(pipe: Any, source: str, name: str) -> None:
    if not hasattr(pipe, "load_lora_weights"):
        raise ValueError(f"a {type(pipe).__name__} takes none")
    path = Path(source)
    if path.is_dir():
        files = sorted(each for each in path.iterdir() if each.suffix.casefold() in _SUFFIXES)
        if len(files) != 1:
            raise ValueError(f"the folder holds {len(files)} LoRA files; name one")
        path = files[0]
    elif path.is_file() or path.suffix.casefold() in _SUFFIXES:
        path = local_file(source)
    where, named = (str(path.parent), {"weight_name": path.name}) if path.is_file() else (source, {})
    pipe.load_lora_weights(where, adapter_name=name, **named)

    # diffusers passes over the layers that the model does not have.
    stored = pipe.lora_state_dict(where, **named)
    wanted = sum(key.endswith(_SECOND_FACTORS) for key in (stored[0] if isinstance(stored, tuple) else stored))
    found = sum(name in getattr(layer, "lora_B", ()) for layer in _adapted_layers(pipe))
    if not found:
        raise ValueError("none of its layers is in this model")
    if found < wanted:
        raise ValueError(f"{wanted - found} of its {wanted} layers are not in this model, so it is for another")
    if all(pipe.components.get(expert) is not None for expert in ("transformer", "transformer_2")):
        pipe.load_lora_weights(where, adapter_name=name, load_into_transformer_2=True, **named)
