"""From a profile to a plan, with no model calls: runs are simulated in the space of the profile's vectors.

A call at a state that is off the converged path by δ returns the path's x0, plus k·δ, plus a vector that is new
to the space. Each row is the regression of the path's next state on the state and the predictions so far, so it
also undoes what it can of the earlier rows' error.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from expsamplers.core import grids
from expsamplers.core.levels import DATA, Level
from expsamplers.core.plan import Plan, Row
from expsamplers.core.schedules import Array
from expsamplers.solvers.default import HIGH_TOP, LARGE_LATENT, SMALL_LATENT, Default, default_for
from expsamplers.solvers.profile import Profile
from expsamplers.solvers.request import Request

HISTORY = 10  # predictions that a row may weigh; older ones add nothing measurable
_SEARCHED_STEPS = 8
_RIDGE = 1e-6  # as if each operand had float16's rounding, so that no row leans on digits beyond it
# The search begins with the default's grids for latents of these sizes, whose layouts lie ever higher.
_SIZES = (SMALL_LATENT, 4 * SMALL_LATENT, LARGE_LATENT, 32 * LARGE_LATENT)
# Candidates then move that grid's log(σ/α) at its second, middle and last calls by these.
_MOVES = np.array(
    list(itertools.product((-0.8, -0.4, 0, 0.4, 0.8), (-0.6, -0.2, 0.2, 0.6, 1.0), (-0.4, 0.2, 0.8, 1.4)))
)


class Assumptions(NamedTuple):
    """What a profile does not measure. `scripts/tune_derivation.py` chooses the values.

    Attributes:
        spread: k differs between directions. Each entry is one of them: k = along + entry·across.
        novelty: The length of the new vector, in units of across·|δ|.
        caution: What a grid's log error is charged for its mean squared distance from the default, in log(σ/α).
        lift: How far above the default, in log(σ/α), that distance is counted from.
        leap: What it is charged for beginning from the default's grid for another size of latent.
        softness: Grids within about this of the least log error are averaged.
        hedge: At guidance w, the rows move this times 1 − 1/w of the way to the default method's on the same grid.
            A profile describes the typical image, and guidance makes some far stiffer.
    """

    spread: tuple[float, ...] = (-2.0, 0.0, 0.0, 1.0)
    novelty: float = 0.4
    caution: float = 0.3
    lift: float = 0.6
    leap: float = 0.3
    softness: float = 0.1
    hedge: float = 0.6


ASSUMED = Assumptions()


def regress(products: Array) -> Array:
    """Least-squares weights of the other vectors for the last one, from the inner products of them all."""
    normal = products[..., :-1, :-1]
    ridge = (_RIDGE * normal + 1e-30) * np.eye(normal.shape[-1])
    return np.asarray(np.linalg.solve(normal + ridge, products[..., :-1, -1:]), dtype=np.float64)[..., 0]


class Simulation:
    """The model, as a profile shows it, on several grids of `angles` at once.

    A vector has the shape (grids, directions, rank). `states` and `predictions` hold one for each level: the path.
    """

    def __init__(self, profile: Profile, angles: Array, assumed: Assumptions) -> None:
        calls = angles.shape[1] - 1
        paths = np.pad(profile.paths_at(angles), [(0, 0)] * 3 + [(0, calls)]).swapaxes(0, 1)
        self.states, self.predictions = (paths[:, :, None, part].repeat(len(assumed.spread), 2) for part in (0, 1))
        along, across = (each.T[..., None, None] for each in profile.response_at(angles))
        self._gains = along + across * np.array(assumed.spread)[:, None]
        self._novelties, self._first_new = assumed.novelty * across[..., 0], paths.shape[-1] - calls
        # A run that begins high up begins on plain noise, also if the model is told a level below the top.
        noise = np.pad(profile.paths[0, 0], (0, calls))
        self.start = np.where(np.tan(angles[:, :1, None]) > 0.99 * HIGH_TOP, noise, self.states[0])

    def predict(self, call: int, x: Array) -> Array:
        """x0, for the unit state `x` at that call's level."""
        off = x - self.states[call]
        x0 = self.predictions[call] + self._gains[call] * off
        x0[..., self._first_new + call] += self._novelties[call] * np.linalg.norm(off, axis=-1)
        return np.asarray(x0)


def best_sum(operands: Sequence[Array], target: Array) -> tuple[Array, Array]:
    """For each grid, the weights with which the simulated `operands` come nearest to `target`, and that sum."""
    vectors = np.stack([*operands, target], 1).reshape(len(target), len(operands) + 1, -1)
    weights = regress(vectors @ vectors.transpose(0, 2, 1))
    return weights, (weights[:, None] @ vectors[:, :-1]).reshape(target.shape)


def _simulate(profile: Profile, angles: Array, assumed: Assumptions) -> tuple[Array, list[Array]]:
    """For each grid of `angles`: the final error, and each call's row for unit states."""
    model = Simulation(profile, angles, assumed)
    x, rows = model.start, []
    history: list[Array] = []
    for call, target in enumerate(model.states[1:]):
        history = [model.predict(call, x), *history[: HISTORY - 1]]
        row, x = best_sum([x, *history], target)
        rows.append(row)
    return np.linalg.norm(x - model.states[-1], axis=-1).mean(1), rows


