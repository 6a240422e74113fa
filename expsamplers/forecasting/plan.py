"""Forecast plans: for each step of the user's own sampler, whether the model runs, and what stands in if not."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from expsamplers.core.levels import Level


class Sum(NamedTuple):
    """a·x + Σ b_j·m_j, where m_0 is the latest x0 that the model really predicted, and m_1 the one before."""

    a: float
    b: tuple[float, ...]


class ForecastRow(NamedTuple):
    """One of the sampler's steps.

    Attributes:
        forecast: x0, if the model does not run.
        correction: If it does: what the forecasts since the last call missed, as a change to this step's sample.
        carried: The factor by which such a change reaches the step's result.
    """

    forecast: Sum | None = None
    correction: Sum | None = None
    carried: float = 1.0


@dataclass(frozen=True, eq=False)
class ForecastPlan:
    """Row i belongs to the step from `levels[i]`. `reason` and `unused_calibration` are as for a `Plan`."""

    levels: tuple[Level, ...]
    rows: tuple[ForecastRow, ...]
    reason: str
    unused_calibration: str | None = None

    @cached_property
    def calls(self) -> tuple[int, ...]:
        """The steps at which the model runs."""
        return tuple(step for step, row in enumerate(self.rows) if row.forecast is None)

    @cached_property
    def depth(self) -> int:
        """How many predictions must be kept at once."""
        sums = (each for row in self.rows for each in (row.forecast, row.correction) if each)
        return max((len(each.b) for each in sums), default=0)
