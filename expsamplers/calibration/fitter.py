"""The order of a calibration's runs, and the check that a fit is worth keeping."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from tqdm.auto import tqdm

from expsamplers.calibration.grid_search import GridSearch
from expsamplers.calibration.reference import Ending, Trajectory
from expsamplers.calibration.rows import Refitting, RowFit
from expsamplers.calibration.runner import Arguments, Runner
from expsamplers.core.grids import logistic, snap
from expsamplers.core.plan import Plan
from expsamplers.core.schedules import Array, Level
from expsamplers.methods import METHODS
from expsamplers.planning.calibration import Calibration
from expsamplers.planning.fits import Fit, ScheduleRecord
from expsamplers.planning.planner import Solver, choose_plan
from expsamplers.planning.request import Request
from expsamplers.runtime.trial import Trial

CALLS_PER_BUDGET = 1000  # what 50 images of 20 steps take
_AMPLIFICATIONS = (1.0, 0.7)  # no one value suits all models, so the grids for both get a real trial
_PASSES = len(_AMPLIFICATIONS) + 1  # and the better one runs once more, now under settled rows


def is_improvement(error: float, default_error: float) -> bool:
    """A fit is less general than the default, so it must win by more than rounding."""
    return error < 0.98 * default_error


class Fitter:
    """Run i is the same call and seed every time. Every fourth run is kept out of the fit, to check it."""

    def __init__(self, runner: Runner, calls: Sequence[Arguments], budgets: list[int], seed: int, bar: tqdm) -> None:
        self._runner, self._calls, self._budgets, self._seed, self._bar = runner, calls, budgets, seed, bar
        self._reference_steps = max(36, 3 * max(budgets))

    def calibrate(self, images: int | None) -> Calibration:
        schedule = self._runner.schedule
        plan = METHODS["unipc_2"].compile(schedule, self._levels(logistic(schedule, self._reference_steps, floor=0.3)))
        first = self._reference(0, plan)
        runs = self._choose_runs(images, batch=first.shape[0])
        checking = range(min(3, runs - 1), runs, 4)
        fitting = [run for run in range(runs) if run not in checking]
        self._bar.total = runs * len(plan.rows) + (_PASSES * len(fitting) + 2 * len(checking)) * sum(self._budgets)

        self._references = [first, *(self._reference(run, plan) for run in range(1, runs))]
        search = GridSearch(schedule, [self._references[run] for run in fitting])
        fits = tuple(self._check(self._fit(search, steps, fitting), checking) for steps in self._budgets)
        scales = {call.get("true_cfg_scale", call.get("guidance_scale")) for call in self._calls} - {None}
        return Calibration(ScheduleRecord.of(schedule), first.shape[1:], tuple(sorted(map(float, scales))), fits)

    def _choose_runs(self, images: int | None, batch: int) -> int:
        """As many images as the cost allows. Calls that exceed that number are thinned out evenly."""
        per_image = self._reference_steps + _PASSES * sum(self._budgets)
        images = images or CALLS_PER_BUDGET * len(self._budgets) // per_image
        runs = max(2, images // batch, min(images, len(self._calls)))
        if runs < len(self._calls):
            self._calls = [self._calls[run * len(self._calls) // runs] for run in range(runs)]
        return runs

    def _levels(self, times: Array) -> list[Level]:
        schedule = self._runner.schedule
        return [*schedule.levels(snap(schedule, times, self._runner.time_format)), schedule.clean]

    def _run(self, run: int, trial: Trial) -> None:
        self._runner.run(self._calls[run % len(self._calls)], self._seed + run, trial)
        self._bar.update(trial.steps)

    def _reference(self, run: int, plan: Plan) -> Trajectory:
        trajectory = Trajectory(plan)
        self._run(run, Trial(len(plan.rows), lambda _: plan, trajectory))
        return trajectory

    def _errors(self, run: int, trial: Trial) -> Array:
        ending = Ending()
        self._run(run, trial._replace(observer=ending))
        return ending.errors(self._references[run])

    def _fit(self, search: GridSearch, steps: int, runs: Sequence[int]) -> Plan:
        def train(fit: RowFit) -> RowFit:
            for run in runs:
                rows = Refitting(fit, run, self._references[run])
                fit.errors[run] = self._errors(run, Trial(steps, lambda _: fit.plan, rows=rows))
            return fit

        trials = [train(RowFit(self._levels(search.best(steps, each)))) for each in _AMPLIFICATIONS]
        return train(min(trials, key=lambda fit: fit.error)).plan

    def _check(self, plan: Plan, runs: Sequence[int]) -> Fit:
        def typical_error(choose: Callable[[Request], Plan]) -> float:
            """The geometric mean, so that one image that branches off cannot decide."""
            errors = [self._errors(run, Trial(len(plan.rows), choose)) for run in runs]
            return float(np.exp(np.log(np.concatenate(errors) + 1e-30).mean()))

        steps = len(plan.rows)
        error, default_error = typical_error(lambda _: plan), typical_error(partial(choose_plan, solver=Solver()))
        if not is_improvement(error, default_error):
            return Fit(steps, (), (), error, default_error)
        times, rows = tuple(level.t for level in plan.levels[:-1]), tuple((row.a, *row.b) for row in plan.rows)
        return Fit(steps, times, rows, error, default_error)
