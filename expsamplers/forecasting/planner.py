"""`choose_forecast`: from the levels of the user's own run to a plan that calls the model at few of them.

The default sampler is a damped interpolant of its predictions, integrated over each step. A forecast reads the same
interpolant at the user's levels, and leaves the integration to the user's sampler. So it keeps that sampler's own
error, and with it the user's picture.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import zip_longest
from numbers import Real
from typing import NamedTuple

import numpy as np

from expsamplers.core import grids
from expsamplers.core.levels import DATA, Level
from expsamplers.core.schedules import EDM, Array, FlowMatching, Schedule
from expsamplers.forecasting.plan import ForecastPlan, ForecastRow, Sum
from expsamplers.solvers import derivation
from expsamplers.solvers.calibration import Calibration
from expsamplers.solvers.damped import Damping
from expsamplers.solvers.default import SMALL_LATENT
from expsamplers.solvers.profile import Profile
from expsamplers.solvers.request import Request
from expsamplers.solvers.updates import Update, advance, reverse_sde

MAX_SPEEDUP = 100.0
NOISY_ETA = 0.5  # from this η on, a sampler is nearer to the reverse SDE than to the ODE
_HISTORY = 6  # predictions that a derived forecast may weigh
_TILT_MOVES = (0.0, -0.5, 0.5, -1.0, 1.0)  # the patterns among which a profile chooses

Rows = tuple[ForecastRow, ...]


class Habits(NamedTuple):
    """The constants of a forecast. `scripts/tune_forecast.py` chooses the values.

    Attributes:
        tilt: In a large latent of a model that is no flow, the calls thin out by a further e^`tilt` over the run.
        curvature: The greatest share of the second difference at high noise. There, x0 magnifies an ε model's error.
        hedge: As for derived plans; see `derivation.Assumptions`.
    """

    tilt: float = 1.0
    curvature: float = 0.3
    hedge: float = 0.6


HABITS = Habits()


def check_speedup(speedup: object) -> float:
    if isinstance(speedup, bool) or not isinstance(speedup, Real) or not 1 <= float(speedup) <= MAX_SPEEDUP:
        raise ValueError(f"speedup must be a number from 1 to {MAX_SPEEDUP:g}, not {speedup!r}")
    return float(speedup)


@dataclass(frozen=True)
class ForecastRequest:
    """The user's run.

    Attributes:
        levels: Of each step, at the scale at which the sampler carries its samples, and then of the end.
        top: The highest σ/α of the model's schedule, of which an edit runs only a part.
        calls: The most model calls that the run may make.
        adds_noise: Whether the sampler is ancestral.
    """

    levels: tuple[Level, ...]
    top: float
    calls: int
    guidance: float | None = None
    size: int | None = None
    adds_noise: bool = False

    @property
    def steps(self) -> int:
        return len(self.levels) - 1

    @property
    def is_flow(self) -> bool:
        return self.top > 1e4

    @cached_property
    def distinct_steps(self) -> list[int]:
        """Those at a level below all before. PNDM and Heun call their model twice at one level."""
        angles = np.array([level.angle for level in self.levels[:-1]])
        return np.flatnonzero(np.append(True, np.diff(np.minimum.accumulate(angles)) < -1e-9)).tolist()

    @cached_property
    def as_run(self) -> Request:
        """The request for a run of our own over these levels, in as many calls."""
        ratios = [level.ratio for level in self.levels if level.sigma]
        lowest, highest = min(*ratios, self.top / 2), max(*ratios, self.top)
        schedule: Schedule = FlowMatching(3.0) if self.is_flow else EDM(lowest, highest)
        first, last = schedule.time(np.array([ratios[0], ratios[-1]])).tolist()
        return Request(
            schedule,
            min(self.calls, len(self.distinct_steps)),
            first=None if ratios[0] >= min(self.top, 1e4) else first,
            last=last if self.levels[-1].sigma and last < first else None,
            guidance=self.guidance,
            size=self.size,
        )


@lru_cache(maxsize=32)  # a pipeline makes the same request for every image
def choose_forecast(request: ForecastRequest, calibration: Calibration | None, habits: Habits = HABITS) -> ForecastPlan:
    """A plan derived from the calibration where that is known to be better, and else the default forecast."""
    if request.calls >= request.steps:
        return every_call(request.levels, "every step calls the model")
    run = request.as_run
    # A derived plan cannot be better than the references, but a forecast needs of them only how x0 varies.
    profile = calibration.profile_for(run, is_limited=False) if calibration else None
    if profile and request.adds_noise:
        profile = "a calibration does not measure a sampler's fresh noise"
    default = derivation.located_default(profile, run) if isinstance(profile, Profile) else run.default
    times = grids.between(default.grid, run.schedule, run.steps, run.first, run.last)[: run.steps]
    wanted, counts = run.schedule.levels(times), f"{run.steps} model calls in {request.steps} steps"
    tilt = habits.tilt if (request.size or 0) > SMALL_LATENT and not request.is_flow else 0.0
    damping = replace(default.damping, second_high=min(default.damping.second_high, habits.curvature))

    def default_rows(tilt: float) -> Rows:
        return _default_rows(request, _calling_steps(request, wanted, tilt), damping)

    if not isinstance(profile, Profile):
        reason = f"the default forecast, with {counts}" + (f", as {profile}" if profile else "")
        return ForecastPlan(request.levels, default_rows(tilt), reason, profile)
    hedge = habits.hedge * (1 - 1 / max(1.0, request.guidance or profile.guidance or 1.0))
    tried = (_derived_rows(request, profile, default_rows(tilt + move), hedge) for move in _TILT_MOVES)
    best = min(tried, key=lambda each: each.distance)
    return ForecastPlan(request.levels, best.rows, f"a forecast derived from the profile, with {counts}")


def every_call(levels: Sequence[Level], reason: str) -> ForecastPlan:
    """The plan that leaves a run as it is."""
    return ForecastPlan(tuple(levels), (ForecastRow(),) * (len(levels) - 1), reason)


def _calling_steps(request: ForecastRequest, wanted: list[Level], tilt: float) -> list[int]:
    """As many steps as there are wanted levels, and about as dense as those.

    A step holds one call at most. What the wanted levels have beyond that is shared among all the other steps.
    The calls also thin out by e^`tilt` over the run.
    """
    steps, count = request.distinct_steps, len(wanted)
    if count == 1:
        return [0]
    angles = [-request.levels[n].angle for n in steps]
    positions = np.interp([-level.angle for level in wanted], angles, range(len(steps)))
    span = max(count - 1, round(positions[-1]))
    density = np.diff(np.interp(range(span + 1), positions + 1e-6 * np.arange(count), range(count))) + 1e-3
    density *= np.exp(-tilt * np.arange(span) / span)
    # With the n densest steps full, the others need this factor. The right n is that for which it is greatest.
    rest = np.cumsum(np.sort(density))[::-1][: count - 1]
    factor = ((count - 1 - np.arange(count - 1)) / rest).max()
    calls_so_far = np.append(0, np.cumsum(np.minimum(1, factor * density)))
    return [steps[int(position + 0.5)] for position in np.interp(range(count), calls_so_far, range(span + 1))]


def _first_order(request: ForecastRequest, step: int) -> Update:
    """Over a few steps, every sampler weighs its state and its predictions as a first-order one does."""
    start, end = request.levels[step : step + 2]
    is_noisy = request.adds_noise and end.sigma and end.ratio < start.ratio
    return advance(DATA, start, end, [0], [1.0], reverse_sde(start, end) if is_noisy else 1.0)


def _default_rows(request: ForecastRequest, calls: list[int], damping: Damping) -> Rows:
    levels, rows = request.levels, list[ForecastRow]()
    missed, depth = np.zeros(0), damping.nodes
    if request.adds_noise:
        # Under the reverse SDE, x0 is a martingale: the best forecast holds it, and the best revision is a line.
        depth, damping = 1, replace(damping, corrector_length=math.inf)
    for call, following in zip(calls, [*calls[1:], request.steps], strict=True):
        correction = Sum(0.0, tuple(missed.tolist())) if missed.any() else None
        rows.append(ForecastRow(None, correction, _first_order(request, call).a))
        # A prediction from pure noise has no place on the axis of the interpolant, so it is only ever held.
        nodes = [levels[n] for n in calls[::-1] if n <= call and not levels[n].is_pure_noise][:depth]
        start, end = levels[call], levels[min(following, request.steps - 1)]
        missed = np.zeros(len(nodes) + 1 if nodes else 2)
        for step in range(call + 1, following):
            point = [(levels[step].ratio, 1.0)]
            forecast = damping.mean_over(point, nodes, start, end) if nodes else [1.0]
            rows.append(ForecastRow(Sum(0.0, tuple(forecast))))
            if following < request.steps:
                if nodes:
                    revised = damping.mean_over(point, [end, *nodes], start, end)
                else:  # near pure noise, x0 is linear in α/σ
                    revised = [end.ratio / levels[step].ratio, 1 - end.ratio / levels[step].ratio]
                update = _first_order(request, step)
                missed = update.a * missed + update.b[0] * (np.array(revised) - [0.0, *forecast])
    return tuple(rows)


class _Derived(NamedTuple):
    rows: Rows
    distance: float  # from the user's result, in the simulation


def _derived_rows(request: ForecastRequest, profile: Profile, defaults: Rows, hedge: float) -> _Derived:
    """Simulate the user's run, and ours beside it. Each forecast and each correction is a regression on theirs."""
    levels = request.levels
    model = derivation.Simulation(profile, np.array([[level.angle for level in levels]]), derivation.ASSUMED)

    def stepped(step: int, x: Array, m: Array) -> Array:
        update = _first_order(request, step)
        return update.a * x + update.b[0] * m

    def hedged(default: Sum | None, target: Array) -> tuple[Sum, Array]:
        ours, safe = derivation.best_sum([x, *history], target)[0][0], (default.a, *default.b) if default else ()
        a, *b = (float(w + hedge * (v - w)) for w, v in zip_longest(ours, safe, fillvalue=0.0))
        return Sum(a, tuple(b)), sum((w * m for w, m in zip(b, history, strict=True)), a * x)

    x = theirs = model.start * levels[0].norm
    history: list[Array] = []
    rows = []
    for step, (level, default) in enumerate(zip(levels, defaults, strict=False)):
        their_x0 = model.follow(step, theirs / level.norm)
        if default.forecast:
            forecast, m = hedged(default.forecast, their_x0)
            rows.append(default._replace(forecast=forecast))
        else:
            m = model.predict(step, x / level.norm)
            history = [m, *history[: _HISTORY - 1]]
            correction, change = hedged(default.correction, theirs - x) if default.correction else (None, 0.0)
            rows.append(default._replace(correction=correction))
            x = x + change
        x, theirs = stepped(step, x, m), stepped(step, theirs, their_x0)
    return _Derived(tuple(rows), float(np.linalg.norm(x - theirs, axis=-1).mean()))
