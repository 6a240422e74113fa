"""The method and grid used when the caller names none.

`scripts/tune_default.py` writes their constants to `tunings.json`. Each kind of schedule has four sets: for a small
latent and a large one, each without guidance and with much. A run's constants are interpolated between those.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from importlib import resources
from typing import NamedTuple

import numpy as np

from expsamplers.core.schedules import Array, DiscreteVP, FlowMatching, Schedule
from expsamplers.solvers.damped import Damping, damped_adams
from expsamplers.solvers.methods import Method

STIFF_GUIDANCE = 7.5
HIGH_TOP = 40.0  # in σ/α; a state up there holds next to nothing of a small picture
SMALL_LATENT, LARGE_LATENT = 3 * 32 * 32, 4 * 128 * 128  # in values for one sample
_LARGEST_LATENT = 16 * 21 * 60 * 104  # Wan's, which is the largest with a published grid
_ASSUMED_GUIDANCE = 4.0  # where the scale is not known: between the two that are tuned
_USUAL_SHIFT = 3.0
_WEAK_LEAN = 0.25  # the share by which a grid follows a shift that says little about the picture

# Upwards it is the data form that forgets its errors: half the round-trip error of the noise form, or less.
INVERSION_METHOD = "dpmpp_2m"

Corners = Mapping[str, Mapping[str, Mapping[str, float]]]
"""Constants by "small" or "large", then by "unguided" or "guided", then by name."""

TUNINGS: dict[str, Corners] = json.loads(resources.files(__package__).joinpath("tunings.json").read_bytes())


@dataclass(frozen=True)
class Spacing:
    """A grid of equal quantiles of a density in log(σ/α), which is a mixture of two logistic densities.

    Noise is white and a picture is smooth, so the layout of a large picture shows through the noise early. One
    density lies where that is decided. The other stays where detail is, and so keeps calls at low noise.

    Attributes:
        centre, width: Of the density for detail.
        layout_centre, layout_width, layout_share: Of the density for the layout.
        last_of_ten: σ/α at the last call of a 10-call run.
        last_power: That level falls as the number of calls to this power.
        first_over_second: The most that the first call's σ/α may be of the second's, or 0 for no limit.
    """

    centre: float
    width: float
    layout_centre: float
    layout_width: float
    layout_share: float
    last_of_ten: float
    last_power: float
    first_over_second: float

    def __call__(self, schedule: Schedule, count: int) -> Array:
        top, lowest = schedule.levels([schedule.t_max, schedule.t_lowest])
        bottom = max(lowest.ratio, min(self.last_of_ten * (10 / count) ** self.last_power, top.ratio / 2))
        logs = np.linspace(math.log(bottom), math.log(min(top.ratio, 1e12)), 400)
        masses = self._mass_below(logs)
        wanted = np.linspace(masses[-1], masses[0], count)[1:]
        # The log odds are linear for one logistic density, and nearly so for two.
        ratios = np.exp(np.interp(_log_odds(wanted), _log_odds(masses), logs))
        times = np.array([schedule.t_max, *schedule.time(ratios)])

        if isinstance(schedule, DiscreteVP) and top.ratio > 1000 and not top.is_pure_noise:
            # The cosine schedule's last entry multiplies an ε model's error by 20,000, so begin just below it.
            start = max(200.0, 2 * ratios[0]) if count > 1 else 200.0
            times[0] = schedule.time(np.array(min(start, top.ratio)))
        if self.first_over_second and count > 1:
            # x0 divides an ε model's error by α, so a prediction from far above the second level is mostly that error.
            highest = max(HIGH_TOP, self.first_over_second * ratios[0])
            times[0] = min(times[0], schedule.time(np.array(highest)))
        return times

    def scaled(self, scale: float) -> Spacing:
        """The grid for data that are `scale` times as large."""
        lift = math.log(scale)
        return replace(
            self,
            centre=self.centre + lift,
            layout_centre=self.layout_centre + lift,
            last_of_ten=self.last_of_ten * scale,
        )

    def _mass_below(self, logs: Array) -> Array:
        detail = 1 / (1 + np.exp((self.centre - logs) / self.width))
        layout = 1 / (1 + np.exp((self.layout_centre - logs) / self.layout_width))
        return detail + self.layout_share * (layout - detail)


def _log_odds(mass: Array) -> Array:
    return np.log(mass / np.maximum(1 - mass, 1e-300))


class Default(NamedTuple):
    """The default sampler for one run."""

    grid: Spacing
    damping: Damping

    @property
    def method(self) -> Method:
        return damped_adams(self.damping)


def kind_of(schedule: Schedule) -> str:
    """Only the top noise level decides which constants apply."""
    top = schedule.level(schedule.t_max)
    return "pure_noise_top" if top.is_pure_noise else "low_top" if top.ratio < HIGH_TOP else "high_top"


def _share(value: float, low: float, high: float) -> float:
    """How far the logarithm of `value` lies from that of `low` to that of `high`, from 0 to 1."""
    return math.log(min(max(value, low), high) / low, high / low)


def _between(low: Mapping[str, float], high: Mapping[str, float], share: float) -> dict[str, float]:
    return {name: value + share * (high[name] - value) for name, value in low.items()}


def default_for(
    schedule: Schedule, guidance: float | None, size: int | None, scale: float = 1.0, corners: Corners | None = None
) -> Default:
    """`size` counts the values of one sample, and `scale` is how large the data are against the usual latents.

    A latent of unknown size is taken to be small.
    """
    corners, size = corners or TUNINGS[kind_of(schedule)], size or SMALL_LATENT
    stiffness = _share(_ASSUMED_GUIDANCE if guidance is None else guidance, 1.0, STIFF_GUIDANCE)
    largeness = _share(size, SMALL_LATENT, LARGE_LATENT)
    small, large = (_between(corners[key]["unguided"], corners[key]["guided"], stiffness) for key in ("small", "large"))
    constants = _between(small, large, largeness)

    constants["layout_centre"] += constants.pop("layout_growth") * _share(size, LARGE_LATENT, _LARGEST_LATENT)
    if isinstance(schedule, FlowMatching):
        # A high shift says that the layout is decided early. A large latent has said so already.
        lean = math.log(schedule.shift / _USUAL_SHIFT)
        followed = _WEAK_LEAN if lean < 0 else 1 + largeness * (_WEAK_LEAN - 1)
        constants["centre"] += followed * lean
        constants["layout_centre"] += followed * lean
    grid = Spacing(*(constants.pop(each.name) for each in fields(Spacing)))
    damping = Damping(lowest=schedule.level(schedule.t_min).ratio, unit=scale, **constants)
    return Default(grid.scaled(scale), damping)
