"""Grids: where the model is called. Each maps a schedule and a count to that many descending times."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from types import MappingProxyType

import numpy as np

from expsamplers.core.schedules import Array, FlowMatching, Schedule

Grid = Callable[[Schedule, int], Array]

MAX_STEPS = 100_000
_FINITE_TOP = 200.0  # the σ/α from which levels are spaced when the true top is infinite


def linspace(schedule: Schedule, count: int) -> Array:
    """Even in t, with both ends."""
    return schedule.warp(np.linspace(schedule.t_max, schedule.t_min, count))


def trailing(schedule: Schedule, count: int) -> Array:
    """Even in t, from the top to one stride above the clean image (Lin et al. 2024, arXiv:2305.08891)."""
    last = schedule.t_clean + (schedule.t_max - schedule.t_clean) / count
    return schedule.warp(np.linspace(schedule.t_max, max(last, schedule.t_min), count))


def leading(schedule: Schedule, count: int) -> Array:
    """Even in t, from one stride below the top to the bottom. Under four strides, that is too low to start."""
    last = schedule.t_min + schedule.leading_offset
    first = last + (schedule.t_max - schedule.t_clean) * (1 - 1 / count) if count >= 4 else schedule.t_max
    return schedule.warp(np.linspace(min(first, schedule.t_max), last, count))


def beta(schedule: Schedule, count: int) -> Array:
    """Quantiles in t of a Beta(0.6, 0.6) density, which is thick at both ends (Lee et al. 2024, arXiv:2407.12173)."""
    from scipy.special import betaincinv  # slow to import, and only this grid needs it

    quantiles = betaincinv(0.6, 0.6, 1 - np.arange(count) / count)
    return schedule.warp(schedule.t_min + (schedule.t_max - schedule.t_min) * quantiles)


def _ratio_range(schedule: Schedule) -> tuple[float, float]:
    top, bottom = schedule.levels([schedule.t_max, schedule.t_lowest])
    return (max(_FINITE_TOP, 2 * bottom.ratio) if top.is_pure_noise else top.ratio), bottom.ratio


def _times_from_top(schedule: Schedule, ratios: Array) -> Array:
    return np.concatenate([[schedule.t_max], schedule.time(ratios[1:])])


def logsnr(schedule: Schedule, count: int) -> Array:
    """Even in log(α/σ) (Lu et al. 2022, arXiv:2206.00927). UIs call it "exponential"."""
    top, bottom = _ratio_range(schedule)
    return _times_from_top(schedule, np.geomspace(top, bottom, count))


def karras(schedule: Schedule, count: int) -> Array:
    """Even in (σ/α)^(1/7) (Karras et al. 2022, arXiv:2206.00364)."""
    top, bottom = _ratio_range(schedule)
    return _times_from_top(schedule, np.linspace(top ** (1 / 7), bottom ** (1 / 7), count) ** 7)


def logistic(schedule: Schedule, count: int, centre: float = 1.3, width: float = 2.0, floor: float = 0.5) -> Array:
    """Quantiles of a logistic density in log(σ/α), from the top down to σ/α = floor / count."""
    top, lowest = (level.ratio for level in schedule.levels([schedule.t_max, schedule.t_lowest]))
    bottom = max(lowest, min(floor / count, top / 2))
    first, last = (1 / (1 + math.exp((centre - math.log(ratio)) / width)) for ratio in (top, bottom))
    mass = np.linspace(first, last, count)
    with np.errstate(divide="ignore"):
        return _times_from_top(schedule, math.exp(centre) * (mass / (1 - mass)) ** width)


GRIDS: Mapping[str, Grid] = MappingProxyType(
    {grid.__name__: grid for grid in (linspace, leading, trailing, logsnr, karras, beta, logistic)}
)
"""Every grid, by name."""


def check_steps(steps: object) -> int:
    """The number of model calls as an int, or an error."""
    if isinstance(steps, bool) or not isinstance(steps, Integral) or not 1 <= int(steps) <= MAX_STEPS:
        raise ValueError(f"the number of steps must be an integer from 1 to {MAX_STEPS:,}, not {steps!r}")
    return int(steps)


def closed_grid(grid: Grid, schedule: Schedule, steps: int) -> Array:
    """The times of `steps` calls, followed by the schedule's lowest."""
    times, lowest = grid(schedule, steps), schedule.t_lowest
    if times[-1] - lowest < 1e-9 * (schedule.t_max - lowest):
        times = grid(schedule, steps + 1)[:-1]
    return np.append(times, lowest)


