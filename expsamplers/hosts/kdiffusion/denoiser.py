"""The denoiser that a k-diffusion sampler is given under a forecast."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from expsamplers.forecasting.forecaster import RunForecaster
from expsamplers.forecasting.snapshot import PLAIN, Snapshot, leaves
from expsamplers.hosts.kdiffusion.host import conditions_in_force
from expsamplers.hosts.kdiffusion.measuring import HOOKS, Behaviour, conditioning_in, hooks_in, run_hooks

_MOMENTUM = "the denoiser carries a state from call to call, as guidance with momentum does"


class Denoiser:
    """The user's `model` in all but its calls, which go to `answer`."""

    def __init__(self, model: Any, answer: Callable[..., Tensor]) -> None:
        vars(self).update(_model=model, _answer=answer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)  # samplers look inside for the model's kind

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def __call__(self, *args: Any, **keywords: Any) -> Tensor:
        return self._answer(*args, **keywords)


class Calls:
    """A call that the sampler did not make when it was measured is not the step's own, and reaches the model."""

    def __init__(self, model: Any, forecaster: RunForecaster, behaviour: Behaviour, shape: torch.Size) -> None:
        self._model, self._forecaster, self._shape = model, forecaster, shape
        self._visits, self._hooks = list(reversed(behaviour.visits)), behaviour.hooks
        self._arguments = self._attributes = Snapshot({})
        self._conditions: list[Any] = []
        forecaster.add_track(forecaster.run)
        if behaviour.unconditional:
            forecaster.add_track(replace(forecaster.run, stepping=behaviour.unconditional))

    def _is_next_visit(self, x: Tensor, levels: set[float]) -> bool:
        if not self._visits or x.shape != self._shape:
            return False
        rounding = 1e-2 if x.itemsize < 4 else 1e-4
        return all(math.isclose(each, self._visits[-1].sigma, rel_tol=rounding) for each in levels)

    def answer(self, x: Tensor, sigma: Any, *args: Any, **keywords: Any) -> Tensor:
        forecaster, levels = self._forecaster, set(torch.as_tensor(sigma).flatten().tolist())
        if not (self._is_next_visit(x, levels) and self._visits.pop().is_own):
            forecaster.other_calls += 1
            return self._model(x, sigma, *args, **keywords)

        hooks = hooks_in(keywords)
        users_hooks, samplers_hooks = hooks[: len(hooks) - self._hooks], hooks[len(hooks) - self._hooks :]
        arguments, conditions = conditioning_in(args, keywords), conditions_in_force(self._model, max(levels))
        if forecaster.may_skip and forecaster.call:
            if name := self._arguments.change(arguments) or self._attributes.change(dict(_held_by(self._model))):
                forecaster.note(f"{name} changed")
            elif conditions != self._conditions:
                forecaster.note("a conditioning began or ended", is_foreseen=True)
        self._conditions = conditions

        def run_model() -> list[Tensor]:
            unconditional: list[Tensor] = []
            passed = keywords
            if samplers_hooks:
                take = functools.partial(_take_unconditional, unconditional)
                passed = keywords | {"model_options": keywords["model_options"] | {HOOKS: [*users_hooks, take]}}
            before = None if forecaster.call else _latents_held(self._model, passed, x)
            denoised = self._model(x, sigma, *args, **passed)
            if before is not None and _latents_held(self._model, passed, x).keys() - {*before, id(x), id(denoised)}:
                forecaster.abandon(_MOMENTUM)
            self._arguments = Snapshot(arguments)
            self._attributes = Snapshot(dict(_held_by(self._model)), may_copy=False)
            return [denoised, *unconditional]

        denoised, *unconditional = forecaster.step(x, run_model)
        return run_hooks(samplers_hooks, denoised, unconditional[0], x, sigma) if samplers_hooks else denoised


def _take_unconditional(taken: list[Tensor], outputs: Mapping[str, Any]) -> Tensor:
    taken.append(outputs["uncond_denoised"])
    return outputs["denoised"]


def _held_by(owner: Any, depth: int = 2, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors and plain values in an object's attributes, a closure or a dict, and in what those hold."""
    if inspect.isfunction(owner):
        parts = inspect.getclosurevars(owner).nonlocals if owner.__closure__ else {}
    elif isinstance(owner, functools.partial):
        parts = owner.keywords
    else:
        parts = owner if isinstance(owner, dict) else getattr(getattr(owner, "__self__", owner), "__dict__", {})
    for name, value in parts.items():
        if isinstance(value, (Tensor, *PLAIN)):
            yield f"{prefix}{name}", value
        elif depth > 1 and not (inspect.ismodule(value) or isinstance(value, type)):
            yield from _held_by(value, depth - 1, f"{prefix}{name}.")


def _latents_held(model: Any, keywords: Mapping[str, Any], x: Tensor) -> dict[int, Tensor]:
    """Tensors like `x` that the denoiser holds, or a function among its arguments, as ComfyUI's guidance hooks are."""
    owners = [model, *(value for _, value in leaves(keywords) if callable(value))]
    values = (value for owner in owners for _, value in _held_by(owner))
    return {id(value): value for value in values if isinstance(value, Tensor) and value.shape == x.shape}
