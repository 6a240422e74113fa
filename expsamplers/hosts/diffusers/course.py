"""From what a pipeline asks of `set_timesteps`, and what it means by it, to the levels that we publish."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from expsamplers.core import grids
from expsamplers.core.host_run import HostRun
from expsamplers.core.levels import Level
from expsamplers.core.plan import Plan
from expsamplers.core.schedules import Array, FlowMatching
from expsamplers.hosts.diffusers import stock
from expsamplers.hosts.diffusers.calls import Call
from expsamplers.hosts.diffusers.imitation import StockRun
from expsamplers.hosts.diffusers.settings import Settings
from expsamplers.hosts.diffusers.traits import Traits
from expsamplers.solvers.methods import METHODS
from expsamplers.solvers.planner import Solver, choose_plan
from expsamplers.solvers.request import Request

Chooser = Callable[[Request, Solver], Plan]


@dataclass(frozen=True)
class Course:
    """One level for each published timestep, and one for the end.

    Attributes:
        plan: The plan from position `start` on.
        skipped: The levels before that, of steps that an edit leaves out.
        timesteps: What the model is told at each position.
        is_whole: Whether those are integers.
        may_move: Whether these are our own levels for a whole run, which an edit would have to move.
        stock: The replaced scheduler, if that takes the steps. The plan then only outlines them, at first order.
    """

    plan: Plan
    skipped: tuple[Level, ...]
    timesteps: list[float]
    is_whole: bool
    may_move: bool = False
    stock: StockRun | None = None

    @property
    def start(self) -> int:
        return len(self.skipped)

    @property
    def levels(self) -> tuple[Level, ...]:
        return self.skipped + self.plan.levels


@dataclass(frozen=True)
class Job:
    """All that is known when `set_timesteps` is called.

    Attributes:
        oddity: What is odd about the caller's levels, if the default sampler cannot be trusted on them.
        edit_start: The level at which an edit starts, in place of the one that its strength means.
    """

    settings: Settings
    traits: Traits
    call: Call
    arguments: stock.Arguments
    request: Request
    solver: Solver
    choose: Chooser
    oddity: str | None = None
    edit_start: float | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Job:
        return self

    @classmethod
    def of(cls, settings: Settings, traits: Traits, call: Call, arguments: stock.Arguments, choose: Chooser) -> Job:
        config, solver, schedule = settings.config, settings.solver, settings.schedule_at(arguments.mu)
        steps, timesteps, sigmas, mu = arguments
        is_flow = isinstance(schedule, FlowMatching)
        if is_flow and timesteps is not None and sigmas is not None:  # CogView4 tells its model the unshifted times
            if len(timesteps) != len(sigmas):
                raise ValueError(f"{len(timesteps)} timesteps do not match {len(sigmas)} sigmas")
            timesteps = None
        elif is_flow and call.makes_sigmas and _is_even(sigmas) and (solver.grid or not solver.method):
            steps, sigmas = len(grids.as_array(sigmas)), None
        if is_flow and config.get("use_dynamic_shifting") and mu is None and timesteps is None:
            raise ValueError("this model shifts its noise levels with the resolution, so set_timesteps needs mu=")
        if timesteps is not None:
            timesteps = settings.model_time(grids.as_array(timesteps)).tolist()

        oddity = None
        if _falls_loosely(sigmas if timesteps is None else timesteps):
            oddity = "the given levels do not strictly fall"
            steps, timesteps, sigmas = len(stock.started(config, arguments).timesteps), None, None
        is_whole = config["integer_timesteps"] or traits.needs_whole_timesteps
        request = replace(
            Request.read(schedule, steps, timesteps, sigmas, config["denoise_final"]),
            guidance=call.guidance if config["guidance"] is None else float(config["guidance"]),
            handover=call.handover,
            size=math.prod(config["latent_shape"]) if config["latent_shape"] else call.size,
            time_format="int64" if is_whole else traits.flow_time_format if is_flow else "float32",
        )
        is_default = choose is choose_plan and not (solver.method or solver.calibration)
        if is_default and request.is_uneven and config["denoise_final"]:
            oddity = "the given levels are far from even"
        if solver.grid == "ays" and traits.is_sdxl:
            solver = replace(solver, grid="ays_sdxl")
        return cls(settings, traits, call, arguments, request, solver, choose, oddity)

    def course(self, start: int | None = None) -> Course:
        """The course of a run that begins at position `start`, or where the call's strength says."""
        request, solver = self.request, self.solver
        is_published = start is not None  # so the number of timesteps must stay
        start = min(self.call.skipped_steps(request.steps) if start is None else start, request.steps - 1)
        if self.oddity:
            return self._imitated(start, self.oddity)
        if cause := self._student_cause(start):
            return self._for_student(start, cause, is_published)
        if self.call.is_split:
            return self._ours(request.at(self._split_times(start)), solver)
        if (request.is_dictated or solver.grid) and self.edit_start is None:  # stock would cut these as they are
            return self._ours(request, solver)
        if not (start or self.call.windows):
            return replace(self._ours(request, solver), may_move=True)
        # Stock's levels as far as the start, so that a strength keeps its meaning, and ours from there.
        rest = replace(
            request, steps=request.steps - start, first=self._stock_times[start] if start else None, times=None
        )
        if self.call.windows:
            rest = rest.at(self._pinned_times(rest, self._stock_times[start:]))
        return self._ours(rest, solver, request.levels(self._stock_times[: start + 1])[:start])

    def at_first_step(self, course: Course, start: int, eta: float, size: int, can_move: bool) -> Course:
        """The course once the first step has shown where the run starts, and on what.

        `can_move` says that the loop would follow a change to the later timesteps.
        """
        if course.stock:
            return course if start == course.start else self._imitated(start, course.stock.cause, is_position=True)
        solver = replace(self.solver, eta=eta) if eta and self.solver.method == "ddim" else self.solver
        is_measured = solver.calibration is None or solver.calibration.covers_size(size, self.request.schedule)
        if start == course.start and solver is self.solver and (is_measured or size == self.request.size):
            return course
        rest = self.request.on(course.levels[start:])
        if cause := self._student_cause(start):
            return self._first_order(rest, solver, cause, course.levels[:start])
        if not is_measured:
            rest = replace(rest, size=size)
            if can_move and not (self.request.is_dictated or self.call.is_split or self.call.windows):
                # The levels were the calibration's choice, so they go with it.
                first = course.levels[start].t
                rest = replace(rest, first=None if first == rest.schedule.t_max else first, times=None)
        return self._ours(rest, solver, course.levels[:start])

    def _ours(self, request: Request, solver: Solver, skipped: Any = ()) -> Course:
        plan = self.choose(request, solver)
        times = self.settings.model_time(np.array([level.t for level in (*skipped, *plan.levels[:-1])]))
        if self.arguments.timesteps is not None and self.arguments.sigmas is not None:
            times = grids.as_array(self.arguments.timesteps)
        return Course(plan, tuple(skipped), times.tolist(), request.time_format == "int64")

    def _host_run(self, start: int) -> HostRun:
        config, traits, steps = self.settings.config, self.traits, self.request.steps
        is_declared = traits.is_distilled or config.get("stochastic_sampling")
        return HostRun(
            steps - start,
            steps if self.call.is_split else None,
            self.request.guidance,
            self.request.size,
            is_distilled=True if is_declared and config["distilled"] is None else config["distilled"],
            has_students=traits.takes_prompt or config.get("timestep_spacing") == "trailing",
        )

    def _student_cause(self, start: int) -> str | None:
        return self._host_run(start).student_cause(bool(self.solver.calibration))

    def _for_student(self, start: int, cause: str, is_published: bool) -> Course:
        request, solver = self.request, self.solver
        if not (solver.method or solver.grid) and request.last is None:
            course = self._imitated(start, cause)
            if not is_published or len(course.timesteps) == request.steps:
                return course
        if not (request.is_dictated or solver.grid):
            request = request.at(self._stock_times)
        return self._first_order(request, solver, cause)

    def _first_order(self, request: Request, solver: Solver, cause: str, skipped: Any = ()) -> Course:
        course = self._ours(request, solver.for_student(), skipped)
        return replace(course, plan=self._explained(course.plan, course.plan.reason, cause))

    def _explained(self, plan: Plan, what: str, cause: str) -> Plan:
        unused = cause if self.solver.calibration else None
        return replace(plan, reason=f"{what}, because {cause}", unused_calibration=unused)

    def _started_stock(self) -> Any:
        config = self.settings.config
        if config["distilled"]:  # a student that was loaded over its teacher's config must begin at the top
            config = config | {"timestep_spacing": "trailing"}
        return stock.started(config, self.arguments, first_order=bool(self._host_run(0).is_distilled))

    @cached_property
    def _stock_times(self) -> Array:
        if self.edit_start is not None:  # at whichever position the pipeline's rounding starts it
            skipped = self.call.skipped_steps(self.request.steps)
            return self.edit_start + 1e-7 * self.request.schedule.t_max * (skipped - np.arange(self.request.steps))
        return stock.step_times(self._started_stock(), self.request.schedule, self.request.steps)

    def _imitated(self, start: int, cause: str, is_position: bool = False) -> Course:
        """`start` counts stock's steps, unless it `is_position` in the timesteps."""
        replaced, schedule = self._started_stock(), self.request.schedule
        levels = (*schedule.levels(stock.call_times(replaced, schedule)), schedule.clean)
        start = start if is_position else start * replaced.order
        outline = METHODS["euler"].compile(schedule, levels[start:])
        return Course(
            self._explained(outline, f"the method and levels of {type(replaced).__name__}", cause),
            levels[:start],
            replaced.timesteps.tolist(),
            is_whole=not replaced.timesteps.is_floating_point(),
            stock=StockRun.of(replaced, start, cause),
        )

    def _pinned_times(self, request: Request, stock_times: Array) -> Array:
        """Stock's level on both sides of each window's edge, as pipelines round it either way, and ours between."""
        steps = request.steps
        edges = {int(share * steps) + side for share in self.call.windows for side in (0, 1)}
        pins = [(0, request.first), *((index, stock_times[index]) for index in sorted(edges) if 0 < index < steps)]
        parts = (
            grids.between(request.default.grid, request.schedule, end - begin, first, last)[: end - begin]
            for (begin, first), (end, last) in pairwise([*pins, (steps, request.last)])
        )
        return np.concatenate(list(parts))

    def _split_times(self, start: int) -> Array:
        """A base and its refiner have other networks and scales, but must meet at one level.

        So both take the grid for no calibration and no guidance, or stock's if either could be a student.
        """
        request, solver = self.request, replace(self.solver, calibration=None)
        is_free = not (request.is_dictated or solver.grid)
        if is_free and self._host_run(start).is_short:
            return self._stock_times
        whole = np.array([level.t for level in choose_plan(replace(request, guidance=1.0), solver).levels[:-1]])
        return self._edit_before_refiner(whole) if is_free and start and self.call.denoising_end else whole

    def _edit_before_refiner(self, refiners_times: Array) -> Array:
        """Stock's levels down to the cutoff, so that the strength holds, and then the one at which the refiner starts.

        The base stops there. The levels after it only fill the list, and so merely have to fall.
        """
        steps, cutoff = self.request.steps, self.call.cutoff(self.settings.config["num_train_timesteps"])
        if refiners_times[-1] >= cutoff:
            return self._stock_times
        meeting = refiners_times[refiners_times < cutoff][0]
        before = self._stock_times[self._stock_times >= cutoff][: steps - 1]
        return np.concatenate([before, np.linspace(meeting, meeting / 2, steps - len(before))])


def _is_even(sigmas: Any) -> bool:
    """Whether these are the sigmas that flow pipelines make when their user gives none."""
    if sigmas is None:
        return False
    return np.allclose(grids.as_array(sigmas), np.linspace(1, 0, len(sigmas) + 1)[:-1], rtol=0, atol=1e-6)


def _falls_loosely(levels: Any) -> bool:
    """Whether levels fall on the whole, but repeat or rise somewhere, as after rounding or in a restart."""
    values = grids.as_array([] if levels is None else levels)
    return values.ndim == 1 and len(values) > 1 and values[0] > values[-1] and bool((np.diff(values) >= 0).any())
