"""Giving a pipeline another `__call__`, and taking it back.

Python looks for `__call__` on the class, so the pipeline gets a subclass of the same name. Nothing else is hooked
between calls, so the user may compile, offload or swap any part at any time.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_wrappers: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
_PLAIN = "_class_without_forecast"


def wrappers_of(pipe: Any) -> list[Any]:
    """The last is in force. Its `serve` is given the plain `__call__`, the pipeline, and the arguments."""
    return list(_wrappers.get(pipe, ())) if hasattr(type(pipe), _PLAIN) else []


def set_wrappers(pipe: Any, wrappers: list[Any]) -> None:
    plain = vars(type(pipe)).get(_PLAIN, type(pipe))
    _wrappers[pipe], pipe.__class__ = wrappers, _wrapped(plain) if wrappers else plain


@contextmanager
def suspended(pipe: Any) -> Iterator[None]:
    """While this lasts, the pipeline runs without the forecast that it may have, and may be given another."""
    wrappers = wrappers_of(pipe)
    set_wrappers(pipe, [])
    try:
        yield
    finally:
        set_wrappers(pipe, wrappers)


@functools.cache
def _wrapped(plain: Any) -> type:
    @functools.wraps(plain.__call__)
    def call(pipe: Any, /, *args: Any, **keywords: Any) -> Any:
        if wrappers := wrappers_of(pipe):
            return wrappers[-1].serve(plain.__call__, pipe, *args, **keywords)
        return plain.__call__(pipe, *args, **keywords)

    def reduce(pipe: Any, protocol: int) -> Any:
        """A copy or a pickle is of the plain pipeline."""
        return (object.__new__, (plain,), *plain.__reduce_ex__(pipe, protocol)[2:])

    names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__, _PLAIN: plain}
    return type(plain.__name__, (plain,), names | {"__call__": call, "__reduce_ex__": reduce})
