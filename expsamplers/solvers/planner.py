"""`choose_plan`: the one way from a request to a plan."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from expsamplers.core import grids
from expsamplers.core.levels import NOISE, Level
from expsamplers.core.plan import Plan
from expsamplers.core.schedules import Array
from expsamplers.solvers.calibration import Calibration
from expsamplers.solvers.churn import Churn
from expsamplers.solvers.methods import METHODS, Method
from expsamplers.solvers.names import TUNED_GRID, resolve_names
from expsamplers.solvers.request import Handover, Request
from expsamplers.solvers.updates import ddim_eta


@dataclass(frozen=True)
class Solver:
    """The user's choices, which outlast a request. None leaves a choice to us.

    Attributes:
        eta: The share of fresh noise in `ddim`.
    """

    method: str | Method | None = None
    grid: str | grids.Grid | None = None
    calibration: Calibration | None = None
    eta: float = 0.0
    churn: Churn | None = None

    def __post_init__(self) -> None:
        method, grid = resolve_names(
            None if isinstance(self.method, Method) else self.method, None if callable(self.grid) else self.grid
        )
        if grid and callable(self.grid):
            raise ValueError(f"method {self.method!r} names a grid, so it cannot take a grid function too")
        object.__setattr__(self, "method", method or self.method)
        object.__setattr__(self, "grid", grid or self.grid)
        if self.calibration and self.calibration.serves_any_budget and (self.method or self.grid or self.churn):
            raise ValueError("a calibration chooses its own method and grid; give the calibration or those, not both")
        if not 0 <= self.eta <= 1:
            raise ValueError(f"eta must be from 0 to 1, not {self.eta}")

    @property
    def is_stochastic(self) -> bool:
        return self._named is not None and self._named.stochastic

    @property
    def _named(self) -> Method | None:
        return METHODS[self.method] if isinstance(self.method, str) else self.method

    def method_for(self, request: Request) -> Method:
        method = self._named or request.default.method
        return replace(method, kept=partial(ddim_eta, self.eta)) if self.eta else method

    def for_student(self) -> Solver:
        """First order, for a model that may be distilled. A method that the user named still runs."""
        return replace(self, method=self.method or "euler", calibration=None)

    def times_for(self, request: Request) -> Array:
        """The grid's times for the calls, followed by the end's unless that is σ = 0."""
        if self.grid in (None, TUNED_GRID):
            # What guidance does to the grid was tuned with the default method's damping.
            grid: grids.Grid = (replace(request, guidance=1.0) if self.method else request).default.grid
        else:
            grid = grids.checked(self.grid) if callable(self.grid) else grids.GRIDS[str(self.grid)]
        return grids.between(grid, request.schedule, request.steps, request.first, request.last)

    @property
    def grid_name(self) -> str:
        return "the given grid" if callable(self.grid) else f"the {self.grid or TUNED_GRID} grid"

    @property
    def method_name(self) -> str:
        return (
            self.method if isinstance(self.method, str) else "the given method" if self.method else "the default method"
        )


def choose_plan(request: Request, solver: Solver) -> Plan:
    """A calibration's plan where that is known to be better; else the method, compiled on the levels."""
    is_users_code = callable(solver.grid) or isinstance(solver.method, Method)  # it may have state, or no hash
    return _choose_plan(request, solver) if is_users_code else _remembered_plan(request, solver)


def _choose_plan(request: Request, solver: Solver) -> Plan:
    schedule, method = request.schedule, solver.method_for(request)
    verdict = solver.calibration.plan_for(request) if solver.calibration else None
    if isinstance(verdict, Plan):
        return verdict
    if request.is_dictated:
        levels, where = request.levels(request.dictated_times, rounded=False), "the given levels"
    else:
        # A large latent's grid lies so close to the top that the network's rounding of t would be a large error.
        times = method.place(schedule, solver.times_for(request))
        levels, where = request.levels(times, rounded=solver.grid in (None, TUNED_GRID)), solver.grid_name
    if solver.churn:
        plan = solver.churn.compile(
            method, schedule, levels, lambda ratio: request.levels(schedule.time(np.array([ratio])))[0]
        )
    elif request.handover and not solver.method:
        plan = _handed_over(request, request.handover, levels)
    else:
        plan = method.compile(schedule, levels)
    reason = f"{solver.method_name} on {where}" + (f", as {verdict}" if verdict else "")
    return replace(plan, reason=reason, unused_calibration=verdict)


def _handed_over(request: Request, handover: Handover, levels: list[Level]) -> Plan:
    """The default method, begun afresh with the second network: no slope through the two networks' outputs is true."""
    schedule = request.schedule
    switch = sum(level.t >= handover.share * schedule.t_max for level in levels[:-1])
    second = request if handover.guidance is None else replace(request, guidance=handover.guidance)
    parts = ((request, levels[: switch + 1]), (second, levels[switch:]))
    plans = [each.default.method.compile(schedule, part) for each, part in parts if len(part) > 1]
    return Plan(tuple(levels), tuple(row for plan in plans for row in plan.rows))


_remembered_plan = lru_cache(maxsize=32)(_choose_plan)  # a pipeline makes the same request for every image


def choose_inverse_plan(request: Request, solver: Solver) -> Plan:
    """The request's run, upwards. Its first row takes a clean image, times α."""
    schedule, method = request.schedule, solver.method_for(request)
    if method.stochastic:
        raise ValueError(f"inversion needs a deterministic method, not {solver.method!r}")
    plan = method.compile(schedule, request.levels(method.place(schedule, solver.times_for(request)[::-1])))
    # The image lies at σ = 0, where no model can be called. The first call stands in for that short step too.
    lowest, first = plan.levels[0], plan.rows[0]
    u, v = first.form.convert(NOISE, lowest)
    first = replace(first, a=first.a * (1 + lowest.sigma * u), b=(first.b[0] + first.a * lowest.sigma * v,))
    return Plan(plan.levels, (first, *plan.rows[1:]))
