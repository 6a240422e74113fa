"""Noise schedules: t ↔ (α, σ) in x = α·x0 + σ·ε, and what a model's output means."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from expsamplers.core.levels import DATA, NOISE, VELOCITY, Form, Level

Array = NDArray[np.float64]


PREDICTIONS = ("epsilon", "v", "x0", "flow", "reversed_flow", "score")


class Schedule(ABC):
    """A noise schedule. σ/α rises with t, from `t_min` to `t_max`, and would be 0 at `t_clean`."""

    t_min: float
    t_max: float
    t_clean = 0.0
    leading_offset = 0.0  # how far above t_min the `leading` grid ends
    straight_form = NOISE  # the variable that Euler, Heun and Adams methods conventionally integrate

    @abstractmethod
    def alpha_sigma(self, t: Array) -> tuple[Array, Array]:
        """α and σ at each time."""

    @abstractmethod
    def time(self, ratio: Array) -> Array:
        """The time at which σ/α has each value."""

    def levels(self, times: ArrayLike) -> list[Level]:
        """The level at each time."""
        t = np.asarray(times, dtype=np.float64)
        alpha, sigma = self.alpha_sigma(t)
        return list(map(Level, t.tolist(), alpha.tolist(), sigma.tolist(), strict=True))

    def level(self, t: float) -> Level:
        """The level at one time."""
        return self.levels([t])[0]

    @property
    def clean(self) -> Level:
        """The level of a finished sample."""
        return Level(self.t_clean, 1.0, 0.0)

    @property
    def t_lowest(self) -> float:
        """Where a run ends if it does not denoise."""
        return self.t_min

    @property
    def domain(self) -> tuple[float, float]:
        """The times that a caller may name."""
        return self.t_min, self.t_max

    def warp(self, t: Array) -> Array:
        """Where this schedule's model wants evenly spaced times to go."""
        return t

    def model_time(self, t: Any) -> Any:
        """From a level's time to the model's, or back. They differ only for a model that counts from the noise."""
        return t

    @property
    def usual_prediction(self) -> str:
        """What a model is taken to return, unless its user says."""
        return "epsilon"

    def noise_scale(self, level: Level) -> float:
        """What unit noise is multiplied by to start a run at `level`."""
        return 1.0

    def output_form(self, prediction: str, level: Level) -> Form:
        """What the output of a model of this prediction type means at `level`."""
        match prediction:
            case "epsilon":
                return NOISE
            case "x0":
                return DATA
            case "flow":
                return VELOCITY
            case "reversed_flow":
                return Form(1.0, -1.0)
            case "score":
                return Form(0.0, -1 / level.sigma)
            case "v":
                return Form(-level.sigma, level.alpha)
        raise ValueError(f"unknown prediction {prediction!r}; choose from {', '.join(PREDICTIONS)}")

    def check_prediction(self, prediction: str, top: Level) -> None:
        """Refuse a model whose output cannot start a run at `top`."""
        if self.output_form(prediction, top).scale(top) == 0:
            raise ValueError(
                "this schedule starts at zero SNR, where ε equals the input and says nothing about the image: "
                "the model must predict v, x0 or the flow"
            )


def check_schedule(schedule: object) -> None:
    if not isinstance(schedule, Schedule):
        raise TypeError(
            f"schedule must be one of ours, such as DiscreteVP or FlowMatching, not a {type(schedule).__name__}. For a "
            "diffusers scheduler, pass the schedule and the prediction of ExpScheduler.from_config(scheduler.config)"
        )


def _require(condition: bool, schedule: object, rule: str) -> None:
    if not condition:
        raise ValueError(f"{schedule!r} needs {rule}")


def _variance_preserving(ratio: Array) -> tuple[Array, Array]:
    with np.errstate(divide="ignore"):
        return 1 / np.hypot(1, ratio), 1 / np.hypot(1, 1 / ratio)


