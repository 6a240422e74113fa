"""One latent under a forecast. Rows are applied in float32 or better, and no value is read from the device."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from expsamplers.core.host_run import HostRun
from expsamplers.core.levels import DATA
from expsamplers.forecasting import habits
from expsamplers.forecasting.plan import UNTOUCHED, ForecastRow
from expsamplers.runtime.thresholding import Threshold
from expsamplers.solvers.default import HIGH_TOP
from expsamplers.solvers.fitted_forecast import MOST_PREDICTIONS

type Observer = Callable[[int, Tensor, Tensor], None]
"""Is shown the index of each real call, its state, and the predicted x0."""


class Track:
    """It holds the latest real predictions, in tensors of its own, so the caller may change or reuse theirs.

    Args:
        threshold: What the sampler does to each x0. Only what it keeps is worth forecasting.

    Attributes:
        miss: For each sample, the sum over the real calls of the correction's RMS, in units of the clean picture.
    """

    def __init__(self, run: HostRun, threshold: Threshold | None = None, observer: Observer | None = None) -> None:
        self.run, self._threshold, self._observer = run, threshold, observer
        self._history: list[Tensor] = []
        self._called_state: Tensor | None = None
        self._variance: Tensor | None = None
        self._excess: Tensor | None = None
        self._dtype = torch.float32
        self.miss = torch.zeros(0)
        self.follow(iter(()), 0)

    def follow(self, rows: Iterator[ForecastRow], depth: int = MOST_PREDICTIONS, keeps_state: bool = False) -> None:
        """Take these rows from now on. After the last, outputs pass as they are."""
        self._rows, self._depth, self._keeps_state = rows, depth, keeps_state

    def advance(self, call: int, x: Tensor, output: Tensor | None) -> Tensor:
        """The output to give the sampler at the state `x`: the model's `output`, corrected, or a forecast for None."""
        self.row = row = next(self._rows, UNTOUCHED)
        if not call:
            self.miss = x.new_zeros(x.shape[:1], dtype=torch.float32)
        if output is None:
            return self._with_variance(self._forecast(call, _widened(x), row))
        if not (self._depth or self._observer):
            return output
        has_variance = x.ndim > 1 and output.shape[1] == 2 * x.shape[1]
        mean, variance = output.chunk(2, 1) if has_variance else (output, None)
        self._dtype, self._variance = output.dtype, None if variance is None else variance.clone()
        corrected = self._corrected(call, _widened(x), mean, row)
        return output if corrected is None else self._with_variance(corrected)

    def _forecast(self, call: int, x: Tensor, row: ForecastRow) -> Tensor:
        of_x, of_x0 = DATA.convert(self.run.forms[call], self.run.levels[call])
        if self._threshold:
            x0 = self._threshold(self._sum(call, x, row, 1.0))
            if self._excess is not None:
                # DDIM takes the excess off the sample at each step, and x0 follows by a Wiener filter's share.
                # Above HIGH_TOP the excess is an ε model's error, divided by a tiny α, and does not last.
                ratio = self.run.levels[call].ratio
                share = 0.0 if ratio > HIGH_TOP else 1 / (1 + habits.HABITS.excess_variance / ratio**2)
                self._excess = share * self._excess
                x0 = x0 + self._excess
            return x0.mul_(of_x0).add_(x, alpha=of_x)
        return self._sum(call, x, row, of_x0, of_x)

    def _corrected(self, call: int, x: Tensor, output: Tensor, row: ForecastRow) -> Tensor | None:
        level = self.run.levels[call]
        of_x, of_output = self.run.forms[call].convert(DATA, level)
        raw = (x * of_x).add_(output, alpha=of_output)
        x0 = self._threshold(raw) if self._threshold else raw
        if self._threshold and self.run.clamp != math.inf:
            self._excess = raw - x0
        if self._observer:
            self._observer(call, x, x0)
        self._history = [x0, *self._history][: self._depth]
        corrected = None
        if row != UNTOUCHED:
            change = self._sum(call, x, row._replace(weights=(row.weights[0] - 1, *row.weights[1:])), 1.0)
            if self._threshold and self.run.clamp != math.inf:
                # DDIM takes what it clips off the sample, so a value that is clipped must reach it as it is.
                change = self._threshold(change.add_(x0)).sub_(x0).mul_(raw == x0)
            norms = torch.linalg.vector_norm(change.reshape(len(x), -1), dim=1).detach()
            self.miss = self.miss.add(norms, alpha=self._miss_weight(call) / math.sqrt(x[0].numel()))
            corrected = change.div_(of_output).add_(output)
        if self._keeps_state:
            self._called_state = x / level.norm
        return corrected

    def _miss_weight(self, call: int) -> float:
        """A change of x0 moves the next state by the pivot, and that state holds the picture times α."""
        return abs(self.run.measured.pivots[call]) / max(self.run.levels[call + 1].alpha, 1e-3)

    def _sum(self, call: int, x: Tensor, row: ForecastRow, factor: float, of_x: float = 0.0) -> Tensor:
        """factor·(the row's x0) + of_x·x, with one pass over each operand."""
        total = self._history[0] * (factor * row.weights[0])
        for weight, prediction in zip(row.weights[1:], self._history[1:], strict=False):
            total.add_(prediction, alpha=factor * weight)
        if of_x := of_x + factor * row.of_state / self.run.levels[call].norm:
            total.add_(x, alpha=of_x)
        if row.of_called_state and self._called_state is not None:
            total.add_(self._called_state, alpha=factor * row.of_called_state)
        return total

    def _with_variance(self, mean: Tensor) -> Tensor:
        """A learned variance is held."""
        mean = mean.to(self._dtype)
        return mean if self._variance is None else torch.cat([mean, self._variance], 1)


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype.itemsize >= 4 else x.float()
