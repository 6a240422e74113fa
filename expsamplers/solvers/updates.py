"""The algebra that methods are written in.

Every update here is one first-order step, with the prediction replaced by a weighted mean of several.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from expsamplers.core.levels import Form, Level
from expsamplers.core.plan import Row


class Update(NamedTuple):
    """The state a·x + Σ b[j]·m_j + c·z, where x is an earlier state and m_j the prediction of call j."""

    a: float
    b: dict[int, float]
    c: float = 0.0

    def after(self, first: Update) -> Update:
        """Apply this update to the result of `first`, whose noise is left out."""
        return Update(self.a * first.a, _sum(self.b, self.a, first.b), self.c)

    def given(self, reached: Update) -> Update:
        """The same state, written in terms of `reached`, which started from the same x.

        This is how stages and correctors do without a saved state, and why edits to the latents survive.
        Any fresh noise in `reached` is a part of this state's, as both follow one Brownian path.
        """
        a = self.a / reached.a
        return Update(a, _sum(self.b, -a, reached.b), math.sqrt(max(0.0, self.c**2 - (a * reached.c) ** 2)))

    def row(self, form: Form, call: int) -> Row:
        """This update, as the row that follows model call `call`."""
        return Row(form, self.a, tuple(self.b.get(j, 0.0) for j in range(call, min(self.b) - 1, -1)), self.c)


def _sum(left: dict[int, float], factor: float, right: dict[int, float]) -> dict[int, float]:
    return {j: left.get(j, 0.0) + factor * right.get(j, 0.0) for j in left.keys() | right.keys()}


def advance(
    form: Form, start: Level, end: Level, calls: Iterable[int], weights: Iterable[float], kept: float = 1.0
) -> Update:
    """From `start` to `end`, exactly, if the variable `form` stayed at the weighted mean of those calls' values.

    The state's noise is multiplied by `kept`, and fresh noise makes up the variance: 1 gives the ODE.
    """
    target = end._replace(sigma=kept * end.sigma)
    scale = form.scale(start)
    gain = (target.sigma * start.alpha - target.alpha * start.sigma) / scale
    b = {j: gain * weight for j, weight in zip(calls, weights, strict=True)}
    return Update(form.scale(target) / scale, b, end.sigma * math.sqrt((1 - kept) * (1 + kept)))


def ode(start: Level, end: Level) -> float:
    """The share of the state's noise that the probability-flow ODE keeps: all of it."""
    return 1.0


def reverse_sde(start: Level, end: Level) -> float:
    """The share of the state's noise that the reverse SDE keeps: e^(−h)."""
    return end.ratio / start.ratio


def ddim_eta(eta: float, start: Level, end: Level) -> float:
    """The share that DDIM keeps at a given η: the ODE's at 0, and the reverse SDE's at 1."""
    return math.sqrt(1 - eta**2 * (1 - reverse_sde(start, end) ** 2))
