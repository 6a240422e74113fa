"""Timing that the benchmarks share."""

import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}

warnings.filterwarnings("ignore", category=DeprecationWarning, module="diffusers")


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(action: Callable[[], Any]) -> Callable[[], float]:
    """A function that returns the seconds that `action` took."""

    def measure() -> float:
        start = clock()
        action()
        return clock() - start

    return measure


def medians(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each measure's median. They take turns, after one warm-up, so that drift in the machine hits all alike."""
    results = [[measure() for measure in measures.values()] for _ in range(rounds + 1)][1:]
    return {name: statistics.median(column) for name, column in zip(measures, zip(*results, strict=True), strict=True)}


def step_timer(scheduler: Any, latents: torch.Tensor, steps: int = 20) -> Callable[[], float]:
    """A function that returns the mean seconds of a `step` over one whole run, its first included."""
    output = torch.randn_like(latents)

    def measure() -> float:
        scheduler.set_timesteps(steps, device=latents.device)
        x, timesteps = latents, list(scheduler.timesteps)
        start = clock()
        for t in timesteps:
            x = scheduler.step(output, t, x, return_dict=False)[0]
        return (clock() - start) / steps

    return measure