def _descending(values: Sequence[float], name: str) -> Array:
    array = np.asarray(values.tolist() if hasattr(values, "tolist") else values, dtype=np.float64)
    if array.ndim != 1 or not 1 <= len(array) <= MAX_STEPS:
        raise ValueError(f"{name} must be a flat list of 1 to {MAX_STEPS:,} numbers, not of shape {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but entry {np.argmin(np.isfinite(array))} is not")
    if (rising := np.diff(array) >= 0).any():
        index = np.argmax(rising)
        raise ValueError(f"{name} must be strictly decreasing, but {array[index]} is followed by {array[index + 1]}")
    return array


def within(values: Array, low: float, high: float, name: str, slack: float = 1e-6) -> Array:
    """Clip values that were only rounded out of [low, high], and refuse the others."""
    outside = ~((values >= low - slack * abs(low)) & (values <= high + slack * abs(high)))
    if outside.any():
        raise ValueError(f"{name} must be in this schedule's range, {low:.6g} to {high:.6g}; got {values[outside][0]}")
    return np.clip(values, low, high)


def times_from_timesteps(schedule: Schedule, timesteps: Sequence[float]) -> Array:
    """The caller's timesteps, checked: one per model call."""
    times = within(_descending(timesteps, "timesteps"), *schedule.domain, "timesteps")
    if schedule.level(times[-1]).sigma == 0:
        raise ValueError("timesteps are where the model is called, so they cannot end at σ = 0")
    return times


def times_from_sigmas(schedule: Schedule, sigmas: Sequence[float]) -> tuple[Array, float | None]:
    """The call times for the caller's sigmas, and the end time if they name one other than σ = 0.

    As in diffusers, flow sigmas are one unshifted σ per call; all others are σ/α, with the end level last.
    """
    values = _descending(sigmas, "sigmas")
    is_flow = isinstance(schedule, FlowMatching)
    ends_clean = values[-1] == 0
    if len(values) == 1 and (ends_clean or not is_flow):
        raise ValueError("sigmas must hold at least one level for a model call before the final one")
    values = values[:-1] if ends_clean else values
    if is_flow:
        return schedule.warp(within(values, 0.0, 1.0, "sigmas") * schedule.t_max), None
    low, high = (level.ratio for level in schedule.levels(schedule.domain))
    times = schedule.time(within(values, low, high, "sigmas", slack=0.01))  # published lists have 3 or 4 digits
    return (times, None) if ends_clean else (times[:-1], float(times[-1]))


def snap(schedule: Schedule, times: Array, time_format: str) -> Array:
    """Round times to int64, bfloat16, float32 or float64, so that the model is told the level that the solver uses.

    Times that differ still differ afterwards: those that collide move to neighbouring values.
    """
    if time_format == "float64":
        return times
    distinct, positions = np.unique(times, return_inverse=True)
    bounded = np.concatenate([[min(schedule.t_min, distinct[0])], distinct, [schedule.t_max]])
    # Number the format's values in order. A float's bits do that; bfloat16 is every 65,536th float32.
    stride = {"int64": None, "bfloat16": 1 << 16, "float32": 1}[time_format]
    if stride:
        bounded = np.sign(bounded) * np.abs(bounded).astype(np.float32).view(np.int32) / stride
    low, *wanted, high = np.rint(bounded).astype(np.int64)
    low = low if stride else max(low, math.floor(schedule.t_clean) + 1)
    order, room = np.arange(len(wanted)), high - low + 1 - len(wanted)
    if room < 0:
        raise ValueError(f"{len(wanted)} levels do not fit on this schedule's {high - low + 1} integer timesteps")
    ranks = order + np.clip(np.maximum.accumulate(wanted - order), low, low + room)
    values = np.sign(ranks) * (np.abs(ranks) * stride).astype(np.int32).view(np.float32) if stride else ranks
    return values.astype(np.float64)[positions]
