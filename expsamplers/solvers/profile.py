"""A profile: what a model's runs look like, small enough to store, and enough to derive a plan for any request.

It holds unit states, x / √(α² + σ²), as functions of the angle atan(σ/α), so it depends on no schedule.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.interpolate import CubicSpline

from expsamplers.core.schedules import Array
from expsamplers.solvers.default import HIGH_TOP
from expsamplers.solvers.request import Request

_USUAL_DATA = (0.1, 0.75, 3.0)  # RMS: of dim photographs, between pictures and latents, and of strongly guided latents


class Response(NamedTuple):
    """How x0 moves when the state is off its path by δ: by `along`·δ, plus `across`·|δ| in some other direction."""

    angle: float
    along: float
    across: float


def _for_unit_data(angles: Array, data_scale: float) -> tuple[Array, Array]:
    """The angles, and the lengths of unit states, as they are once the data are divided by their scale."""
    signal, noise = data_scale * np.cos(angles), np.sin(angles)
    return np.arctan2(noise, signal), np.hypot(noise, signal)


class PathSpline:
    """Interpolates states and predictions between falling angles. They are smooth in those of data of unit scale."""

    def __init__(self, angles: Array, data_scale: float) -> None:

        self._top, self._data_scale = angles[0], data_scale
        known, self._norms = _for_unit_data(angles, data_scale)
        self._weights = CubicSpline(-known, np.eye(len(angles)))

    def __call__(self, paths: Array, angles: Array) -> Array:
        """`paths` holds a state and an x0 at each of the known angles. So does the result, at each of `angles`."""
        wanted, norms = _for_unit_data(np.minimum(angles, self._top), self._data_scale)
        weights = self._weights(-wanted)
        states = np.tensordot(weights * norms[..., None] / self._norms, paths[:, 0], 1)
        return np.stack([states, np.tensordot(weights, paths[:, 1], 1)], axis=angles.ndim)


@dataclass(frozen=True, eq=False)
class Profile:
    """Second moments of converged runs, and the model's response to leaving them.

    Attributes:
        angles: Of the runs' calls, falling, and then 0 for their ends.
        paths: Shape (angles, 2, rank): vectors with the mean inner products of the states and of the x0 predictions.
        responses: By rising angle.
        guidance: The scale of the runs, if known.
        gains: At some numbers of calls, the default sampler's error over that of a derived plan, on runs kept out,
            less its standard error.
    """

    angles: Array
    paths: Array
    responses: tuple[Response, ...]
    guidance: float | None = None
    gains: tuple[tuple[int, float], ...] = ()

    def __post_init__(self) -> None:
        numbers = self.angles, self.paths, np.array(self.responses, dtype=float), np.array(self.gains, dtype=float)
        is_shaped = self.paths.shape[:2] == (len(self.angles), 2) and len(self.angles) > 3 and self.responses
        if not (is_shaped and all(np.isfinite(each).all() for each in numbers) and (np.diff(self.angles) < 0).all()):
            raise ValueError("a profile needs falling angles, a path at each, and responses, all finite")

    @classmethod
    def from_products(cls, angles: Array, products: Array, responses: Sequence[Response]) -> Profile:
        """`products` is the Gram matrix of each angle's state and x0, in that order."""
        values, vectors = np.linalg.eigh(products)
        kept = values > 1e-11 * values[-1]
        paths = (vectors[:, kept] * np.sqrt(values[kept])).reshape(len(angles), 2, -1)
        return cls(angles, paths, tuple(sorted(responses)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Profile):
            return NotImplemented
        is_same = np.array_equal(self.angles, other.angles) and np.array_equal(self.paths, other.paths)
        return is_same and (self.responses, self.guidance, self.gains) == (other.responses, other.guidance, other.gains)

    def __hash__(self) -> int:
        return hash(self.responses)

    @property
    def most_calls(self) -> int:
        """Beyond this, the runs that were measured are no better than the plan would be."""
        return (len(self.angles) - 1) // 2

    @cached_property
    def data_scale(self) -> float:
        """How large the data are against usual pictures and latents. Anywhere in their range, it is 1."""
        predictions = self.paths[:, 1]
        # A mean that all samples share is in x0 from the start, and does not count.
        size = min(np.linalg.norm(predictions[-1]), np.linalg.norm(predictions - predictions[-1], axis=1).max())
        low, usual, high = _USUAL_DATA
        return 1.0 if low <= size <= high or not size else float(size) / usual

    def gain_at(self, calls: float) -> float:
        """The checks were few, so each counts for a third at the others' numbers of calls."""
        if not self.gains:
            return 1.0
        checked, gains = np.log(self.gains).T
        return math.exp((2 * np.interp(math.log(calls), checked, gains) + gains.mean()) / 3)

    def objection(self, request: Request) -> str | None:
        """Why the profile cannot speak for the request, if it cannot."""
        schedule = request.schedule
        first = request.times[0] if request.times else request.first
        highest = math.atan(max(1.05 * math.tan(self.angles[0]), HIGH_TOP))  # as an angle, since σ/α may be infinite
        if first is not None and schedule.level(first).angle > highest + 1e-9:
            return "the run starts above the levels that the calibration measured"
        if request.times and len(set(request.times)) < len(request.times):
            return "the levels repeat"
        return None

    @cached_property
    def _spline(self) -> PathSpline:
        return PathSpline(self.angles, self.data_scale)

    def paths_at(self, angles: Array) -> Array:
        """The state and x0 at each of `angles`, which may have any shape."""
        return self._spline(self.paths, angles)

    def response_at(self, angles: Array) -> tuple[Array, Array]:
        """`along` and `across`, held level beyond the angles that were measured."""
        measured, *responses = np.array(self.responses).T
        (known, known_norms), (wanted, norms) = (_for_unit_data(each, self.data_scale) for each in (measured, angles))
        along, across = (np.interp(wanted, known, each * known_norms) / norms for each in responses)
        return along, across

    def blended(self, other: Profile, share: float) -> Profile:
        """The profile whose inner products and responses lie that share of the way to `other`'s.

        Nothing was checked there, so it is credited with the lesser of the two gains.
        """
        paths = np.concatenate([math.sqrt(1 - share) * self.paths, math.sqrt(share) * other.paths_at(self.angles)], -1)
        angles = np.array([response.angle for response in self.responses])
        along, across = (1 - share) * np.array(self.response_at(angles)) + share * np.array(other.response_at(angles))
        responses = tuple(map(Response, angles.tolist(), along.tolist(), across.tolist(), strict=True))
        gains = tuple(
            (calls, min(gain, dict(other.gains).get(calls, other.gain_at(calls)))) for calls, gain in self.gains
        )
        return Profile(self.angles, paths, responses, None, gains)
