"""The default forecast's rows.

Let e_j be our best estimate of the model's x0 at call j, and u_j what the sampler was given there. A skipped call's
estimate is first extrapolated. After the next real call it can be interpolated, which is better, but the sampler has
moved on by then. So each row also carries what the earlier ones still owe:

    u_k = e_k + Σ_{j<k} B[k, j]·(e_j − u_j) / B[k, k]

B is the sampler's own matrix (see `Stepping`). Its next state is then just what it would be, had it been given the
present estimates all along. That holds for a sampler of any order, and needs no access to its state.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from expsamplers.core.host_run import HostRun
from expsamplers.core.levels import Level
from expsamplers.core.schedules import Array
from expsamplers.forecasting.plan import ForecastRow
from expsamplers.solvers.damped import Damping
from expsamplers.solvers.fitted_forecast import MOST_PREDICTIONS

_OFF_AXIS = 1e3  # in σ/α: a prediction from this high up has no place on the interpolant's logarithmic axis
_NEGLIGIBLE = 1e-4
_MOST_OWED = 100.0  # in units of one prediction; what a tiny pivot would make more of that waits for a later row


def default_rows(run: HostRun, calls: Sequence[int], damping: Damping, depth: int) -> Iterator[ForecastRow]:
    """A row for each of the sampler's calls from `calls[0]` on. An estimate draws on up to `depth` predictions.

    Estimates are held as weights on the real predictions, with one column for each of `calls`.
    """
    matrix, first = run.measured.weights, calls[0]
    owed = np.zeros((run.calls, len(calls)))  # e_j − u_j
    estimates = np.zeros_like(owed)
    for made, (call, following) in enumerate(zip(calls, [*calls[1:], run.calls], strict=True), 1):
        columns = _nodes(run, calls, made - 1, depth)
        nodes = [run.levels[calls[column]] for column in columns]
        start, end = run.levels[call], run.levels[min(following, run.calls - 1)]
        for index in range(call, following):
            if index == call or not nodes:
                estimates[index, made - 1] = 1
            else:
                estimates[index, columns] = damping.mean_over([(run.levels[index].ratio, 1.0)], nodes, start, end)
            debt = matrix[index, first:index] @ owed[first:index, :made]
            given = _shortened(estimates[index, :made] + _divided(debt, matrix[index, index]))
            owed[index] = estimates[index]
            owed[index, made - len(given) : made] -= given
            yield ForecastRow(index == call, tuple(given[::-1].tolist()))
        if following < run.calls and following not in run.breaks and end.ratio < start.ratio:
            for index in range(call + 1, following):
                owed[index] -= estimates[index]
                owed[index, [made, *(columns or [made - 1])]] += _revised(run.levels[index], nodes, start, end, damping)


def _nodes(run: HostRun, calls: Sequence[int], newest: int, depth: int) -> list[int]:
    """The latest real calls at distinct levels, newest first, as indices into `calls`. None lies before a break."""
    since = max((0, *run.breaks[: bisect_right(run.breaks, calls[newest])]))
    columns, ratio = list[int](), 0.0
    for column in range(newest, -1, -1):
        level = run.levels[calls[column]]
        if calls[column] < since or level.ratio > _OFF_AXIS or len(columns) == depth:
            break
        if level.ratio > 1.001 * ratio:
            columns.append(column)
            ratio = level.ratio
    return columns


def _revised(level: Level, nodes: list[Level], start: Level, end: Level, damping: Damping) -> list[float]:
    """The weights of the new prediction at `end` and of the `nodes`, for x0 at a level in between."""
    if nodes:
        return damping.mean_over([(level.ratio, 1.0)], [end, *nodes], start, end)
    share = (1 / level.ratio - 1 / start.ratio) / (1 / end.ratio - 1 / start.ratio)  # up there, x0 is linear in α/σ
    return [share, 1 - share]


def _divided(debt: Array, pivot: float) -> Array:
    """What a prediction of that weight must change by, to move the next state by `debt`."""
    if abs(pivot) < 1e-9:
        return np.zeros_like(debt)
    return debt / (np.sign(pivot) * max(abs(pivot), np.abs(debt).max(initial=0) / _MOST_OWED))


def _shortened(weights: Array) -> Array:
    """The newest few weights. The oldest of them takes over the others, so that a constant x0 stays exact."""
    oldest = max(len(weights) - MOST_PREDICTIONS, int(np.argmax(np.abs(weights) > _NEGLIGIBLE)))
    kept = weights[oldest:].copy()
    kept[0] = 1 - kept[1:].sum()
    return kept
