"""Forecast plans: for each call of the user's own sampler, whether the model runs, and what the sampler is given."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class ForecastRow(NamedTuple):
    """The x0 that the sampler is given: Σ weights[j]·m_j + of_state·x + of_called_state·x′.

    m_0 is the latest x0 that the model really predicted, which is this call's if `is_real`, and m_1 the one before.
    x is the present state and x′ the state at the real call before, both at unit scale.
    """

    is_real: bool = True
    weights: tuple[float, ...] = (1.0,)
    of_state: float = 0.0
    of_called_state: float = 0.0


UNTOUCHED = ForecastRow()


@dataclass(frozen=True, eq=False)
class ForecastPlan:
    """Row i belongs to the sampler's call i. `reason` and `unused_calibration` are as for a `Plan`.

    Attributes:
        step_numbers: The step that each row belongs to, as the host's callbacks count.
        miss: Once the plan has run, a number for each picture. Greater means further from the user's own.
    """

    rows: tuple[ForecastRow, ...]
    step_numbers: tuple[int, ...]
    reason: str
    unused_calibration: str | None = None
    miss: tuple[float, ...] = ()

    @cached_property
    def real_rows(self) -> tuple[int, ...]:
        return tuple(index for index, row in enumerate(self.rows) if row.is_real)

    @property
    def calls(self) -> tuple[int, ...]:
        """The steps at which the model runs."""
        return tuple(self.step_numbers[index] for index in self.real_rows)

    @cached_property
    def depth(self) -> int:
        """How many predictions must be kept at once."""
        return max((len(row.weights) for row in self.rows if row != UNTOUCHED), default=0)
