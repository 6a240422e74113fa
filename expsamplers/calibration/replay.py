"""Fitting a forecast's rows by going through recorded runs again, side by side, with no model calls.

The sampler is linear, and its fresh noise is the same in every run of a seed. So if it is given u_j in place of the
user's own x0 m_j, its state departs from the user's own by δx_{k+1} = Σ_j B[k, j]·(u_j − m_j). The ideal u_k takes that
back to zero, and each row is the regression of this ideal on what a forecast has at hand. The row is used at once,
so later rows learn to undo its error.
"""

from collections.abc import Sequence

import numpy as np

from expsamplers.calibration.recordings import Recording
from expsamplers.calibration.rows import regress_robustly
from expsamplers.core.host_run import HostRun
from expsamplers.core.schedules import Array
from expsamplers.forecasting.plan import ForecastRow
from expsamplers.solvers.fitted_forecast import MOST_PREDICTIONS

_VALUES = 1 << 15  # of all samples together
_LEAST_VALUES = 256  # of each


RIDGE = 1.0
"""What it costs to move a weight by 1 from the default's, in units of one sample's squared error under the default.

`scripts/tune_forecast.py` chooses the value.
"""


class Replay:
    """The user's `own` runs, and `tried` ones of the same seeds under a forecast, which show how the model responds.

    Each array has the shape (calls, samples, coordinates).
    """

    def __init__(self, run: HostRun, own: Sequence[Recording], tried: Sequence[Recording]) -> None:
        self._run, self._matrix = run, run.measured.weights.astype(np.float32)
        samples = sum(each.states.shape[1] for each in own)
        count = min(max(_LEAST_VALUES, _VALUES // samples), *(each.states.shape[2] for each in own))

        def joined(arrays: list[Array]) -> Array:
            return np.concatenate([each[..., np.arange(count) * each.shape[-1] // count] for each in arrays], axis=1)

        self._states = joined([each.states for each in own])
        self._predictions = joined([each.predictions for each in own])
        self._tried_calls = calls = sorted(set.intersection(*(set(each.calls) for each in tried)))
        self._offsets = joined([each.states[calls] for each in tried]) - self._states[calls]
        self._moves = joined([each.predictions[calls] for each in tried]) - self._predictions[calls]
        self._lengths = (self._offsets**2).sum(-1, keepdims=True) + 1e-30
        slopes = np.median((self._moves * self._offsets).sum(-1, keepdims=True) / self._lengths, axis=(1, 2))
        is_off = np.median(self._lengths, axis=(1, 2)) > 1e-20
        self._slopes = (
            np.interp(range(run.calls), np.array(calls)[is_off], slopes[is_off])
            if is_off.any()
            else np.zeros(run.calls)
        )

    def _response(self, call: int, offset: Array) -> Array:
        """How the model's x0 moves with the state. That is along the offset, by the median slope at this level.

        But along the offset that a sample had in its tried run, x0 moves as it did there (Broyden's update).
        """
        slope = float(self._slopes[call])
        if call not in self._tried_calls:
            return slope * offset
        index = self._tried_calls.index(call)
        share = ((offset * self._offsets[index]).sum(-1, keepdims=True) / self._lengths[index]).clip(-2, 2)
        return share * self._moves[index] + slope * (offset - share * self._offsets[index])

    def fitted(self, rows: Sequence[ForecastRow]) -> tuple[ForecastRow, ...]:
        """Rows with the pattern of calls of the default's `rows`, and shrunk towards them."""
        errors = np.zeros_like(self._predictions)  # u_j − m_j
        offset = called_state = np.zeros_like(errors[0])
        history, taken = list[Array](), []
        for call, row in enumerate(rows):
            state = (self._states[call] + offset) / np.float32(self._run.levels[call].norm)
            if row.is_real:
                history = [self._predictions[call] + self._response(call, offset), *history][:MOST_PREDICTIONS]
            operands = np.stack([state, called_state, *history], axis=1)
            weights = np.pad([row.of_state, row.of_called_state, *row.weights], (0, len(history) - len(row.weights)))
            debt, pivot = np.tensordot(self._matrix[call, :call], errors[:call], 1), self._matrix[call, call]
            if abs(pivot) > 1e-6 and sum(each.is_real for each in rows[: call + 1]) <= call:
                weights = _regression(operands, self._predictions[call] - debt / pivot, weights)
                row = ForecastRow(row.is_real, tuple(weights[2:].tolist()), *weights[:2].tolist())
            errors[call] = weights.astype(np.float32) @ operands - self._predictions[call]
            offset = debt + pivot * errors[call]
            if row.is_real and self._run.measured.noise.any():  # the two states then tell the noise between them
                called_state = state
            taken.append(row)
        return tuple(taken)


def _regression(operands: Array, target: Array, default: Array) -> Array:
    """The default's weights, plus a regression of what those miss."""
    wide = operands.astype(np.float64)
    vectors = np.concatenate([wide, (target - default @ wide)[:, None]], axis=1)
    return default + regress_robustly(vectors @ vectors.transpose(0, 2, 1), RIDGE / len(vectors))
