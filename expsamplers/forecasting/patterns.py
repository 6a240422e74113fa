"""Which of a sampler's calls reach the model: about as many, at each level, as our own sampler would make there."""

import numpy as np

from expsamplers.core import grids
from expsamplers.core.host_run import HostRun
from expsamplers.core.schedules import EDM, Array, FlowMatching, Schedule
from expsamplers.solvers.request import Request


def has_pure_noise_top(run: HostRun) -> bool:
    """As most flows do. The default sampler has constants of its own for such a schedule."""
    return run.top > 1e4


def own_request(run: HostRun, calls: int, start: int = 0) -> Request:
    """The request for a run of our own sampler over the levels from `start` on."""
    ratios = [level.ratio for level in run.levels[start:] if level.sigma]
    schedule: Schedule = (
        FlowMatching(3.0) if has_pure_noise_top(run) else EDM(min(*ratios, run.top / 2), max(*ratios, run.top))
    )
    first, last = schedule.time(np.array([ratios[0], ratios[-1]])).tolist()
    return Request(
        schedule,
        calls,
        first=None if ratios[0] >= min(0.999 * run.top, 1e3) else first,
        last=last if run.levels[-1].sigma and last < first else None,
        guidance=run.guidance,
        size=run.size,
    )


def candidates(run: HostRun, start: int = 0) -> list[int]:
    """The first call, and each later one that is the last at its level. Heun's first there has only a trial state."""
    angles = np.array([level.angle for level in run.levels[start:-1]])
    highest_later = np.append(np.maximum.accumulate(angles[:0:-1])[::-1], -np.inf)
    is_last = (angles > highest_later + 1e-7) & (angles < angles[0])
    return [start, *(start + np.flatnonzero(is_last)).tolist()]


def pattern(run: HostRun, count: int, tilt: float, start: int = 0) -> tuple[int, ...]:
    """At most `count` calls from `start` on, among them the first and each of the run's breaks.

    Against the default sampler's grid, they thin out by a further e^`tilt` over the run.
    """
    steps = candidates(run, start)
    calls = [start]
    if (count := min(count, len(steps))) > 1:
        request = own_request(run, count, start)
        times = grids.between(request.default.grid, request.schedule, count, request.first, request.last)[:count]
        wanted = [-level.angle for level in request.schedule.levels(times)]
        positions = np.interp(wanted, [-run.levels[each].angle for each in steps], range(len(steps)))
        calls = [steps[each] for each in _spread(positions, tilt)]
    for position in (each for each in run.breaks if each > start):
        movable = [each for each in calls[1:] if each not in run.breaks]
        nearest = min(movable, key=lambda each: abs(each - position), default=None)
        if position not in calls:
            calls = sorted({*calls, position} - {nearest})
    return tuple(calls)


def _spread(positions: Array, tilt: float) -> list[int]:
    """Distinct whole steps, about as dense as the fractional `positions`.

    With ρ_s the positions' density in step s, the calls have the density min(1, c·ρ_s·e^(−tilt·s/span)), since a step
    holds one call at most. The factor c makes that add up to the number of gaps between calls.
    """
    gaps = len(positions) - 1
    span = max(round(positions[-1]), gaps)
    positions = positions * (span / max(positions[-1], 1e-6)) + 1e-6 * np.arange(gaps + 1)
    density = np.diff(np.interp(range(span + 1), positions, range(gaps + 1))) + 1e-3
    density *= np.exp(-tilt * np.arange(span) / span)
    calls_so_far = np.append(0, np.cumsum(_filled(density, gaps)))
    return [int(position + 0.5) for position in np.interp(range(gaps + 1), calls_so_far, range(span + 1))]


def _filled(density: Array, total: int) -> Array:
    """min(1, c·density), with the sum `total`.

    If the n densest steps are full, c = (total − n) / (the sum of the others). Too small an n counts some steps for
    more than 1, and too large an n counts some as full that are not. Both lower c, so the greatest is the right one.
    """
    sum_of_others = np.cumsum(np.sort(density))[::-1][:total]
    return np.minimum(1, density * ((total - np.arange(total)) / sum_of_others).max())
