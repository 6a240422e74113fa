"""Gates in front of a pipeline's networks and of its schedulers' steps. They last for one call of the pipeline.

A network's gate takes the place where `Module.compile` puts its function. That lies outside compiled code, outside the
hooks of offloading, and outside any LoRA, so a skipped call touches none of them. A scheduler's gate is on its class,
because pipelines step copies of their scheduler too. Both let other threads straight through.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from torch.nn import Module

from expsamplers.hosts.diffusers.traits import part

_SLOT = "_compiled_call_impl"
_NETWORKS = (
    "unet", "transformer", "transformer_2", "unconditional_transformer", "controlnet", "image_unet", "model",
)  # fmt: skip


class Keeper(Protocol):
    """Each method stands in for a call of `run(*args, **keywords)`. What it calls itself passes all gates."""

    def network(self, network: Module, run: Callable[..., Any], args: Any, keywords: Any) -> Any: ...

    def step(self, scheduler: Any, run: Callable[..., Any], args: Any, keywords: Any) -> Any: ...

    def set_timesteps(self, scheduler: Any, run: Callable[..., Any], args: Any, keywords: Any) -> Any: ...


_keeper: ContextVar[Keeper | None] = ContextVar("keeper", default=None)
_users, _lock = Counter[tuple[int, str]](), threading.Lock()  # pipelines may share networks and classes
_originals: dict[tuple[int, str], tuple[Any, Any]] = {}


def networks_of(pipe: Any) -> list[Module]:
    """The networks that run at each step. A prior does so only where there is no other."""
    found = [part(pipe, name) for name in _NETWORKS if isinstance(part(pipe, name), Module)]
    return list(dict.fromkeys(found)) or [each for each in [part(pipe, "prior")] if isinstance(each, Module)]


def with_keeper(keeper: Keeper | None, run: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    token = _keeper.set(keeper)
    try:
        return run(*args, **keywords)
    finally:
        _keeper.reset(token)


def _through(name: str, owner: Any, run: Callable[..., Any], args: Any, keywords: Any) -> Any:
    if (keeper := _keeper.get()) is None:
        return run(*args, **keywords)
    return with_keeper(None, getattr(keeper, name), owner, run, args, keywords)


def _network_gate(network: Module) -> Callable[..., Any]:
    run = vars(network).get(_SLOT) or network._call_impl
    return lambda *args, **keywords: _through("network", network, run, args, keywords)


def _scheduler_gate(owner: Any, name: str) -> Callable[..., Any]:
    """Pipelines inspect these methods' signatures, which stay."""
    method = getattr(owner, name)

    def on_class(scheduler: Any, /, *args: Any, **keywords: Any) -> Any:
        return _through(name, scheduler, method.__get__(scheduler), args, keywords)

    def on_instance(*args: Any, **keywords: Any) -> Any:
        return _through(name, owner, method, args, keywords)

    return functools.wraps(method)(on_class if isinstance(owner, type) else on_instance)


@contextmanager
def _replaced(owner: Any, name: str, make_gate: Callable[[], Any]) -> Iterator[None]:
    key = id(owner), name
    with _lock:
        if not _users[key]:
            _originals[key] = vars(owner).get(name), make_gate()
            setattr(owner, name, _originals[key][1])
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                original, gate = _originals.pop(key)
                if vars(owner).get(name) is gate:  # unless the network was compiled meanwhile
                    setattr(owner, name, original) if original else delattr(owner, name)


@contextmanager
def gated(networks: Iterable[Module], schedulers: Iterable[Any]) -> Iterator[None]:
    """While this lasts, these go through the keeper of `with_keeper`."""
    with ExitStack() as stack:
        for network in networks:
            stack.enter_context(_replaced(network, _SLOT, functools.partial(_network_gate, network)))
        for scheduler in schedulers:
            for name in ("step", "set_timesteps"):
                # Somebody's wrapper on the instance holds the method as it was.
                for owner in (type(scheduler), *[scheduler] * (name in vars(scheduler))):
                    stack.enter_context(_replaced(owner, name, functools.partial(_scheduler_gate, owner, name)))
        yield
