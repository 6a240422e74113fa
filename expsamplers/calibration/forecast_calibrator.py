"""The order of a forecast calibration's runs.

Each of the user's own runs is made again under the default forecast. Half of them try three patterns of calls, under
a first fit of the rows. The best pattern's runs show how the model responds to such rows, which gives a better fit.
Every run then also checks: it is made under rows that were fitted on the other prompts. So all the runs serve the fit,
and all serve the promise.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from expsamplers.calibration.checks import Check, passes
from expsamplers.calibration.progress import Progress
from expsamplers.calibration.promises import decibels, promised
from expsamplers.calibration.recordings import Generate, Recording
from expsamplers.calibration.reference import typical
from expsamplers.calibration.replay import Replay
from expsamplers.calibration.runner import Arguments
from expsamplers.core.host_run import HostRun
from expsamplers.core.schedules import Array
from expsamplers.forecasting.patterns import pattern
from expsamplers.forecasting.plan import ForecastPlan, ForecastRow
from expsamplers.forecasting.planner import Options, default_plan, default_tilt, every_call, rows_for
from expsamplers.solvers.fitted_forecast import FittedForecast, Setting

FIRST_COST, FURTHER_COST = 35, 15  # in generations: for one speed-up, and for each further one
_PASSES = 4  # over the runs at each speed-up: the default, three half trials, the winner's other half, and the check
_ENOUGH_PICTURES, _LEAST_RUNS = 64, 4  # of large batches
_TILT_STEP = 0.7  # from one pattern to the next

type Pattern = tuple[int, ...]


def generations(speedups: int) -> int:
    return FIRST_COST + FURTHER_COST * (speedups - 1)


class _Case(NamedTuple):
    """One call on one seed. `prompt` is the call's index."""

    prompt: int
    seed: int
    own: Recording


