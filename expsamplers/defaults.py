"""The method and grid used when the caller names none."""

from expsamplers.grids import logistic
from expsamplers.methods import METHODS, Method
from expsamplers.schedules import Array, Schedule


def default_method(schedule: Schedule, steps: int) -> Method:
    return METHODS["unipc_2"]


def default_grid(schedule: Schedule, count: int) -> Array:
    return logistic(schedule, count)


def inversion_method() -> Method:
    return METHODS["deis_2"]


def inversion_grid(schedule: Schedule, count: int) -> Array:
    return logistic(schedule, count)
