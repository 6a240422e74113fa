"""From what the caller asked for to a plan. `sample()` and the scheduler both come through here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from expsamplers import grids
from expsamplers.calibration_file import Calibration
from expsamplers.defaults import default_grid, default_method
from expsamplers.methods import METHODS, Method
from expsamplers.methods.updates import ddim_eta
from expsamplers.names import resolve_names
from expsamplers.plan import Plan
from expsamplers.schedules import Level, Schedule


@dataclass(frozen=True)
class Recipe:
    """The choices that, with a schedule and a number of calls, decide a plan."""

    method: str | Method | None = None
    grid: str | None = None
    denoise_final: bool = True
    time_format: str = "float32"
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        is_named = not isinstance(self.method, Method)
        method, grid = resolve_names(self.method if is_named else None, self.grid)  # type: ignore[arg-type]
        object.__setattr__(self, "method", method if is_named else self.method)
        object.__setattr__(self, "grid", grid)
        if self.calibration and not self.denoise_final:
            raise ValueError("a calibration's plans end at σ = 0, so it cannot be used with denoise_final=False")

    def solver(self, schedule: Schedule) -> Method:
        if self.method is None:
            return default_method(schedule)
        return METHODS[self.method] if isinstance(self.method, str) else self.method

    def plan(
        self,
        schedule: Schedule,
        steps: int | None = None,
        timesteps: Sequence[float] | None = None,
        sigmas: Sequence[float] | None = None,
        sigmas_are_default: bool = False,
    ) -> Plan:
        """The plan for `steps` calls, or for the caller's levels.

        `sigmas_are_default` marks sigmas that only say how many calls to make if there is a grid or a calibration.
        """
        times, end = self._callers_times(schedule, steps, timesteps, sigmas)
        steps = grids.check_steps(steps if times is None else len(times))
        if times is None or (sigmas_are_default and times[0] == schedule.t_max):
            if self.calibration and (fitted := self.calibration.plan(schedule, steps, self.time_format)):
                return fitted
            if times is None or self.grid:
                return _named_plan(self, schedule, steps)
        if end is None and not self.denoise_final:
            end = min(schedule.t_lowest, times[-1])
        return self.compile(schedule, self._levels(schedule, times if end is None else np.append(times, end), end))

    def compile(self, schedule: Schedule, levels: Sequence[Level], eta: float = 0.0) -> Plan:
        """The analytic plan on these levels. `eta` is DDIM's share of fresh noise."""
        method = self.solver(schedule)
        if eta and not (eta == 1 and method.stochastic):
            if self.method != "ddim" or not 0 <= eta <= 1:
                raise ValueError(f"eta={eta} needs method='ddim' and 0 ≤ eta ≤ 1; or choose a stochastic method")
            method = replace(method, kept=partial(ddim_eta, eta))
        return method.compile(schedule, levels)

    def ascending_levels(self, schedule: Schedule, steps: int) -> list[Level]:
        """The levels of an inversion: from the schedule's lowest to the grid's first."""
        grid = grids.GRIDS[self.grid] if self.grid else default_grid
        times = grids.closed_grid(grid, schedule, grids.check_steps(steps))[::-1]
        return self._levels(schedule, self.solver(schedule).place(schedule, times), times[-1])

    def _named_levels(self, schedule: Schedule, steps: int) -> list[Level]:
        grid = grids.GRIDS[self.grid] if self.grid else default_grid
        times = grid(schedule, steps) if self.denoise_final else grids.closed_grid(grid, schedule, steps)
        times = self.solver(schedule).place(schedule, times)
        return self._levels(schedule, times, None if self.denoise_final else times[-1])

    def _levels(self, schedule: Schedule, times: grids.Array, end: float | None) -> list[Level]:
        levels = schedule.levels(grids.snap(schedule, times, self.time_format))
        return [*levels, schedule.clean] if end is None else levels

    @staticmethod
    def _callers_times(
        schedule: Schedule, steps: int | None, timesteps: Sequence[float] | None, sigmas: Sequence[float] | None
    ) -> tuple[grids.Array | None, float | None]:
        if timesteps is not None and sigmas is not None:
            raise ValueError("pass timesteps or sigmas, not both")
        if timesteps is not None:
            times, end = grids.times_from_timesteps(schedule, timesteps), None
        elif sigmas is not None:
            times, end = grids.times_from_sigmas(schedule, sigmas)
        else:
            return None, None
        if steps not in (None, len(times)):
            raise ValueError(f"{steps} steps were asked for, but the levels given make {len(times)} model calls")
        return times, end


@lru_cache(maxsize=4)
def _named_plan(recipe: Recipe, schedule: Schedule, steps: int) -> Plan:
    """Pipelines ask for the same plan for every image."""
    return recipe.compile(schedule, recipe._named_levels(schedule, steps))
