"""Running somebody's pipeline with a scheduler of our choice, and leaving it as it was."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

Call = Mapping[str, Any]

_RESERVED = ("timesteps", "sigmas", "latents")


def accepts(pipe: Any, name: str) -> bool:
    """Whether a call of the pipeline takes this keyword."""
    return name in inspect.signature(pipe.__call__).parameters


def check_calls(calls: Any) -> None:
    """Refuse calls that are not keyword arguments, or that fix what each run must choose."""
    if not isinstance(calls, list | tuple) or not calls or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError("calls must be a list of one or more dicts, each the keyword arguments of one pipeline call")
    if taken := [name for name in _RESERVED for call in calls if name in call]:
        raise ValueError(f"calls must not set {taken[0]!r}: each run chooses its own levels and noise")


def _assign(pipe: Any, scheduler: Any) -> None:
    if hasattr(pipe, "update_components"):
        pipe.update_components(scheduler=scheduler)
    else:
        pipe.scheduler = scheduler


@contextmanager
def _borrowed(pipe: Any, scheduler: Any) -> Iterator[None]:
    original, progress_bar = pipe.scheduler, getattr(pipe, "_progress_bar_config", {})
    try:
        _assign(pipe, scheduler)
        pipe._progress_bar_config = {"disable": True}
        yield
    finally:
        _assign(pipe, original)
        pipe._progress_bar_config = progress_bar


def drive(pipe: Any, scheduler: Any, call: Call, steps: int, seed: int, output_type: str = "latent") -> Any:
    """Call the pipeline once with `scheduler`, and return its result."""
    keywords = {**call, "num_inference_steps": steps, "generator": torch.Generator().manual_seed(seed)}
    if accepts(pipe, "output_type"):
        keywords["output_type"] = output_type
    # Some pipelines also draw from the global generator, and every run of a seed must see the same values.
    with _borrowed(pipe, scheduler), torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed + 2**32)
        return pipe(**keywords)
