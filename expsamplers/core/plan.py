"""Plans: one frozen row of coefficients per model call."""

import math
from dataclasses import dataclass
from functools import cached_property

from expsamplers.core.levels import Form, Level


@dataclass(frozen=True, slots=True)
class Row:
    """Store the model's prediction as the variable `form`, then set x ← a·x + Σ b_j·m_j + c·z.

    m_0 is the prediction just stored, m_1 the one before it, and so on. z is fresh unit noise.
    """

    form: Form
    a: float
    b: tuple[float, ...]
    c: float = 0.0


@dataclass(frozen=True, eq=False)
class Plan:
    """Row i takes a state at `levels[i]`, where the model was called, to one at `levels[i + 1]`.

    `reason` says, in a sentence, what kind of plan this is and why it was chosen. If a calibration was given and
    does not serve the request, `unused_calibration` says why.
    """

    levels: tuple[Level, ...]
    rows: tuple[Row, ...]
    reason: str = ""
    unused_calibration: str | None = None

    def __post_init__(self) -> None:
        if not self.rows or len(self.levels) != len(self.rows) + 1:
            raise ValueError(f"{len(self.rows)} rows cannot join {len(self.levels)} levels")
        for index, (level, row) in enumerate(zip(self.levels, self.rows, strict=False)):
            if not level.sigma > 0:
                raise ValueError(f"row {index} calls the model at σ = 0")
            if not 1 <= len(row.b) <= index + 1:
                raise ValueError(f"row {index} weighs {len(row.b)} predictions, but {index + 1} exist by then")
            if not all(map(math.isfinite, (row.a, row.c, *row.b))):
                raise ValueError(f"row {index} has a coefficient that is not finite")

    @cached_property
    def depth(self) -> int:
        """How many predictions must be kept at once."""
        return max(len(row.b) for row in self.rows)
