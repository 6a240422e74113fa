"""Noticing that what a model is conditioned on has changed."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

PLAIN = (type(None), str, float, int, torch.Size, Number)
_LEAF = (Tensor, *PLAIN[:-1])  # an abstract class is slow to check


def leaves(values: Mapping[Any, Any], outer_name: str = "") -> list[tuple[str, Any]]:
    """The values in any nesting of dicts, lists and tuples, each under the nearest key that is a name."""
    found = []
    for key, value in values.items():
        name = key if isinstance(key, str) else outer_name
        if isinstance(value, _LEAF):
            found.append((name, value))
        elif isinstance(value, list | tuple):
            found += leaves(dict(enumerate(value)), name)
        elif isinstance(value, Mapping):
            found += leaves(value, name)
        else:
            is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
            found.append((name, torch.tensor(value.tolist()) if is_array else value))
    return found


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
            for name, value in leaves(values)
        ]

    def overwritten(self) -> str | None:
        """The name of a tensor that has since been changed in place."""
        return next(
            (name for name, value, version in self._leaves if version is not None and value._version != version), None
        )

    def change(self, values: Mapping[str, Any]) -> str | None:
        """The name of a value that differs now. Tensors that were made anew cost one read from the device, together."""
        now = leaves(values)
        if len(now) != len(self._leaves):
            return min({name for name, _ in now} ^ {name for name, *_ in self._leaves}, default="the arguments")
        doubts = []
        for (name, value), (_, before, version) in zip(now, self._leaves, strict=True):
            if version is not None and before._version != version:
                return name
            if value is before:
                continue
            if isinstance(value, Tensor) and isinstance(before, Tensor):
                if (value.shape, value.device) != (before.shape, before.device):
                    return name
                doubts.append((name, (value != before).any()))
            elif _differ(value, before):
                return name
        if not doubts:
            return None
        verdicts = torch.stack([differs.to(doubts[0][1].device) for _, differs in doubts]).tolist()
        return next((name for (name, _), differs in zip(doubts, verdicts, strict=True) if differs), None)


def _differ(first: Any, second: Any) -> bool:
    """Two objects of any other kind cannot be compared, and count as the same."""
    is_plain = isinstance(first, (*PLAIN, Tensor)) or isinstance(second, (*PLAIN, Tensor))
    return is_plain and (type(first) is not type(second) or first != second)
