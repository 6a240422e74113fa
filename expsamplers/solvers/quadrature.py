"""φ-functions and exponentially weighted interpolation."""

import math
from collections.abc import Sequence

from numpy.polynomial.legendre import leggauss

GAUSS_POINTS = [(float(x + 1) / 2, float(w) / 2) for x, w in zip(*leggauss(6), strict=True)]
"""Gauss–Legendre nodes and weights on [0, 1]."""


def phi_functions(z: float, count: int) -> list[float]:
    """φ_1(z), …, φ_count(z), where φ_k(z) = Σ_j z^j / (j + k)!."""
    if abs(z) > 0.5:
        values = [math.expm1(z) / z]
        for k in range(1, count):
            values.append((values[-1] - 1 / math.factorial(k)) / z)
        return values
    # Near zero that recurrence cancels. Run it downwards instead, where it is Horner's rule for the series.
    values, tail = [], 1.0
    for k in range(count + 14, 0, -1):
        tail = 1 + z * tail / (k + 1)
        if k <= count:
            values.append(tail / math.factorial(k))
    return values[::-1]


def lagrange_weights(nodes: Sequence[float], moments: Sequence[float]) -> list[float]:
    """Weights w such that Σ w_j·P(nodes_j) = E[P(u)] for polynomials P of degree < len(nodes), given E[u^k]."""
    weights = []
    for j, node in enumerate(nodes):
        # Multiplying by one factor of the basis polynomial maps the moments E[u^k] to E[u^k·factor].
        weighted = moments[: len(nodes)]
        for other in (*nodes[:j], *nodes[j + 1 :]):
            weighted = [(weighted[k + 1] - other * weighted[k]) / (node - other) for k in range(len(weighted) - 1)]
        weights.append(weighted[0])
    return weights


def mean_weights(nodes: Sequence[float], start: float, end: float, rate: float) -> list[float]:
    """Weights that average the interpolant through `nodes` from `start` to `end`, with density ∝ e^(rate·u)."""
    h, count = end - start, len(nodes)
    phi = phi_functions(-rate * h, count)
    moments = [math.factorial(k) * h**k * phi[k] / phi[0] for k in range(count)]
    return lagrange_weights([node - start for node in nodes], moments)
