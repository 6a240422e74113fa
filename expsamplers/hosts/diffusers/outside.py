"""What acts on a pipeline's run from outside its loop: callbacks, its settings, and other processes."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import distributed
from torch.nn import Module

from expsamplers.forecasting.forecaster import EDITED
from expsamplers.forecasting.snapshot import Snapshot
from expsamplers.hosts.diffusers.gates import with_keeper
from expsamplers.hosts.diffusers.traits import config_of, part

_ADAPTER_SETTINGS = ("scaling", "_active_adapter", "_disable_adapters")


def watch_callbacks(call: inspect.BoundArguments, note: Callable[[str], None]) -> bool:
    """Wrap the call's callbacks, so that their own network calls are never skipped, and their changes are noted."""
    arguments = call.arguments
    callbacks = {name: each for name, each in arguments.items() if "callback" in name and callable(each)}
    for name, callback in callbacks.items():
        if name == "callback_on_step_end" and hasattr(callback, "tensor_inputs"):  # as pipelines do for their classes
            arguments["callback_on_step_end_tensor_inputs"] = callback.tensor_inputs
        arguments[name] = functools.partial(_watched, callback, note)
    return bool(callbacks)


def _watched(callback: Callable[..., Any], note: Callable[[str], None], /, *args: Any, **keywords: Any) -> Any:
    shown = args[-1] if args and isinstance(args[-1], dict) else {"latents": args[-1:]}
    names, before = list(shown), Snapshot(shown)
    result = with_keeper(None, callback, *args, **keywords)
    after = {**shown, **result} if isinstance(result, Mapping) else shown
    if name := before.change({name: after[name] for name in names if name in after}):
        note(EDITED if name == "latents" else f"a callback changed {name}")
    elif added := [name for name in after if name not in names]:
        note(f"a callback set {added[0]}")
    return result


class Settings:
    """The numbers that shape a model's output and are no argument of it: guidance, and the weights of adapters."""

    def __init__(self, pipe: Any, networks: list[Module], has_callbacks: bool) -> None:
        self._pipe = pipe
        layers = [layer for network in networks for layer in network.modules()] if has_callbacks else []
        # An adapter is set in all of its layers at once. An IP-Adapter is often set in some only.
        self._places = [(vars(layer), "scale") for layer in layers if isinstance(vars(layer).get("scale"), list)]
        lora = next((layer for layer in layers if "_active_adapter" in vars(layer)), None)
        self._places += [(vars(lora), name) for name in _ADAPTER_SETTINGS if lora]
        self._before: Snapshot | None = None

    def change(self) -> str | None:
        """What has changed since this was last asked, in words."""
        if self._before is None:
            owners = (vars(self._pipe), getattr(part(self._pipe, "guider"), "__dict__", {}))
            self._places += [
                (owner, name) for owner in owners for name in owner if "guidance" in name or "_scale" in name[-6:]
            ]
        values = {f"{name}#{index}": owner.get(name) for index, (owner, name) in enumerate(self._places)}
        name = self._before and self._before.change(values)
        if name or not self._before:
            self._before = Snapshot(values)
        return f"{name.partition('#')[0].strip('_')} changed" if name else None


def has_momentum(pipe: Any, arguments: Mapping[str, Any]) -> bool:
    """Guidance with momentum needs the networks' outputs at every step."""
    settings = {**arguments, **config_of(part(pipe, "guider"))}
    return any("momentum" in name and isinstance(value, float | int) and value for name, value in settings.items())


def agreement(networks: list[Module]) -> Callable[[bool], bool] | None:
    """For networks that are spread over processes, which must all run them at the same steps or else hang."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    meshes = {getattr(weight, "device_mesh", None): None for network in networks for weight in network.parameters()}
    for network in networks:
        parallel = getattr(getattr(network, "_parallel_config", None), "context_parallel_config", None)
        meshes[getattr(parallel, "_mesh", None)] = None
    groups = [(group, mesh.device_type) for mesh in meshes if mesh is not None for group in mesh.get_all_groups()]

    def agree(wish: bool) -> bool:
        for group, device in groups:
            vote = torch.tensor(int(wish), device=device)
            distributed.all_reduce(vote, distributed.ReduceOp.MAX, group)
            wish = bool(vote)
        return wish

    return agree if groups else None
