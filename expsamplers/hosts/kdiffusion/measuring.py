"""What a k-diffusion sampler does, found by running it on a `Probe` with a denoiser that gives impulses."""

import copy
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from expsamplers.core.host_run import MOST_CALLS
from expsamplers.core.stepping import Stepping
from expsamplers.forecasting.probe import OwnRandomness, Probe, UnservedError, stepping_from
from expsamplers.forecasting.snapshot import leaves

HOOKS = "sampler_post_cfg_function"  # through which ComfyUI's CFG++ samplers take the unconditional output
_CALLS_PER_STEP = 8  # as many as a Runge–Kutta sampler may make
_HOSTS_OWN = ("sigmas", "noise", "latent_image")  # which ComfyUI sets on its denoiser before a run
# RES4LYF's state, stage, next level and settings
_WHEREABOUTS = ("x_tmp", "row", "sigma_next", "ExtraOptions", "model_sampling")
_FROM_INSIDE = "the sampler takes something from inside each model call, so none can be skipped"
_SEVERAL = "the sampler calls the model several times at one level, as for tiles or context windows"


class Visit(NamedTuple):
    """One call of the denoiser. It is not the step's own if its result reaches no state."""

    sigma: float
    is_own: bool


class Behaviour(NamedTuple):
    """`unconditional` is what the sampler does with the unconditional output, if its `hooks` take that."""

    visits: tuple[Visit, ...]
    stepping: Stepping
    unconditional: Stepping | None
    hooks: int


def hooks_in(keywords: Mapping[str, Any]) -> list[Callable[..., Any]]:
    return list((keywords.get("model_options") or {}).get(HOOKS, ()))


def conditioning_in(args: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A call's further arguments, less those in which a sampler only restates where it is."""
    arguments, options = {"an argument": args, **keywords}, keywords.get("model_options") or {}
    if inner := options.get("transformer_options"):
        kept = {name: value for name, value in inner.items() if name not in _WHEREABOUTS}
        arguments["model_options"] = options | {"transformer_options": kept}
    return arguments


class _Impulses:
    """It stands in for the denoiser, and notes what it is given."""

    def __init__(self, model: Any, probe: Probe, extra_args: Mapping[str, Any]) -> None:
        known = {id(value) for _, value in leaves(extra_args)}
        vars(self).update(_model=model, _probe=probe, _known=known, _users_hooks=len(hooks_in(extra_args)))
        vars(self).update(seen_states=[], seen_sigmas=[], hook_counts=set())

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._model, name)
        if self.seen_states and isinstance(value, Tensor | None) and name not in _HOSTS_OWN:
            raise UnservedError(_FROM_INSIDE)
        return value

    def __call__(self, x: Tensor, sigma: Any, *args: Any, **keywords: Any) -> Tensor:
        if tuple(x.shape) != self._probe.shape:
            raise UnservedError(_SEVERAL)
        hooks = hooks_in(keywords)[self._users_hooks :]
        functions = {id(value) for _, value in leaves(conditioning_in(args, keywords)) if callable(value)}
        if functions - self._known - set(map(id, hooks)):
            raise UnservedError(_FROM_INSIDE)
        self.seen_states.append(x.clone())
        self.seen_sigmas.append(float(torch.as_tensor(sigma).flatten()[0]))
        self.hook_counts.add(len(hooks))
        denoised = self._probe.impulse()
        return run_hooks(hooks, denoised, self._probe.impulse(), x, sigma) if hooks else denoised


def run_hooks(
    hooks: list[Callable[..., Any]], denoised: Tensor, unconditional: Tensor, x: Tensor, sigma: Any
) -> Tensor:
    """Show the sampler's hooks all that a forecast has. One that wants more fails here, while it is measured."""
    for hook in hooks:
        denoised = hook({"denoised": denoised, "uncond_denoised": unconditional, "input": x, "sigma": sigma})
    return denoised


def measure(
    sampler: Callable[..., Tensor], model: Any, x: Tensor, sigmas: Any, options: Mapping[str, Any]
) -> Behaviour:
    """`options` are the sampler's other arguments, by name. Neither they nor the model are used up."""
    probe = Probe(2 + min(_CALLS_PER_STEP * len(sigmas), MOST_CALLS), x)
    denoiser = _Impulses(model, probe, options.get("extra_args") or {})
    try:
        with _as_it_was(x.device), OwnRandomness(), torch.no_grad():
            result = _stand_in(sampler)(
                denoiser, probe.impulse(), _copied(sigmas), **_harmless(sampler, options, probe)
            )
            weights, noise = probe.read([*denoiser.seen_states, result])
    except UnservedError:
        raise
    except Exception as error:  # it is the user's sampler, and may need anything
        raise UnservedError(f"the sampler could not be measured on a small latent ({error!r})") from error
    if len(denoiser.hook_counts) != 1:
        raise UnservedError(_FROM_INSIDE if denoiser.hook_counts else "the sampler made no call of its denoiser")
    (hooks,) = denoiser.hook_counts
    columns = np.arange(1, weights.shape[1], 2 if hooks else 1)
    is_own = np.abs(weights[:, columns]).max(0) > 1e-6
    if not is_own.any():
        raise UnservedError("the sampler is not linear in the model's outputs")
    rows, columns = np.flatnonzero([*is_own, True]), columns[is_own]
    if (np.abs(np.diff(weights[rows[:-1]], axis=0)).max(1, initial=0) < 1e-7).any():
        raise UnservedError(_SEVERAL)
    return Behaviour(
        tuple(map(Visit, denoiser.seen_sigmas, is_own.tolist(), strict=True)),
        stepping_from(weights[rows], noise[rows], columns.tolist()),
        stepping_from(weights[rows], noise[rows], (columns + 1).tolist()) if hooks else None,
        hooks,
    )


def _copied(value: Any) -> Any:
    """New containers around the same contents, as samplers write to their `extra_args`, and one to its sigmas."""
    if isinstance(value, dict):
        return {key: _copied(item) if isinstance(item, dict | list) else item for key, item in value.items()}
    if isinstance(value, list):
        return [_copied(item) if isinstance(item, dict | list) else item for item in value]
    return value.clone() if isinstance(value, Tensor) else copy.copy(value) if isinstance(value, np.ndarray) else value


def _harmless(sampler: Callable[..., Tensor], options: Mapping[str, Any], probe: Probe) -> dict[str, Any]:
    """The options without the user's callback, progress bar and source of noise, also where a `partial` holds them."""
    options = {**getattr(sampler, "keywords", {}), **options}
    replacements = {"callback": lambda *_, **__: None, "noise_sampler": lambda *_: probe.noise()}
    harmless = {
        name: replacements[name] if name in replacements and value else _copied(value)
        for name, value in options.items()
    }
    has_bar = "disable" in options or "disable" in inspect.signature(sampler).parameters
    return harmless | ({"disable": True} if has_bar else {})


def _stand_in(sampler: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A sampler that is an object may keep a state, so a copy of it runs."""
    if inspect.isroutine(sampler) or isinstance(sampler, functools.partial) or not hasattr(sampler, "__dict__"):
        return sampler
    twin = copy.copy(sampler)
    vars(twin).update(_copied(vars(sampler)))
    return twin


@contextmanager
def _as_it_was(device: torch.device) -> Iterator[None]:
    """Samplers seed the global generators, and some draw from Python's or NumPy's."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
