"""Grids: where the model is called. Each maps a schedule and a count to that many descending times."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from numbers import Integral
from types import MappingProxyType
from typing import Any

import numpy as np
lazy from scipy.special import betaincinv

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


def karras(schedule: Schedule, count: int, rho: float = 7.0) -> Array:
    """Even in (σ/α)^(1/`rho`) (Karras et al. 2022, arXiv:2206.00364)."""
    top, bottom = _ratio_range(schedule)
    return _times_from_top(schedule, np.linspace(top ** (1 / rho), bottom ** (1 / rho), count) ** rho)


def logistic(schedule: Schedule, count: int, centre: float = 1.3, width: float = 2.0, floor: float = 0.5) -> Array:
    """Quantiles of a logistic density in log(σ/α), from the top down to σ/α = floor / count."""
    top, lowest = (level.ratio for level in schedule.levels([schedule.t_max, schedule.t_lowest]))
    bottom = max(lowest, min(floor / count, top / 2))
    first, last = (1 / (1 + math.exp((centre - math.log(ratio)) / width)) for ratio in (top, bottom))
    mass = np.linspace(first, last, count)
    with np.errstate(divide="ignore"):
        return _times_from_top(schedule, math.exp(centre) * (mass / (1 - mass)) ** width)


# σ/α at the ten calls and at the end, as optimised on the real weights.
_ALIGNED_SD = (14.615, 6.475, 3.861, 2.697, 1.886, 1.396, 0.963, 0.652, 0.399, 0.152, 0.029)
_ALIGNED_SDXL = (14.615, 6.315, 3.771, 2.181, 1.342, 0.862, 0.555, 0.380, 0.234, 0.113, 0.029)


def _aligned(table: tuple[float, ...], schedule: Schedule, count: int) -> Array:
    """Log-linear between the table's entries, from the schedule's own top. A narrower range squeezes the table."""
    top, bottom = _ratio_range(schedule)
    logs = np.log(table)
    logs = np.interp(logs, logs[[-1, 0]], np.log([max(bottom, table[-1]), min(top, table[0])]))
    logs[0] = math.log(top)
    return _times_from_top(schedule, np.exp(np.interp(np.arange(count) / count, np.linspace(0, 1, len(table)), logs)))


def ays(schedule: Schedule, count: int) -> Array:
    """Align Your Steps, as optimised for Stable Diffusion 1.5 (Sabour et al. 2024, arXiv:2404.14507)."""
    return _aligned(_ALIGNED_SD, schedule, count)


def ays_sdxl(schedule: Schedule, count: int) -> Array:
    """The same for SDXL."""
    return _aligned(_ALIGNED_SDXL, schedule, count)


def kl_optimal(schedule: Schedule, count: int) -> Array:
    """Even in atan(σ/α), which is optimal for Gaussian data (the same paper)."""
    top, bottom = _ratio_range(schedule)
    return _times_from_top(schedule, np.tan(np.linspace(math.atan(top), math.atan(bottom), count)))


GRIDS: Mapping[str, Grid] = MappingProxyType(
    {
        grid.__name__: grid
        for grid in (linspace, leading, trailing, logsnr, karras, beta, logistic, ays, ays_sdxl, kl_optimal)
    }
)
"""Every grid, by name."""


def check_steps(steps: object) -> int:
    """The number of model calls as an int, or an error."""
    if isinstance(steps, bool) or not isinstance(steps, Integral) or not 1 <= int(steps) <= MAX_STEPS:
        raise ValueError(f"the number of steps must be an integer from 1 to {MAX_STEPS:,}, not {steps!r}")
    return int(steps)


def between(grid: Grid, schedule: Schedule, steps: int, first: float | None = None, last: float | None = None) -> Array:
    """The times of `steps` calls from `first`, or the top, followed by `last` unless the run ends at σ = 0.

    A part of a run is spaced like that part of the whole grid that has as many calls in it.
    """
    if first is None and last is None:
        return grid(schedule, steps)
    if first is None and last == schedule.t_lowest:
        times = grid(schedule, steps)
        if times[-1] - last < 1e-9 * (schedule.t_max - last):
            times = grid(schedule, steps + 1)[:-1]
        return np.append(times, last)

    start = schedule.t_max if first is None else first
    ends = [-level.angle for level in (schedule.level(start), schedule.clean if last is None else schedule.level(last))]
    count = steps
    for _ in range(6):
        angles = [*(-level.angle for level in schedule.levels(grid(schedule, count))), 0.0]
        positions = np.interp(ends, angles, range(count + 1))
        count = min(math.ceil(count * steps / max(np.ptp(positions), 0.1) - 0.5), 20 * steps, MAX_STEPS)
    inner = np.interp(np.linspace(positions[0], positions[1], steps + 1)[1:-1], range(len(angles)), angles)
    inner_times = np.maximum(schedule.time(np.tan(-inner)), schedule.domain[0])
    times = np.array([start, *inner_times, *([] if last is None else [last])])
    if (np.diff(times) >= 0).any():  # the part lies off the grid's ends, so it is spaced evenly in the angle
        bottom = schedule.level(schedule.domain[0] if last is None else last).angle
        times[1:steps] = schedule.time(np.tan(np.linspace(-ends[0], bottom, steps + 1)[1:-1]))
    return times


def checked(grid: Grid) -> Grid:
    """A user's grid function, whose results are checked."""

    def times(schedule: Schedule, count: int) -> Array:
        result = times_from_timesteps(schedule, list(map(float, grid(schedule, count))))
        if len(result) != count:
            raise ValueError(f"the grid function gave {len(result)} times for {count} calls")
        return result

    return times


