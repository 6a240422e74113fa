"""Conditions of any nesting: tensors, in dicts, lists and tuples, beside None and other plain values."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class _UnlikeError(Exception):
    """Two conditions cannot share a batch."""


def batched(size: int, *conditions: Any) -> Any:
    """One condition for a batch of `size` samples under each of `conditions` in turn."""
    first = conditions[0]
    if all(isinstance(each, Tensor) for each in conditions):
        if wrong := [len(each) for each in conditions if each.ndim and len(each) not in (1, size)]:
            raise ValueError(f"{wrong[0]} conditions do not match a batch of {size}")
        if any(each.shape[1:] != first.shape[1:] for each in conditions):
            raise _UnlikeError
        parts = [each.expand(size, *each.shape[1:]) for each in conditions]
        return torch.cat(parts) if len(parts) > 1 else parts[0]
    if isinstance(first, Mapping) and all(
        isinstance(each, Mapping) and each.keys() == first.keys() for each in conditions
    ):
        return {key: batched(size, *(each[key] for each in conditions)) for key in first}
    if isinstance(first, list | tuple) and all(
        type(each) is type(first) and len(each) == len(first) for each in conditions
    ):
        if len(conditions) > 1 and isinstance(first, list) and not all(map(_is_nested, first)):
            raise _UnlikeError  # perhaps one entry per sample, such as prompts
        items = [batched(size, *each) for each in zip(*conditions, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    if not all(each is first or (isinstance(each, str | int | float) and each == first) for each in conditions):
        raise _UnlikeError
    return first


def _is_nested(value: Any) -> bool:
    return value is None or isinstance(value, Tensor | Mapping | list | tuple)


def joined(size: int, condition: Any, null_condition: Any) -> tuple[Any] | None:
    """Both branches' conditions as one batch, or None if they differ in anything but their tensors' values."""
    try:
        return (batched(size, condition, null_condition),)
    except _UnlikeError:
        return None
