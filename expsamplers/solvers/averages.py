"""Ways to average the predictions made at `nodes` over a step. Each returns one weight per node."""

import math
from collections.abc import Callable, Sequence

from expsamplers.core.levels import DATA, Form, Level
from expsamplers.solvers.quadrature import GAUSS_POINTS, lagrange_weights, mean_weights

Average = Callable[[Form, Sequence[Level], Level, Level], Sequence[float]]

# In λ. Twenty Karras steps of Stable Diffusion stay below both; scripts/stress.py shows the spread that they bound.
_LONG_NOISY_STEP, _LONG_STEP = 0.53, 1.1


def _in_log_snr(nodes: Sequence[Level], start: Level, end: Level, rate: float) -> list[float]:
    return mean_weights([node.log_snr for node in nodes], start.log_snr, end.log_snr, rate)


def _on_two(nodes: Sequence[Level], start: Level, end: Level, rate: float) -> list[float]:
    return [*_in_log_snr(nodes[:2], start, end, rate), *[0.0] * (len(nodes) - 2)]


def exponential(form: Form, nodes: Sequence[Level], start: Level, end: Level) -> Sequence[float]:
    """Interpolate in λ and integrate exactly, against e^λ in the data form and e^(−λ) in the noise form.

    Over a very long step, following x0 that far overshoots, so such a step takes the midpoint of a line.
    """
    if form == DATA and nodes[0] == start and end.log_snr - start.log_snr > _LONG_STEP:
        return _on_two(nodes, start, end, 0.0)
    return _in_log_snr(nodes, start, end, 1.0 if form == DATA else -1.0)


def exponential_sde(form: Form, nodes: Sequence[Level], start: Level, end: Level) -> Sequence[float]:
    """The same for the reverse SDE, which forgets twice as fast: against e^(2λ).

    These predictions carry fresh noise, which an interpolant magnifies far from its nodes. So a long step, or one
    longer than its nodes span, follows the line through two of them, and only half way, as DPM++ 2M SDE does.
    """
    h = end.log_snr - start.log_snr
    if h > _LONG_NOISY_STEP or (nodes[0] == start and len(nodes) > 2 and h > start.log_snr - nodes[-1].log_snr):
        return _on_two(nodes, start, end, 0.0)
    return _in_log_snr(nodes, start, end, 2.0)


def midpoint(form: Form, nodes: Sequence[Level], start: Level, end: Level) -> Sequence[float]:
    """The plain mean in λ: for two nodes, the value half way."""
    return _in_log_snr(nodes, start, end, 0.0)


def ancestral_midpoint(form: Form, nodes: Sequence[Level], start: Level, end: Level) -> Sequence[float]:
    """An ancestral step goes down by 2h before it adds noise, so its midpoint is `end`."""
    return _in_log_snr(nodes, end, end, 0.0)


def unipc(form: Form, nodes: Sequence[Level], start: Level, end: Level) -> Sequence[float]:
    """UniPC's B(h) = e^h − 1 variant, which comes to the midpoint on two nodes and is exact on more."""
    return (midpoint if len(nodes) == 2 else exponential)(form, nodes, start, end)


def polynomial(form: Form, nodes: Sequence[Level], start: Level, end: Level) -> Sequence[float]:
    """Classical Adams weights in the form's own clock: σ/α for ε, and t for a flow's velocity."""
    return mean_weights([form.clock(node) for node in nodes], form.clock(start), form.clock(end), 0.0)


def equal_steps(form: Form, nodes: Sequence[Level], start: Level, end: Level) -> Sequence[float]:
    """Adams–Bashforth weights as if all steps had the same length."""
    return mean_weights([-age for age in range(len(nodes))], 0.0, 1.0, 0.0)


def _er_log_scaler(ratio: float) -> float:
    """log φ, for ER-SDE's noise scaler φ(ρ) = ρ·(e^(ρ^0.3) + 10)."""
    return math.log(ratio) + ratio**0.3 + math.log1p(10 * math.exp(-(ratio**0.3)))


def er_kept(start: Level, end: Level) -> float:
    """The share of the state's noise that ER-SDE keeps."""
    if start.is_pure_noise:
        return 0.0
    return min(1.0, math.exp(_er_log_scaler(end.ratio) - _er_log_scaler(start.ratio)) * start.ratio / end.ratio)


def extended_reverse(form: Form, nodes: Sequence[Level], start: Level, end: Level) -> Sequence[float]:
    """Interpolate in ρ = σ/α and integrate against d(1/φ), by parts and by Gauss quadrature in log ρ."""
    span, log_end = math.log(end.ratio / start.ratio), _er_log_scaler(end.ratio)
    total = -math.expm1(log_end - _er_log_scaler(start.ratio))
    if total == 0:
        return equal_steps(form, nodes, start, end)
    ratios = [(start.ratio * math.exp(x * span), w * span) for x, w in GAUSS_POINTS]
    masses = [(ratio - start.ratio, w * ratio * math.exp(log_end - _er_log_scaler(ratio))) for ratio, w in ratios]
    moments = [1.0] + [
        ((end.ratio - start.ratio) ** k - k * sum(mass * u ** (k - 1) for u, mass in masses)) / total
        for k in range(1, len(nodes))
    ]
    return lagrange_weights([node.ratio - start.ratio for node in nodes], moments)