def as_array(values: Any) -> Array:
    """A caller's list, array or tensor, which may be on any device."""
    return np.asarray(values.tolist() if hasattr(values, "tolist") else values, dtype=np.float64)


def descending(values: Any, name: str) -> Array:
    """A caller's list, array or tensor of falling numbers, checked."""
    array = as_array(values)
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
    times = within(descending(timesteps, "timesteps"), *schedule.domain, "timesteps")
    if schedule.level(times[-1]).sigma == 0:
        raise ValueError("timesteps are where the model is called, so they cannot end at σ = 0")
    return times


def times_from_sigmas(schedule: Schedule, sigmas: Sequence[float]) -> tuple[Array, float | None]:
    """The call times for the caller's sigmas, and the end time if they name one other than σ = 0.

    As in diffusers, flow sigmas are one unshifted σ per call; all others are σ/α, with the end level last.
    """
    values = descending(sigmas, "sigmas")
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


def _to_bfloat16(values: Array) -> Array:
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32).astype(np.float64)


@cache
def _bfloat16_times(time_format: str) -> Array:
    """The times up to 1,000 that reach a bfloat16 network unchanged. Pipelines round t, and then t / 1000."""
    values = (np.arange(0x3800, 0x447B, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
    times = 1000 * values[values <= 1] if time_format == "bfloat16_fraction" else values
    seen = 1000 * _to_bfloat16(_to_bfloat16(times) / 1000)
    return times[times == (seen if time_format == "bfloat16_fraction" else _to_bfloat16(seen))]


def snap(schedule: Schedule, times: Array, time_format: str) -> Array:
    """Round times, so that the model is told the level that the solver uses.

    The formats are int64, float32, float64, bfloat16, and bfloat16_fraction for a network that keeps t / 1000 in
    bfloat16. Times that differ still differ afterwards: those that collide move to neighbouring values.
    """
    if time_format == "float64":
        return times
    distinct, positions = np.unique(times, return_inverse=True)
    bounded = np.concatenate([[min(schedule.t_min, distinct[0])], distinct, [schedule.t_max]])
    # Number the format's values in order. A float's bits do that.
    if time_format == "float32":
        bounded = np.sign(bounded) * np.abs(bounded).astype(np.float32).view(np.int32)
    elif time_format != "int64":
        table = _bfloat16_times(time_format) * (schedule.t_max / 1000)
        bounded = np.interp(bounded, table, range(len(table)))
    low, *wanted, high = np.rint(bounded).astype(np.int64)
    if time_format == "int64":
        low = max(low, math.floor(schedule.t_clean) + 1)
        high -= distinct[-1] < schedule.t_max and high - low >= len(wanted)  # a grid that avoids the top has its reason
    order, room = np.arange(len(wanted)), high - low + 1 - len(wanted)
    if room < 0:
        raise ValueError(f"{len(wanted)} levels do not fit on this schedule's {high - low + 1} integer timesteps")
    ranks = order + np.clip(np.maximum.accumulate(wanted - order), low, low + room)
    if time_format == "float32":
        return (np.sign(ranks) * np.abs(ranks).astype(np.int32).view(np.float32)).astype(np.float64)[positions]
    return (ranks if time_format == "int64" else table[ranks]).astype(np.float64)[positions]
