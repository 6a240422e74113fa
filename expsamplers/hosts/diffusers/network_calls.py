"""The calls that a pipeline makes of its networks in one step: what each is conditioned on, and what it returned."""

import functools
import inspect
import re
import sys
from collections import Counter
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree as pytree

from expsamplers.forecasting.snapshot import Snapshot

_TIME = re.compile(r"(\w+_)?(t|r|time|timesteps?|sigmas?|step|step_index)(_r|_\d|_next)?")
_STATE = re.compile("sample|x|latents?|(audio_)?hidden_states")
_CONDITION = re.compile("encoder|context|cond|prompt|text|label")
_CONTROL_OUTPUT = re.compile("residual|controlnet_.*samples|block_controlnet|control_block")

type Slot = tuple[Any, ...]
"""A network, the place in the code that calls it, and how often that has happened in this step."""


class _Kept(NamedTuple):
    arguments: Snapshot
    result: Any


@functools.cache
def _parameters(kind: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD) or ("x", "t")


@functools.cache
def _moves(name: str, parameters: tuple[str, ...], follows_control: bool) -> bool:
    """Whether an argument changes at every step by its nature. Any other that does so makes every step call."""
    is_leading = name == parameters[0] or (name in parameters[1:2] and not _CONDITION.search(name))
    return bool(
        is_leading
        or _TIME.fullmatch(name)
        or _STATE.fullmatch(name)
        or (follows_control and _CONTROL_OUTPUT.search(name))
    )


def _parameters_of(network: Module) -> tuple[str, ...]:
    kind: Any = type(vars(network)["_modules"].get("_orig_mod", network))  # torch.compile wraps a network
    return _parameters(kind)


def named_arguments(network: Module, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
    names = _parameters_of(network)
    return dict(zip(names, args, strict=False)) | {"an argument": args[len(names) :]} | dict(keywords)


def time_in(arguments: Mapping[str, Any]) -> float | None:
    """The noise level that a network is told. This reads from the device."""
    for name, value in arguments.items():
        if _TIME.fullmatch(name) and isinstance(value, Tensor | float | int):
            return float(value.max() if isinstance(value, Tensor) else value)
    return None


class NetworkCalls:
    """It keeps the calls of the latest step at which the networks ran, and compares the present step's with those."""

    def __init__(self, outermost: FrameType) -> None:
        self._outermost = outermost
        self._kept: dict[Slot, _Kept] = {}
        self._made: dict[Slot, _Kept] = {}
        self._counts: Counter[Slot] = Counter()

    def __bool__(self) -> bool:
        """Whether this step has had a call."""
        return bool(self._counts)

    def enter(self, network: Module, arguments: Mapping[str, Any]) -> tuple[Slot, dict[str, Any]]:
        """Count a call, and return its slot and its conditioning. Of the state and the time, only shapes count."""
        follows_control = any(site[0] is not network for site in self._counts)
        path: list[Any] = [network]
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self._outermost:
            if frame.f_globals.get("__package__") != __package__:
                path += frame.f_code, frame.f_lineno
            frame = frame.f_back
        self._counts[site := tuple(path)] += 1
        parameters = _parameters_of(network)
        conditioning = {
            name: getattr(value, "shape", value is None) if _moves(name, parameters, follows_control) else value
            for name, value in arguments.items()
        }
        return (*site, self._counts[site]), conditioning

    def knows(self, slot: Slot) -> bool:
        return slot in self._kept

    def change(self, slot: Slot, conditioning: Mapping[str, Any]) -> str | None:
        """How this call differs from the kept one, in words. A step's first call also speaks for the later ones."""
        if slot not in self._kept:
            return "the networks were called in another way"
        name = self._kept[slot].arguments.change(conditioning)
        if not name and self._counts.total() == 1:
            name = next(filter(None, (kept.arguments.overwritten() for kept in self._kept.values())), None)
        return name and f"{name} changed"

    def stand_in(self, slot: Slot) -> Any:
        """The kept result. It only fills the place, until the forecast replaces what the scheduler is given."""
        self._made[slot] = self._kept[slot]
        return self._kept[slot].result

    def keep(self, slot: Slot, conditioning: Mapping[str, Any], result: Any) -> None:
        """A CUDA graph's next replay overwrites its results, so they are copied."""
        self._made[slot] = _Kept(Snapshot(conditioning), pytree.tree_map_only(Tensor, Tensor.clone, result))

    @property
    def lacks_a_call(self) -> bool:
        return not self._kept.keys() <= self._made.keys()

    def end_step(self, was_real: bool) -> None:
        self._kept = self._made if was_real else self._kept
        self._made, self._counts = {}, Counter()
