"""Methods that make one model call a step and extrapolate from earlier calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from expsamplers.core.levels import Level
from expsamplers.core.plan import Row
from expsamplers.core.schedules import Schedule
from expsamplers.solvers.averages import Average, exponential
from expsamplers.solvers.base import Method
from expsamplers.solvers.updates import Update, advance


@dataclass(frozen=True, kw_only=True)
class Multistep(Method):
    """Exponential Adams–Bashforth on the last k = `nodes` predictions, with the weights w of `average`:

        x_{n+1} = a·x_n + g·Σ_{j<k} w_j·m_{n−j} + c·z

    a, g and c are those of the first-order step (`updates.advance`). With `corrector`, each new prediction first
    redoes the step that led to it, with m_n as one more node (Adams–Moulton). That adds an order, and no call.
    """

    nodes: int
    average: Average = exponential
    corrector: bool = False

    @property
    def looks_back(self) -> bool:
        return self.nodes > 1 or self.corrector

    def rows(self, schedule: Schedule, levels: Sequence[Level]) -> Iterator[Row]:
        form = self.variable(schedule)

        def step(n: int, newest: int) -> Update:
            """From level n to n + 1, knowing the predictions up to call `newest`."""
            start, end = levels[n], levels[n + 1]
            nodes = self.nodes if n and self.may_extrapolate(form, levels[n - 1], start, end) else 1
            calls = range(newest, max(n - nodes, -1), -1)
            weights = self.average(form, [levels[j] for j in calls], start, end) if len(calls) > 1 else [1.0]
            return advance(form, start, end, calls, weights, self.kept(start, end))

        predicted: Update | None = None
        for n in range(len(levels) - 1):
            update = prediction = step(n, newest=n)
            if self.corrector and predicted and prediction.a:
                update = prediction.after(step(n - 1, newest=n).given(predicted))
            predicted = prediction
            yield update.row(form, n)
