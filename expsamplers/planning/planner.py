"""`choose_plan`: the one way from a request to a plan."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from expsamplers.core import grids
from expsamplers.core.plan import Plan
from expsamplers.core.schedules import NOISE, Array
from expsamplers.methods import METHODS, Method
from expsamplers.methods.default import default_grid, default_method
from expsamplers.methods.updates import ddim_eta
from expsamplers.planning.calibration import Calibration
from expsamplers.planning.names import resolve_names
from expsamplers.planning.request import Request


@dataclass(frozen=True)
class Solver:
    """The user's choices, which outlast a request. None leaves a choice to us. `eta` is DDIM's share of noise."""

    method: str | Method | None = None
    grid: str | None = None
    calibration: Calibration | None = None
    eta: float = 0.0

    def __post_init__(self) -> None:
        method, grid = resolve_names(None if isinstance(self.method, Method) else self.method, self.grid)
        object.__setattr__(self, "method", method or self.method)
        object.__setattr__(self, "grid", grid)

    def method_for(self, request: Request) -> Method:
        named = METHODS[self.method] if isinstance(self.method, str) else self.method
        method = named or default_method(request.schedule)
        if self.eta and not (self.eta == 1 and method.stochastic):
            if self.method != "ddim" or not 0 <= self.eta <= 1:
                raise ValueError(f"eta={self.eta} needs method='ddim' and 0 ≤ eta ≤ 1; or choose a stochastic method")
            method = replace(method, kept=partial(ddim_eta, self.eta))
        return method


@lru_cache(maxsize=16)  # a pipeline makes the same request for every image
def choose_plan(request: Request, solver: Solver) -> Plan:
    """A calibration's plan if it has one for the request; else the method, compiled on the levels."""
    schedule, method = request.schedule, solver.method_for(request)
    is_free = request.times is None or (request.times_are_default and request.times[0] == schedule.t_max)
    if solver.calibration and is_free:
        if request.last is not None:
            raise ValueError("a calibration's plans end at σ = 0, so it cannot be used with denoise_final=False")
        if fitted := solver.calibration.plan(schedule, request.steps, request.time_format):
            return fitted
    if request.times is None or (is_free and solver.grid):
        times = method.place(schedule, _grid_times(request, solver))
    else:
        times = np.array(request.times if request.last is None else (*request.times, request.last))
    return method.compile(schedule, request.levels(times))


def choose_inverse_plan(request: Request, solver: Solver) -> Plan:
    """The request's run, upwards. Its first row takes a clean image, times α."""
    schedule, method = request.schedule, solver.method_for(request)
    if method.stochastic:
        raise ValueError(f"inversion needs a deterministic method, not {solver.method!r}")
    plan = method.compile(schedule, request.levels(method.place(schedule, _grid_times(request, solver)[::-1])))
    # The image lies at σ = 0, where no model can be called. The first call stands in for that short step too.
    lowest, first = plan.levels[0], plan.rows[0]
    u, v = first.form.convert(NOISE, lowest)
    first = replace(first, a=first.a * (1 + lowest.sigma * u), b=(first.b[0] + first.a * lowest.sigma * v,))
    return Plan(plan.levels, (first, *plan.rows[1:]))


def _grid_times(request: Request, solver: Solver) -> Array:
    grid = grids.GRIDS[solver.grid] if solver.grid else default_grid
    if request.last is None:
        return grid(request.schedule, request.steps)
    return grids.closed_grid(grid, request.schedule, request.steps)
