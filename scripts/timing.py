"""Timing that the benchmarks share."""

import ctypes
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tabulate import tabulate

SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
LATENTS = {"SD": (1, 4, 64, 64), "8 × SDXL": (8, 4, 128, 128), "video": (1, 16, 21, 60, 104)}
CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

# Keep freed blocks mapped. Otherwise page faults, which depend on what was allocated before, swamp a step's time.
if platform.libc_ver()[0] == "glibc":
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
warnings.filterwarnings("ignore", category=DeprecationWarning, module="diffusers")


def show(title: str, headers: list[str], rows: list[list[Any]]) -> None:
    print(f"\n{title}\n\n{tabulate(rows, headers, 'github', disable_numparse=True)}", flush=True)


def clock() -> float:
    if CUDA:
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
