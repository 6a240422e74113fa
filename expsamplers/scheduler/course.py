"""From what a pipeline asks of `set_timesteps`, and what it means by it, to the levels that we publish."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from expsamplers.core.plan import Plan
from expsamplers.core.schedules import Array, FlowMatching, Level
from expsamplers.methods import METHODS, Method
from expsamplers.methods.updates import forget
from expsamplers.planning.planner import Solver, choose_plan
from expsamplers.planning.request import Request
from expsamplers.scheduler.caller import Caller
from expsamplers.scheduler.settings import Settings
from expsamplers.scheduler.stock import stock_times

Chooser = Callable[[Request, Solver], Plan]

_RENOISING = replace(METHODS["euler"], kept=forget)
_DISTILLED_STEPS = 8
_UNGUIDED_DISTILLED_STEPS = 9  # Z-Image-Turbo's advice


@dataclass(frozen=True)
class Course:
    """One level for each published timestep, and one for the end.

    Attributes:
        plan: The plan from position `start` on. The levels before it belong to steps that an edit will skip.
        told: What the model is told at each level, where a pipeline says that this differs.
        may_move: Whether these are our own levels for a whole run, which an edit would have to move.
    """

    settings: Settings
    request: Request
    solver: Solver
    mu: float | None
    plan: Plan
    skipped: tuple[Level, ...] = ()
    told: tuple[float, ...] | None = None
    may_move: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Course":
        return self

    @property
    def start(self) -> int:
        return len(self.skipped)

    @property
    def levels(self) -> tuple[Level, ...]:
        return self.skipped + self.plan.levels

    @property
    def timesteps(self) -> list[float]:
        return list(self.told or self.settings.model_time(np.array([level.t for level in self.levels[:-1]])).tolist())

    @property
    def sigmas(self) -> torch.Tensor:
        _, alphas, sigmas = np.array(self.levels).T
        return torch.tensor(self.settings.sigmas(alphas, sigmas), dtype=torch.float32)

    def stock_times(self) -> Array:
        """Where the replaced scheduler would call the model."""
        request = self.request
        return (
            np.array(request.times)
            if request.times
            else stock_times(self.settings.config, request.schedule, request.steps, self.mu)
        )

    def for_edit(self, start: int, choose: Chooser = choose_plan) -> "Course":
        """Stock's levels as far as position `start`, so that a strength keeps its meaning, and ours from there."""
        times, request = self.stock_times(), self.request
        start = min(start, request.steps - 1)
        rest = replace(
            request, steps=request.steps - start, first=times[start], times=request.times and request.times[start:]
        )
        skipped = request.levels(times[: start + 1])[:start]
        return replace(self, plan=choose(rest, self.solver), skipped=tuple(skipped), may_move=False)

    def on(self, times: Array, choose: Chooser = choose_plan) -> "Course":
        request = replace(self.request, times=tuple(times.tolist()), times_are_default=False)
        return replace(self, request=request, plan=choose(request, self.solver), may_move=False)

    def begun(
        self, start: int, eta: float, shape: tuple[int, ...], can_move: bool, choose: Chooser = choose_plan
    ) -> "Course":
        """The course once the first step has shown where the run starts, and on what.

        `can_move` says that the loop would follow a change to the later timesteps.
        """
        solver = replace(self.solver, eta=eta) if eta and self.solver.method == "ddim" else self.solver
        is_measured = solver.calibration is None or solver.calibration.covers_shape(shape, self.request.schedule)
        if start == self.start and solver is self.solver and is_measured:
            return self
        rest = replace(self.request.on(self.levels[start:]), shape=shape)
        if can_move and not is_measured and not self.request.is_dictated:
            # The levels were the calibration's choice, so they go with it.
            first = None if self.levels[start].t == self.request.schedule.t_max else self.levels[start].t
            rest = replace(rest, first=first, times=self.request.times and self.request.times[start:])
        return replace(self, plan=choose(rest, solver), skipped=self.levels[:start], may_move=False)


