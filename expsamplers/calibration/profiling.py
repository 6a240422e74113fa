"""A profile, from converged runs and from short runs on the same noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from expsamplers.calibration.reference import Trajectory
from expsamplers.core.schedules import Array
from expsamplers.solvers.profile import Profile, Response


class Observation(NamedTuple):
    """What one run's images add to a profile. Each array has one entry per image.

    Attributes:
        products: The Gram matrix of the reference's states and predictions.
        offsets: At each angle of the short runs: |δx|², ⟨δx, δm⟩ and |δm|², as distances from the reference.
        errors: The final error of each short run.
    """

    products: Array
    offsets: Array
    errors: Array

    @classmethod
    def of(cls, reference: Trajectory, short_runs: Sequence[Trajectory]) -> Observation:
        vectors = reference.paths.reshape(-1, *reference.paths.shape[2:]).transpose(1, 0, 2).astype(np.float64)
        off = np.concatenate([(run.paths - reference.paths_at(run.angles))[1:-1] for run in short_runs])
        dx, dm = off[:, 0], off[:, 1]
        offsets = np.stack([(dx * dx).mean(-1), (dx * dm).mean(-1), (dm * dm).mean(-1)]).T
        errors = np.stack([run.errors(reference) for run in short_runs], axis=1)
        return cls(vectors @ vectors.transpose(0, 2, 1) / vectors.shape[-1], offsets, errors)


def make_profile(angles: Array, short_angles: Array, observations: Sequence[Observation]) -> Profile:
    """A few images always branch off. So each weighs less the larger its error, and the responses are medians."""
    products, offsets, errors = (np.concatenate(each) for each in zip(*observations, strict=True))
    weights = 1 / (errors / errors.mean(0)).mean(1)
    xx, xm, mm = offsets.T + np.array([1e-30, 0, 0])[:, None, None]
    along = np.median(xm / xx, axis=1, keepdims=True)
    across = np.median(np.abs(mm - 2 * along * xm + along**2 * xx) / xx, axis=1)
    responses = map(Response, short_angles.tolist(), along[:, 0].tolist(), map(math.sqrt, across), strict=True)
    return Profile.from_products(angles, np.average(products, 0, weights), list(responses))
