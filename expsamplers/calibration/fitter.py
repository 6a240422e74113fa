"""The order of a calibration's runs, and the check that a fit is worth keeping."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from expsamplers.calibration.grid_search import GridSearch
from expsamplers.calibration.reference import Trajectory
from expsamplers.calibration.rows import FittingEngine, RowFit
from expsamplers.calibration.subjects import MakeEngine, Subject
from expsamplers.calibration_file import Calibration, Fit, ScheduleRecord
from expsamplers.driving import Call
from expsamplers.grids import logistic, snap
from expsamplers.methods import METHODS
from expsamplers.plan import Plan
from expsamplers.schedules import Array, Level

CALLS_PER_BUDGET = 1000  # what 50 images of 20 steps take
_AMPLIFICATIONS = (1.0, 0.7)  # no one value suits all models, so the grids for both get a real trial
_PASSES = len(_AMPLIFICATIONS) + 1  # and the better one runs once more, now under settled rows


def is_improvement(error: float, default_error: float) -> bool:
    """A fit is less general than the default, so it must win by more than rounding."""
    return error < 0.98 * default_error


class Fitter:
    """Run i is the same call and seed every time. Every fourth run is kept out of the fit, to check it."""

    def __init__(self, subject: Subject, calls: Sequence[Call], budgets: list[int], seed: int, bar: tqdm) -> None:
        self._subject, self._calls, self._budgets, self._seed, self._bar = subject, calls, budgets, seed, bar
        self._reference_steps = max(36, 3 * max(budgets))

    def calibrate(self, images: int | None) -> Calibration:
        schedule = self._subject.schedule
        plan = METHODS["unipc_2"].compile(schedule, self._levels(logistic(schedule, self._reference_steps, floor=0.3)))
        first = self._run(0, plan, Trajectory)
        runs = self._choose_runs(images, batch=first.shape[0])
        checking = range(min(3, runs - 1), runs, 4)
        fitting = [run for run in range(runs) if run not in checking]
        self._bar.total = runs * len(plan.rows) + (_PASSES * len(fitting) + 2 * len(checking)) * sum(self._budgets)

        self._references = [first, *(self._run(run, plan, Trajectory) for run in range(1, runs))]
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
        schedule = self._subject.schedule
        return [*schedule.levels(snap(schedule, times, self._subject.time_format)), schedule.clean]

    def _run(self, run: int, plan: Plan | int, make_engine: MakeEngine) -> Any:
        engine = self._subject.run(self._calls[run % len(self._calls)], self._seed + run, plan, make_engine)
        self._bar.update(engine.index)
        return engine

    def _fit(self, search: GridSearch, steps: int, runs: Sequence[int]) -> Plan:
        def train(fit: RowFit) -> RowFit:
            for run in runs:
                self._run(run, fit.plan, partial(FittingEngine, fit, run, self._references[run]))
            return fit

        trials = [train(RowFit(self._levels(search.best(steps, each)))) for each in _AMPLIFICATIONS]
        return train(min(trials, key=lambda fit: fit.error)).plan

    def _check(self, plan: Plan, runs: Sequence[int]) -> Fit:
        def typical_error(sampler: Plan | int) -> float:
            """The geometric mean, so that one image that branches off cannot decide."""
            errors = [self._run(run, sampler, Trajectory).errors(self._references[run]) for run in runs]
            return float(np.exp(np.log(np.concatenate(errors) + 1e-30).mean()))

        steps = len(plan.rows)
        error, default_error = typical_error(plan), typical_error(steps)
        if not is_improvement(error, default_error):
            return Fit(steps, (), (), error, default_error)
        times, rows = tuple(level.t for level in plan.levels[:-1]), tuple((row.a, *row.b) for row in plan.rows)
        return Fit(steps, times, rows, error, default_error)