@dataclass(frozen=True)
class ContinuousVP(Schedule):
    """Variance preserving, with β(t) linear on [0, 1] (Song et al. 2021, arXiv:2011.13456)."""

    beta_min: float = 0.1
    beta_max: float = 20.0
    t_min: float = 1e-3
    t_max = 1.0

    def __post_init__(self) -> None:
        _require(0 < self.beta_min <= self.beta_max < math.inf, self, "0 < beta_min ≤ beta_max")
        _require(0 < self.t_min < 1, self, "0 < t_min < 1")

    def alpha_sigma(self, t: Array) -> tuple[Array, Array]:
        integral = self.beta_min * t + (self.beta_max - self.beta_min) * t**2 / 2
        return np.exp(-integral / 2), np.sqrt(-np.expm1(-integral))

    def time(self, ratio: Array) -> Array:
        integral = np.log1p(ratio**2)
        root = np.sqrt(self.beta_min**2 + 2 * (self.beta_max - self.beta_min) * integral)
        return 2 * integral / (self.beta_min + root)


def named_betas(name: str, start: float, end: float, length: int) -> Array:
    match name:
        case "linear":
            return np.linspace(start, end, length)
        case "scaled_linear":
            return np.linspace(start**0.5, end**0.5, length) ** 2
        case "cosine" | "squaredcos_cap_v2":
            signal = np.cos((np.linspace(0, 1, length + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
            return np.minimum(1 - signal[1:] / signal[:-1], 0.999)
    raise ValueError(f"unknown beta schedule {name!r}; use linear, scaled_linear, cosine or a list of betas")


class DiscreteVP(Schedule):
    """A table of betas at t = 0, 1, … (Ho et al. 2020, arXiv:2006.11239), with log(σ/α) linear in between.

    `zero_terminal_snr` rescales α to end at 0 (Lin et al. 2024, arXiv:2305.08891). log(σ/α) is infinite
    there, so α/σ is linear on that last interval.
    """

    t_min = 0.0
    t_clean = -1.0

    def __init__(self, betas: ArrayLike, zero_terminal_snr: bool = False, leading_offset: float = 0.0) -> None:
        betas = np.asarray(betas, dtype=np.float64)
        if betas.ndim != 1 or len(betas) < 2 or not ((betas > 0).all() and (betas[:-1] < 1).all() and betas[-1] <= 1):
            raise ValueError("betas must be a list of two or more numbers between 0 and 1, and none may be 0")
        alpha = np.sqrt(np.cumprod(1 - betas))
        if zero_terminal_snr:
            alpha = (alpha - alpha[-1]) * alpha[0] / (alpha[0] - alpha[-1])
        self.alphas_cumprod = alpha**2
        self.t_max = len(betas) - 1.0
        self.leading_offset = leading_offset
        self._log_ratios = np.log(1 / alpha[alpha > 0] ** 2 - 1) / 2
        self._times = np.arange(len(self._log_ratios), dtype=np.float64)

    @classmethod
    def named(
        cls,
        name: str = "linear",
        beta_start: float = 1e-4,
        beta_end: float = 0.02,
        length: int = 1000,
        zero_terminal_snr: bool = False,
        leading_offset: float = 0.0,
    ) -> DiscreteVP:
        """The `linear`, `scaled_linear` (Stable Diffusion) or `cosine` (arXiv:2102.09672) table."""
        return cls(named_betas(name, beta_start, beta_end, length), zero_terminal_snr, leading_offset)

    def alpha_sigma(self, t: Array) -> tuple[Array, Array]:
        beyond_finite = np.clip(t - self._times[-1], 0, self.t_max - self._times[-1])
        with np.errstate(divide="ignore"):
            return _variance_preserving(np.exp(np.interp(t, self._times, self._log_ratios)) / (1 - beyond_finite))

    def time(self, ratio: Array) -> Array:
        beyond_finite = np.clip(1 - np.exp(self._log_ratios[-1]) / ratio, 0, self.t_max - self._times[-1])
        return np.interp(np.log(ratio), self._log_ratios, self._times) + beyond_finite


@dataclass(frozen=True)
class EDM(Schedule):
    """Variance exploding: α = 1 and t = σ (Karras et al. 2022, arXiv:2206.00364)."""

    sigma_min: float = 0.002
    sigma_max: float = 80.0

    def __post_init__(self) -> None:
        _require(0 < self.sigma_min < self.sigma_max < math.inf, self, "0 < sigma_min < sigma_max")
        t_min, t_max = self.time(np.array([self.sigma_min, self.sigma_max])).tolist()
        object.__setattr__(self, "t_min", t_min)
        object.__setattr__(self, "t_max", t_max)

    def alpha_sigma(self, t: Array) -> tuple[Array, Array]:
        return np.ones_like(t), t

    def time(self, ratio: Array) -> Array:
        return ratio

    def noise_scale(self, level: Level) -> float:
        return level.sigma


@dataclass(frozen=True)
class PreconditionedEDM(EDM):
    """EDM as its raw network F sees it: the state is scaled by c_in to unit variance, and t = log(σ)/4.

    Following diffusers, F is called `epsilon`, and −F is called `v`.
    """

    sigma_data: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(0 < self.sigma_data < math.inf, self, "sigma_data > 0")
        object.__setattr__(self, "t_clean", self.t_min)

    def alpha_sigma(self, t: Array) -> tuple[Array, Array]:
        ratio = np.exp(4 * t)
        alpha = 1 / np.hypot(ratio, self.sigma_data)
        return alpha, alpha * ratio

    def time(self, ratio: Array) -> Array:
        return np.log(ratio) / 4

    @property
    def clean(self) -> Level:
        return Level(-math.inf, 1.0, 0.0)

    def noise_scale(self, level: Level) -> float:
        return 1.0

    def output_form(self, prediction: str, level: Level) -> Form:
        if prediction not in ("epsilon", "v"):
            return super().output_form(prediction, level)
        sign = 1 if prediction == "epsilon" else -1
        return Form(sign * level.sigma / self.sigma_data, -sign * level.alpha * self.sigma_data)


@dataclass(frozen=True)
class FlowMatching(Schedule):
    """Straight paths: σ = t / t_max and α = 1 − σ (Lipman et al. 2023, arXiv:2210.02747).

    `shift` multiplies σ/α on evenly spaced grids (Esser et al. 2024, arXiv:2403.03206), and `terminal`
    then stretches them so that their last σ has that value. `t_min` is meant before both.

    With `noise_at_zero`, the model takes t = 0 as noise and t = `t_max` as data, and its flow is data − noise.
    Most robot policies and speech models do.
    """

    shift: float = 1.0
    terminal: float | None = None
    t_min: float = 1e-3
    t_max: float = 1.0
    noise_at_zero: bool = False
    straight_form = VELOCITY

    def __post_init__(self) -> None:
        _require(0 < self.shift < math.inf, self, "shift > 0")
        _require(0 < self.t_min < self.t_max < math.inf, self, "0 < t_min < t_max")
        _require(0 <= (self.terminal or 0) < 1, self, "0 ≤ terminal < 1")

    def alpha_sigma(self, t: Array) -> tuple[Array, Array]:
        return (self.t_max - t) / self.t_max, t / self.t_max

    def time(self, ratio: Array) -> Array:
        return self.t_max / (1 + 1 / ratio)

    def model_time(self, t: Any) -> Any:
        return self.t_max - t if self.noise_at_zero else t

    @property
    def usual_prediction(self) -> str:
        return "flow" if self.noise_at_zero else "epsilon"

    def output_form(self, prediction: str, level: Level) -> Form:
        return super().output_form(
            "reversed_flow" if self.noise_at_zero and prediction == "flow" else prediction, level
        )

    @property
    def t_lowest(self) -> float:
        return float(self.warp(np.array([self.t_min]))[0])

    @property
    def domain(self) -> tuple[float, float]:
        return 0.0, self.t_max

    def warp(self, t: Array) -> Array:
        alpha, sigma = self.alpha_sigma(t)
        alpha = alpha / (alpha + self.shift * sigma)
        if self.terminal and alpha[-1] > 0:
            alpha *= (1 - self.terminal) / alpha[-1]
        return self.t_max * (1 - alpha)