def _log_errors(profile: Profile, request: Request, logs: Array, ends: list[Level], assumed: Assumptions) -> Array:
    """For each candidate's log(σ/α) at all calls but the first: its simulated log error, or ∞ if it is no grid."""
    first, last = (np.full((len(logs), 1), level.angle) for level in ends)
    angles = np.hstack([first, np.arctan(np.exp(logs)), last])
    lowest = request.schedule.level(request.schedule.t_min).angle * (1 - 1e-9)
    is_valid = (np.diff(angles) < 0).all(1) & (angles[:, -2] >= lowest)
    is_valid[0] = True
    errors = np.full(len(logs), np.inf)
    errors[is_valid] = np.log(_simulate(profile, angles[is_valid], assumed)[0] + 1e-30)
    return errors


def _levels_of(default: Default, request: Request) -> list[Level]:
    schedule = request.schedule
    times = grids.between(default.grid, schedule, request.steps, request.first, request.last)
    return schedule.levels(times) + ([schedule.clean] if request.last is None else [])


def _inner_logs(levels: list[Level]) -> Array:
    return -np.array([level.log_snr for level in levels[1:-1]])


@lru_cache(maxsize=32)
def _best_default(profile: Profile, request: Request, assumed: Assumptions) -> Default:
    """The default as it would be for this model's scale of data, and for the size of latent that it behaves like."""
    whole = Request(request.schedule, _SEARCHED_STEPS)
    sizes = (request.size, *_SIZES)
    candidates = [default_for(request.schedule, request.guidance, size, profile.data_scale) for size in sizes]
    levels = [_levels_of(candidate, whole) for candidate in candidates]
    logs = np.array([_inner_logs(each) for each in levels])
    charges = np.array([0, *[assumed.leap] * len(_SIZES)])
    ends = [request.schedule.level(request.schedule.t_max), request.schedule.clean]
    return candidates[np.argmin(_log_errors(profile, whole, logs, ends, assumed) + charges)]


def located_default(profile: Profile, request: Request, assumed: Assumptions = ASSUMED) -> Default:
    """One answer serves every request of a size and a guidance scale."""
    kind = Request(request.schedule, 1, guidance=request.guidance or profile.guidance, size=request.size)
    return _best_default(profile, kind, assumed)


def derive_levels(profile: Profile, request: Request, assumed: Assumptions = ASSUMED) -> list[Level]:
    """The caller's levels, or else a grid near `located_default`'s on which the simulated error is least."""
    schedule, steps = request.schedule, request.steps
    if request.is_dictated:
        return request.levels(request.dictated_times, rounded=False)
    levels = _levels_of(located_default(profile, request, assumed), request)
    times = np.array([level.t for level in levels if level.sigma])
    if steps > 1:
        position = np.linspace(0, 1, steps - 1) if steps > 2 else np.ones(1)
        shapes = np.array([np.interp(position, (0, 0.5, 1), knot) for knot in np.eye(3)])
        logs, moves = _inner_logs(levels), np.vstack([np.zeros(3), _MOVES]) @ shapes
        cost = _log_errors(profile, request, logs + moves, [levels[0], levels[-1]], assumed)
        cost += assumed.caution * ((moves - assumed.lift) ** 2).mean(1)
        move = np.average(moves, 0, np.exp((cost.min() - cost) / assumed.softness))
        times[1:steps] = schedule.time(np.exp(logs + move))
    return request.levels(times)


def derive_plan(profile: Profile, request: Request, assumed: Assumptions = ASSUMED) -> Plan:
    """The rows that do best in the simulation, on the levels of `derive_levels`."""
    levels = derive_levels(profile, request, assumed)
    _, unit_rows = _simulate(profile, np.array([[level.angle for level in levels]]), assumed)
    derived = from_unit_rows(levels, [row[0].tolist() for row in unit_rows])
    default = located_default(profile, request, assumed).method.compile(request.schedule, levels)
    share = assumed.hedge * (1 - 1 / max(1.0, request.guidance or profile.guidance or 1.0))

    def hedged(ours: Row, safe: Row) -> Row:
        pairs = itertools.zip_longest((ours.a, *ours.b), (safe.a, *safe.b), fillvalue=0.0)
        a, *b = (x + share * (y - x) for x, y in pairs)
        return Row(DATA, a, tuple(b))

    return Plan(derived.levels, tuple(map(hedged, derived.rows, default.rows, strict=True)))


def from_unit_rows(levels: Sequence[Level], rows: Sequence[Sequence[float]]) -> Plan:
    """Each row holds the weight of the unit state, and then of each x0, newest first."""
    scaled = (
        Row(DATA, row[0] * end.norm / start.norm, tuple(b * end.norm for b in row[1:]))
        for row, start, end in zip(rows, levels, levels[1:], strict=False)
    )
    return Plan(tuple(levels), tuple(scaled))
