"""Gates in front of a pipeline's networks, which let a step go by without running them.

A gate takes the place where `Module.compile` puts its function. That lies outside compiled code, outside the hooks
of offloading and of diffusers' caches, and outside any LoRA, so a skipped call touches none of them.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Any

from torch import Tensor
from torch.nn import Module

from expsamplers.hosts.diffusers.traits import part

_SLOT = "_compiled_call_impl"
_NETWORKS = (
    "unet", "transformer", "transformer_2", "unconditional_transformer", "controlnet", "image_unet", "model",
)  # fmt: skip

Keeper = Callable[[tuple[Any, ...], Callable[[], Any]], Any]
"""Is given the kind of a network's call and a function that makes it, and returns the result or a stand-in."""

_keeper: ContextVar[Keeper | None] = ContextVar("keeper", default=None)  # so other threads pass straight through
_users, _lock = Counter[Module](), threading.Lock()  # pipelines may share networks


def networks_of(pipe: Any) -> list[Module]:
    """The networks that run at each step. A prior does so only where there is no other."""
    found = [part(pipe, name) for name in _NETWORKS if isinstance(part(pipe, name), Module)]
    return list(dict.fromkeys(found)) or [each for each in [part(pipe, "prior")] if isinstance(each, Module)]


class _Gate:
    def __init__(self, network: Module) -> None:
        self.network, self.compiled = network, vars(network).get(_SLOT)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        run, keeper = self.compiled or self.network._call_impl, _keeper.get()
        if keeper is None:
            return run(*args, **keywords)
        return keeper((id(self.network), _kind(args), _kind(keywords)), lambda: run(*args, **keywords))


def _kind(value: Any, name: str = "") -> Any:
    """What an argument keeps from step to step, unless the call turns guidance, control or a LoRA on or off."""
    if isinstance(value, Tensor):
        return value.shape
    if isinstance(value, Mapping):
        return tuple((key, _kind(item, str(key))) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(_kind(item, name) for item in value)
    return value if isinstance(value, Real) and "scale" in name else value is None


@contextmanager
def gated(networks: list[Module], keeper: Keeper) -> Iterator[None]:
    """While this lasts, the networks' calls in this thread go through `keeper`."""
    with _lock:
        for network in networks:
            if not _users[network]:
                vars(network)[_SLOT] = _Gate(network)
            _users[network] += 1
    token = _keeper.set(keeper)
    try:
        yield
    finally:
        _keeper.reset(token)
        with _lock:
            for network in networks:
                _users[network] -= 1
                if not _users[network]:
                    del _users[network]
                    _remove_gate(network)


def _remove_gate(network: Module) -> None:
    gate = vars(network)[_SLOT]
    if isinstance(gate, _Gate):  # unless the network was compiled meanwhile
        del vars(network)[_SLOT]
        vars(network).update({_SLOT: gate.compiled} if gate.compiled else {})
