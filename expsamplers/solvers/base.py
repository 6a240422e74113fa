"""What all methods share: their description, and the ends of a run, where λ is infinite."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from expsamplers.core.levels import DATA, NOISE, VELOCITY, Form, Level
from expsamplers.core.plan import Plan, Row
from expsamplers.core.schedules import Array, Schedule
from expsamplers.solvers.updates import advance, ode

_LONGEST_STEP = 2.5  # times the one before; smooth grids stay below it, and Align Your Steps reaches 2.1
_LONGEST_LAST_STEP = 5.0  # the same for a step to σ = 0, in the form's own clock; 50 Karras steps stay below it


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A compiler from levels to a plan.

    Attributes:
        order: Order of convergence in the number of model calls; for a stochastic method, of the mean and variance.
        paper: The method's source.
        form: The variable that is extrapolated; None for the schedule's own (ε, or a flow's velocity).
        kept: The share of the state's noise that survives a step from one level to another.
        reaches_clean: Whether it can extrapolate to σ = 0, where λ is infinite. If not, that step is first order.
    """

    order: int
    paper: str
    form: Form | None = DATA
    kept: Callable[[Level, Level], float] = ode
    reaches_clean: bool = False
    has_stages: ClassVar[bool] = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "__doc__", f"Order {self.order}. {self.paper}.")

    @property
    def stochastic(self) -> bool:
        """Whether the method draws noise."""
        return self.kept is not ode

    @abstractmethod
    def rows(self, schedule: Schedule, levels: Sequence[Level]) -> Iterator[Row]:
        """One row for each pair of neighbouring levels. The method can interpolate on all of them."""

    def place(self, schedule: Schedule, times: Array) -> Array:
        """Move a named grid's times to where this method wants its calls. The first and last stay."""
        return times

    def with_stages(self, schedule: Schedule, times: Array, last: float | None) -> Array:
        """The time of every call, if a whole step begins at each of `times`. The run ends at `last`, or at σ = 0."""
        return times

    def step_starts(self, schedule: Schedule, levels: Sequence[Level]) -> list[int]:
        """The index of each level at which a whole step begins, and then of the last."""
        return list(range(len(levels)))

    @property
    def looks_back(self) -> bool:
        """Whether a step uses the predictions of earlier steps."""
        return False

    def compile(self, schedule: Schedule, levels: Sequence[Level]) -> Plan:
        """The plan that calls the model at each level but the last."""
        first, last = self.regular_span(schedule, levels)
        rows = [self.first_order(levels[0], levels[1])] if first else []
        if last > first:
            rows += self.rows(schedule, levels[first : last + 1])
        if len(rows) < len(levels) - 1:
            rows.append(self.first_order(levels[-2], levels[-1]))
        return Plan(tuple(levels), tuple(rows))

    def variable(self, schedule: Schedule) -> Form:
        return self.form or schedule.straight_form

    def regular_span(self, schedule: Schedule, levels: Sequence[Level]) -> tuple[int, int]:
        """The first and the last index of the levels that `rows` gets."""
        return int(self.is_singular(schedule, levels[0])), len(levels) - 1 - self.is_singular(schedule, levels[-1])

    def is_singular(self, schedule: Schedule, level: Level) -> bool:
        """Whether a level must stay out of interpolation. Only a flow's velocity is regular at α = 0."""
        form = self.variable(schedule)
        # A stage's change in ε is multiplied by the σ/α that the step began at: 20,000 on top of the cosine schedule.
        if self.has_stages and form == NOISE and level.ratio > 1000:
            return True
        return (level.sigma == 0 and not self.reaches_clean) or (level.is_pure_noise and form != VELOCITY)

    def may_extrapolate(self, form: Form, earlier: Level, start: Level, end: Level) -> bool:
        """Whether the step is not far longer in λ than the one before it, as the last is on a grid even in t.

        x0 levels off as the noise vanishes, so a line through it then overshoots, and magnifies any fresh noise.
        The other forms weigh their predictions by the change in σ, which is small there. But a polynomial through
        close nodes still magnifies their rounding on the way to σ = 0.
        """
        if form == DATA:
            return abs(end.log_snr - start.log_snr) <= _LONGEST_STEP * abs(start.log_snr - earlier.log_snr)
        if end.sigma > 0:
            return True
        before, now, after = map(form.clock, (earlier, start, end))
        return abs(after - now) <= _LONGEST_LAST_STEP * abs(now - before)

    def first_order(self, start: Level, end: Level) -> Row:
        """The first-order step in the data form, which is finite between any two levels."""
        kept = self.kept(start, end) if end.sigma else 1.0
        return advance(DATA, start, end, [0], [1.0], kept).row(DATA, 0)
