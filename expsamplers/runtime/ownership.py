"""Keeping alive what a CUDA graph reads. The graph holds only addresses, and our caches forget."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_owned: ContextVar[dict[Hashable, Any] | None] = ContextVar("owned", default=None)


@contextmanager
def owning() -> Iterator[dict[Hashable, Any]]:
    """Collects everything that goes through `owned`."""
    values: dict[Hashable, Any] = {}
    with _owned.set(values):
        yield values


def owned[T](cached: Callable[..., T], *arguments: Hashable) -> T:
    """`cached(*arguments)`. Inside `owning`, the same arguments give the same object, however full the cache gets."""
    if (values := _owned.get()) is None:
        return cached(*arguments)
    if (cached, arguments) not in values:
        values[cached, arguments] = cached(*arguments)
    return values[cached, arguments]
