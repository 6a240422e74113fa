"""The default family: Adams methods that give up a little accuracy to stay stable under guidance.

Guidance makes the ODE stiff at high noise, where extrapolation then sets off an oscillation from step
to step. Two things hold it down. Long steps trust the slope and the corrector less. And the second
difference, which is small for a smooth x0 and large for an oscillating one, gets a negative weight.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from expsamplers.core.levels import Form, Level
from expsamplers.solvers.multistep import Multistep
from expsamplers.solvers.quadrature import GAUSS_POINTS, lagrange_weights

# x0 levels off as the noise vanishes, so the last step follows a slope only this far, in lengths of the step before.
# A grid that is even in t ends on levels 2σ and σ, where the right reach for an x0 that is quadratic in σ is a third.
_LONGEST_REACH, _EVEN_REACH = 0.7, 1 / 3
_EVEN_END = 2 / 3  # in σ/α, the last step of such a grid is over this share of the one before, and ours is shorter


def _add(weights: Sequence[float], share: float, higher: Sequence[float], lower: Sequence[float]) -> list[float]:
    return [w + share * (high - low) for w, high, low in zip_longest(weights, higher, lower, fillvalue=0.0)]


def _trust(relative_step: float) -> float:
    return 1 / (1 + relative_step**2.5)


@dataclass(frozen=True)
class Damping:
    """An average of x0 over a step. x0 is interpolated in log(σ/α + `offset`), which is finite at σ = 0.

    Attributes:
        lowest: The least σ/α that the model knows. The step to σ = 0 extrapolates x0 to there, and no further.
        last_reach: The σ/α from which that step trusts the slope by half.
        slope_length, slope_power: How long a step the slope is trusted over; see `_reach`.
        corrector_length, corrector_power: The same for the corrector. A length of 0 leaves it out.
        second_low, second_high: The share of the second difference at low noise and at high. Adams–Bashforth has 1.
        unit: The size of the data, in which the constants above count σ/α.
    """

    offset: float
    lowest: float
    last_reach: float
    slope_length: float
    slope_power: float
    corrector_length: float = 0.0
    corrector_power: float = 0.0
    second_low: float = 0.0
    second_high: float = 0.0
    unit: float = 1.0

    @property
    def nodes(self) -> int:
        return 3 if self.second_low or self.second_high else 2

    def __call__(self, form: Form, nodes: Sequence[Level], start: Level, end: Level) -> Sequence[float]:
        if end.sigma == 0:
            positions = self._positions(nodes, start)
            target = self._position(min(self.lowest, start.ratio)) - self._position(start.ratio)
            if len(nodes) > 1:
                is_even = start.ratio - self.lowest > _EVEN_END * (nodes[1].ratio - start.ratio)
                target = max(target, -(_EVEN_REACH if is_even else _LONGEST_REACH) * abs(positions[1]))
            return self._damp([1.0, target], positions, [_trust(start.ratio / self.unit / self.last_reach)])
        # The data form integrates x0 against α/σ.
        ratios = [(1 / ((1 - x) / start.ratio + x / end.ratio), weight) for x, weight in GAUSS_POINTS]
        return self.mean_over(ratios, nodes, start, end)

    def mean_over(
        self, ratios: Sequence[tuple[float, float]], nodes: Sequence[Level], start: Level, end: Level
    ) -> list[float]:
        """The nodes' weights for the mean over these weighted values of σ/α, which lie in the step.

        A corrector's first node is `end`.
        """
        is_corrector = nodes[0] != start
        positions, origin = self._positions(nodes[1:] if is_corrector else nodes, start), self._position(start.ratio)
        moments = [sum(w * (self._position(ratio) - origin) ** k for ratio, w in ratios) for k in range(3)]
        high = 1 / (1 + (start.ratio / self.unit) ** -1.5)
        shares = [
            self._reach(self.slope_length, self.slope_power, start, end),
            self.second_low + high * (self.second_high - self.second_low),
        ]
        predicted = self._damp(moments, positions, shares)
        if not is_corrector:
            return predicted
        corrected = lagrange_weights([self._position(end.ratio) - origin, *positions[:2]], moments)
        share = self._reach(self.corrector_length, self.corrector_power, start, end)
        return _add([0.0, *predicted], share, corrected, [0.0, *predicted])

    def _positions(self, nodes: Sequence[Level], start: Level) -> list[float]:
        return [self._position(node.ratio) - self._position(start.ratio) for node in nodes]

    def _position(self, ratio: float) -> float:
        return math.log(ratio / self.unit + self.offset)

    def _reach(self, length: float, power: float, start: Level, end: Level) -> float:
        """A term's share: a half on a step of `length` in λ at σ/α = 1. Elsewhere that is divided by (σ/α)^`power`."""
        h = min(abs(end.log_snr - start.log_snr), 4.0)
        return _trust(h / length * min(max(end.ratio / self.unit, 0.05), 30.0) ** power)

    @staticmethod
    def _damp(moments: list[float], positions: list[float], shares: Sequence[float]) -> list[float]:
        """The newest prediction, plus a share of what each further node adds to the mean."""
        weights = lower = [1.0] + [0.0] * (len(positions) - 1)
        for count, share in zip(range(2, len(positions) + 1), shares, strict=False):
            higher = lagrange_weights(positions[:count], moments)
            weights, lower = _add(weights, share, higher, lower), higher
        return weights


class DampedAdams(Multistep):
    """A multistep method on x0 whose mean over a step weighs each difference ∇ᵏ by a share θ_k:

        m̄ = m_n + θ₁·∇¹ + θ₂·∇²,    θ₁ = 1 / (1 + (h/h₁)^2.5)

    Adams–Bashforth has every θ = 1. The last step, to σ = 0, extrapolates too.
    """

    def may_extrapolate(self, form: Form, earlier: Level, start: Level, end: Level) -> bool:
        return True  # a long step has its shares, and a variable that is bounded at σ = 0


def damped_adams(damping: Damping) -> DampedAdams:
    corrector = damping.corrector_length > 0
    paper = "The default sampler; see docs/method.md"
    return DampedAdams(
        order=2 + corrector, paper=paper, nodes=damping.nodes, average=damping, corrector=corrector, reaches_clean=True
    )