def lay_out(
    settings: Settings,
    caller: Caller,
    steps: int | None,
    timesteps: Sequence[float] | None,
    sigmas: Sequence[float] | None,
    mu: float | None,
    choose: Chooser = choose_plan,
) -> Course:
    """The course for a call of `set_timesteps` with these arguments."""
    config, solver, schedule, told = settings.config, settings.solver, settings.schedule_at(mu), None
    is_flow = isinstance(schedule, FlowMatching)
    if is_flow and timesteps is not None and sigmas is not None:  # CogView4 tells its model the unshifted times
        told, timesteps = tuple(torch.as_tensor(timesteps).tolist()), None
        if len(told) != len(sigmas):
            raise ValueError(f"{len(told)} timesteps do not match {len(sigmas)} sigmas")
    if is_flow and config.get("use_dynamic_shifting") and mu is None and timesteps is None:
        raise ValueError("this model shifts its noise levels with the resolution, so set_timesteps needs mu=")
    if timesteps is not None and config.get("invert_sigmas"):
        timesteps = settings.model_time(torch.as_tensor(timesteps).cpu().numpy()).tolist()

    request = Request.read(schedule, steps, timesteps, sigmas, config["denoise_final"])
    is_whole = config["integer_timesteps"] or caller.needs_whole_timesteps
    request = replace(
        request,
        times_are_default=is_flow and not told and caller.makes_sigmas and _is_even(sigmas),
        guidance=_guidance(settings, caller),
        time_format="int64" if is_whole else caller.flow_time_format if is_flow else "float32",
    )
    if solver.grid == "ays" and caller.network_config.get("addition_embed_type") == "text_time":
        solver = replace(solver, grid="ays_sdxl")
    if _is_distilled(settings, caller, request):
        first_order: str | Method = _RENOISING if config.get("stochastic_sampling") else "euler"
        solver = replace(solver, method=solver.method or first_order, calibration=None)
        if not (request.times or solver.grid):
            request = replace(request, times=tuple(stock_times(config, schedule, request.steps, mu).tolist()))
        plan = choose(request, solver)
        return Course(
            settings, request, solver, mu, replace(plan, reason=f"{plan.reason}: the model is distilled"), told=told
        )

    # A pipeline's own sigmas are stock's already; a grid that the user named is cut as it is, as stock would.
    may_move = not solver.grid and (request.times is None or (request.times_are_default and bool(solver.calibration)))
    plain = choose_plan(request, replace(solver, calibration=None))
    course = Course(settings, request, solver, mu, plain, told=told, may_move=may_move)
    strength, ends_early = caller.number("strength"), caller.number("denoising_end")
    skips = 0 if strength is None else request.steps - int(request.steps * min(max(strength, 0.0), 1.0))
    if caller.number("denoising_start") is not None:
        skips = 0
    elif ends_early is None:
        return course.for_edit(skips, choose) if may_move and skips else replace(course, plan=choose(request, solver))
    # A base and its refiner have other networks and scales, but must meet at one level. So both take the plain grid.
    times = np.array([level.t for level in plain.levels[:-1]])
    if may_move and skips and ends_early is not None:
        times = _meeting(course.stock_times(), times, round(config["num_train_timesteps"] * (1 - ends_early)))
    return course.on(times, choose)


def _guidance(settings: Settings, caller: Caller) -> float | None:
    if settings.config["guidance"] is not None:
        return float(settings.config["guidance"])
    calibration, typed = settings.solver.calibration, caller.number("guidance_scale")
    # Version 1 files hold the scale as it was typed, also where it is an input of the network, as for FLUX.
    is_as_typed = calibration and not calibration.profiles and not calibration.covers_guidance(caller.guidance)
    return typed if is_as_typed and typed is not None else caller.guidance


def _is_even(sigmas: Sequence[float] | None) -> bool:
    """Whether these are the sigmas that flow pipelines make when their user gives none."""
    if sigmas is None:
        return False
    return np.allclose(torch.as_tensor(sigmas).tolist(), np.linspace(1, 0, len(sigmas) + 1)[:-1], rtol=0, atol=1e-6)


def _is_distilled(settings: Settings, caller: Caller, request: Request) -> bool:
    """Whether the network was taught to cross whole steps at once, which extrapolation would spoil."""
    config, schedule = settings.config, request.schedule
    if config["distilled"] is not None:
        return bool(config["distilled"])
    if caller.is_declared_distilled or config.get("stochastic_sampling"):
        return True
    if settings.solver.calibration:  # a measurement outweighs the signs below
        return False
    if request.steps <= _DISTILLED_STEPS and config.get("timestep_spacing") == "trailing":
        return True
    if not isinstance(schedule, FlowMatching):
        return False
    is_like_schnell = request.times_are_default and schedule.shift == 1 and not config.get("use_dynamic_shifting")
    return request.steps <= (
        _UNGUIDED_DISTILLED_STEPS if caller.is_unguided_text else _DISTILLED_STEPS * is_like_schnell
    )


def _meeting(stock: Array, whole: Array, cutoff: int) -> Array:
    """Stock's levels down to the cutoff, where the base stops; then the level at which the refiner will start."""
    before, after = stock[stock >= cutoff][: len(stock) - 1], whole[whole < cutoff]
    if not len(after):
        return stock
    return np.concatenate([before, np.linspace(after[0], after[0] / 2, len(stock) - len(before))])