class ForecastCalibrator:
    """It records the user's own runs when it is made. `fit` then gives a record for each setting among them."""

    def __init__(
        self,
        generate: Generate,
        calls: Sequence[Arguments],
        speedups: Sequence[float],
        images: int | None,
        seed: int,
        progress: Progress,
    ) -> None:
        self._generate, self._calls, self._speedups, self._progress = generate, calls, speedups, progress
        first = self._own(0, seed)
        run, batch = first.own.run, len(first.own.pictures)
        cost = run.calls + _PASSES * sum(Options(each).budget(run) for each in speedups)
        enough = max(math.ceil(_ENOUGH_PICTURES / batch), _LEAST_RUNS, len(calls))
        runs = (
            max(2, math.ceil(images / batch))
            if images
            else min(int(generations(len(speedups)) * run.calls / cost), enough)
        )
        progress.announce(int(runs * cost) - run.calls)
        # Too many calls are thinned out evenly, and too few are used again.
        prompts = (index * max(len(calls), runs) // runs % len(calls) for index in range(1, runs))
        self._cases = [first, *(self._own(prompt, seed + index) for index, prompt in enumerate(prompts, 1))]
        self.shape = first.own.shape

    def _record(self, prompt: int, seed: int, speedup: float, choose: Callable[[HostRun], ForecastPlan]) -> Recording:
        return Recording(choose, speedup, self._progress.count).make(self._generate, self._calls[prompt], seed)

    def _own(self, prompt: int, seed: int) -> _Case:
        return _Case(prompt, seed, self._record(prompt, seed, 1, lambda run: every_call(run, "the user's own run")))

    def fit(self) -> tuple[FittedForecast, ...]:
        groups: dict[Setting, list[_Case]] = {}
        for case in self._cases:
            setting = replace(Setting.of(case.own.run), scales=())
            groups.setdefault(next((each for each in groups if not each.difference(setting)), setting), []).append(case)
        if all(len(cases) < 2 for cases in groups.values()):
            raise ValueError("each call has its own steps, size or sampler; give several calls of each such setting")
        return tuple(
            _Fitter(cases, speedup, self._record).fit()
            for cases in groups.values()
            for speedup in self._speedups
            if len(cases) > 1
        )


class _Fitter:
    """One speed-up, in one setting."""

    def __init__(self, cases: list[_Case], speedup: float, record: Callable[..., Recording]) -> None:
        self._cases, self._speedup, self._record = cases, speedup, record
        self._run = sorted((case.own.run for case in cases), key=lambda run: run.scale or 1)[len(cases) // 2]
        self._prompts = len({case.prompt for case in cases})

    def _made(self, case: _Case, choose: Callable[[HostRun], ForecastPlan]) -> Recording:
        return self._record(case.prompt, case.seed, self._speedup, choose)

    def _pattern(self, run: HostRun, extra_tilt: float = 0.0) -> Pattern:
        return pattern(run, Options(self._speedup).budget(run), default_tilt(run) + extra_tilt)

    def _under(self, rows: tuple[ForecastRow, ...], case: _Case) -> Recording:
        return self._made(case, lambda run: ForecastPlan(rows, run.step_numbers, "a fit that is being checked"))

    def _distances(self, recordings: Sequence[Recording]) -> Array:
        return np.concatenate([each.distances(case.own) for each, case in zip(recordings, self._cases, strict=False)])

    def fit(self) -> FittedForecast:
        defaults = [self._made(case, lambda run: default_plan(run, self._pattern(run))) for case in self._cases]
        distances, rows, gain = self._distances(defaults), tuple[ForecastRow, ...](), 1.0
        # Rows are tied to their pattern, which a change during the run would end.
        if all(each.kept_to_its_plan for each in defaults) and len(defaults[0].calls) < self._run.calls:
            fitted, kept_out = self._fitted(*self._best_pattern(defaults))
            if passes(check := Check(None, distances, self._distances(kept_out)), [check]):
                distances, rows, gain = check.ours, fitted, check.gain
        own = self._cases[0].own
        peak = own.peak or 4 * float(np.mean([case.own.pictures.var() for case in self._cases])) ** 0.5
        psnrs, scales = decibels(distances, peak), [case.own.run.scale for case in self._cases if case.own.run.scale]
        return FittedForecast(
            self._speedup,
            replace(Setting.of(self._run), scales=(min(scales), max(scales)) if scales else ()),
            tuple(index for index, row in enumerate(rows) if row.is_real) or tuple(defaults[0].calls),
            tuple((row.of_state, row.of_called_state, *row.weights) for row in rows),
            gain,
            float(np.median(psnrs)),
            promised(psnrs, self._prompts),
            len(psnrs),
            self._prompts,
        )

    def _best_pattern(self, defaults: list[Recording]) -> tuple[Pattern, list[Recording]]:
        """Real runs decide, as no replay shows how a model magnifies an early error. Return the best with its runs."""
        cases, half = self._cases, len(self._cases) // 2
        replay = Replay(self._run, [case.own for case in cases], defaults)

        @functools.cache
        def trial(calls: Pattern) -> list[Recording]:
            rows = replay.fitted(list(rows_for(self._run, calls)))
            return [self._under(rows, case) for case in cases[:half]]

        def distance(calls: Pattern) -> float:
            return typical([self._distances(trial(calls))])

        later, usual, sooner, soonest = (self._pattern(self._run, steps * _TILT_STEP) for steps in (-1, 0, 1, 2))
        best = min(usual, sooner, soonest if distance(sooner) < distance(usual) else later, key=distance)
        return best, trial(best) + [self._under(trial(best)[0].plan.rows, case) for case in cases[half:]]

    def _fitted(self, calls: Pattern, tried: list[Recording]) -> tuple[tuple[ForecastRow, ...], list[Recording]]:
        """The rows from all the runs, and each run under rows that were fitted without its prompt."""
        default = list(rows_for(self._run, calls))
        folds = [case.prompt if self._prompts > 1 else case.seed for case in self._cases]

        def rows_without(fold: int | None) -> tuple[ForecastRow, ...]:
            kept = [index for index, each in enumerate(folds) if each != fold]
            replay = Replay(self._run, [self._cases[each].own for each in kept], [tried[each] for each in kept])
            return replay.fitted(default)

        rows = {fold: rows_without(fold) for fold in {*folds, None}}
        return rows[None], [self._under(rows[fold], case) for fold, case in zip(folds, self._cases, strict=True)]
