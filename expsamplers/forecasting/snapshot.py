"""Noticing that what a model is conditioned on has changed."""

from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

PLAIN = (Number, str, type(None))


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The values in any nesting of dicts, lists and tuples, each under the nearest key."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, name)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, key if isinstance(key, str) else name)
    else:
        yield (
            name,
            torch.tensor(value.tolist()) if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else value,
        )


def version_of(tensor: Tensor) -> int | None:
    """It counts the changes in place. Under `inference_mode` there is no count."""
    return None if tensor.is_inference() else tensor._version


class Snapshot:
    """Named values as they are now. Tensors are held by reference, and copied only if they have no version."""

    def __init__(self, values: Mapping[str, Any], may_copy: bool = True) -> None:
        self._leaves = [
            (name, value.clone() if may_copy and value.is_inference() else value, version_of(value))
            if isinstance(value, Tensor)
            else (name, value, None)
            for name, value in leaves(values, "")
        ]

    def overwritten(self) -> str | None:
        """The name of a tensor that has since been changed in place."""
        return next(
            (name for name, value, version in self._leaves if version is not None and value._version != version), None
        )

    def change(self, values: Mapping[str, Any]) -> str | None:
        """The name of a value that differs now. Tensors that were made anew cost one read from the device, together."""
        now = list(leaves(values, ""))
        if len(now) != len(self._leaves):
            return min({name for name, _ in now} ^ {name for name, *_ in self._leaves}, default="the arguments")
        doubts = []
        for (name, value), (_, before, version) in zip(now, self._leaves, strict=True):
            if not (isinstance(value, Tensor) and isinstance(before, Tensor)):
                is_plain = isinstance(value, (*PLAIN, Tensor)) or isinstance(before, (*PLAIN, Tensor))
                if value is not before and is_plain and (type(value) is not type(before) or value != before):
                    return name
            elif version is not None and before._version != version:
                return name
            elif value is not before:
                if (value.shape, value.device) != (before.shape, before.device):
                    return name
                doubts.append((name, (value != before).any()))
        if not doubts:
            return None
        verdicts = torch.stack([differs.to(doubts[0][1].device) for _, differs in doubts]).tolist()
        return next((name for (name, _), differs in zip(doubts, verdicts, strict=True) if differs), None)
