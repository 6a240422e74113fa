"""A noise level, and the forms in which a model can state its prediction there."""

import math
from typing import NamedTuple


class Level(NamedTuple):
    """A noise level, and the time `t` under which the model knows it."""

    t: float
    alpha: float
    sigma: float

    @property
    def ratio(self) -> float:
        """σ/α, the "sigma" of Karras et al."""
        return self.sigma / self.alpha if self.alpha else math.inf

    @property
    def log_snr(self) -> float:
        """λ = log(α/σ)."""
        return -math.log(self.ratio)

    @property
    def angle(self) -> float:
        """atan(σ/α), which is finite at both ends. States of unit length are smooth in it."""
        return math.atan2(self.sigma, self.alpha)

    @property
    def norm(self) -> float:
        """√(α² + σ²): the length of a state, if the data have unit variance."""
        return math.hypot(self.alpha, self.sigma)

    @property
    def is_pure_noise(self) -> bool:
        """Whether α is zero, or so small that dividing by it would leave no float32 digits."""
        return self.alpha < 1e-5 * self.sigma


class Form(NamedTuple):
    """The variable m = p·x0 + q·ε. Model outputs and the predictions that methods store are all of this kind.

    In terms of any such m, the sampling ODE is d(x / scale) = m·d(clock).
    """

    p: float
    q: float

    def scale(self, level: Level) -> float:
        return self.q * level.alpha - self.p * level.sigma

    def clock(self, level: Level) -> float:
        return (self.p * level.alpha + self.q * level.sigma) / ((self.p**2 + self.q**2) * self.scale(level))

    def convert(self, target: Form, level: Level) -> tuple[float, float]:
        """(u, v) such that the target variable is u·x + v·m."""
        scale = self.scale(level)
        return (self.q * target.p - self.p * target.q) / scale, target.scale(level) / scale


DATA, NOISE, VELOCITY = Form(1.0, 0.0), Form(0.0, 1.0), Form(-1.0, 1.0)
