"""A digest of all that decides a model's pictures, so that no cache serves one model's result for another."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import xxhash
from PIL.Image import Image
from torch import Tensor

_PLAIN = (bool, int, float, str, type(None))


def fingerprint(value: Any) -> str:
    """The digest of a pipeline, a network, or any nesting of tensors, pictures and plain values."""
    digest = xxhash.xxh3_128()
    _feed(digest, value)
    return digest.hexdigest()


def _feed(digest: xxhash.xxh3_128, value: Any) -> None:
    digest.update(type(value).__name__.encode())
    if isinstance(value, Tensor):
        if value.is_meta:
            raise ValueError("the weights are offloaded and cannot be read, so results cannot be cached")
        digest.update(f"{value.dtype}{tuple(value.shape)}".encode())
        digest.update(value.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy().data)
    elif isinstance(value, np.ndarray | Image):
        _feed(digest, torch.from_numpy(np.array(value)))
    elif isinstance(value, Mapping | list | tuple):
        items = sorted(value.items(), key=lambda item: str(item[0])) if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            if not str(key).startswith("_"):  # where and when a config was saved
                digest.update(str(key).encode())
                _feed(digest, item)
    elif isinstance(value, _PLAIN):
        digest.update(repr(value).encode())
    else:
        _feed(digest, _contents(value))


def _contents(part: Any) -> Any:
    if isinstance(part, torch.nn.Module):
        # Adapters' weights, FreeU and the like are plain attributes of the layers.
        layers = [
            {name: item for name, item in vars(layer).items() if _is_setting(name, item)} for layer in part.modules()
        ]
        processors = [_ways_of_running(layer) for layer in part.modules()]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # every byte counts, and xxhash frees the GIL
            weights = list(pool.map(fingerprint, [*part.parameters(), *part.buffers()]))
        return [getattr(part, "config", None), repr((layers, processors, weights))]
    if hasattr(part, "components"):
        return [part.components, {key: item for key, item in part.config.items() if key not in part.components}]
    if hasattr(part, "backend_tokenizer"):  # each call sets the padding and the truncation
        rules = json.loads(part.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        return [json.dumps(rules), part.model_max_length, part.pad_token, part.padding_side, part.chat_template]
    if hasattr(part, "get_vocab"):
        return [json.dumps(part.get_vocab(), sort_keys=True), part.model_max_length]
    if hasattr(part, "tokenizer"):  # a processor of text and pictures
        return [part.tokenizer, part.to_dict()]
    if hasattr(part, "to_dict"):
        return part.to_dict()
    return part.config if hasattr(part, "config") else repr(part)


def _ways_of_running(layer: torch.nn.Module) -> list[Any]:
    """Its attention processor and backend, its cache, its hooks, and any forward function of its own."""
    attributes = vars(layer)
    processor, registry = attributes.get("processor"), attributes.get("_diffusers_hook")
    hooks = [*attributes["_forward_pre_hooks"].values(), *attributes["_forward_hooks"].values()]
    # A cache that was turned off leaves the plain forward function behind, as an attribute.
    forward = attributes.get("forward")
    functions = [*hooks, *([forward] if forward and getattr(forward, "__self__", None) is not layer else [])]
    return [
        type(processor).__name__,
        repr(getattr(processor, "_attention_backend", None)),
        repr(vars(attributes["_cache_config"])) if attributes.get("_cache_config") else None,
        sorted(getattr(registry, "hooks", ())),
        [getattr(each, "__qualname__", type(each).__name__) for each in functions],
    ]


def _is_setting(name: str, value: Any) -> bool:
    if name in ("_active_adapter", "_disable_adapters"):
        return True
    values = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return not name.startswith("_") and name != "name_or_path" and all(isinstance(each, _PLAIN) for each in values)
