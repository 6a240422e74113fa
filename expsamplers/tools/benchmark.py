"""The runs that a comparison takes."""

import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from tqdm.auto import tqdm

from expsamplers.calibration.metrics import Metric
from expsamplers.calibration.samplers import Sampler
from expsamplers.tools.judge import Judge
from expsamplers.tools.results import Measurement, Results
from expsamplers.tools.workloads import Workload, synchronised_clock

REFERENCE_STEPS = 200
_LADDER = (2, 3, 4, 5, 7, 10, 14, 20, 28, 40, 56, 80, 112, 160)


@dataclass
class Benchmark:
    """Rivals also run at twice our budgets, to find equal error. A full sweep runs them all, on a finer ladder.

    `forecasts` run at the baseline's steps, and beside them diffusers' caches, if the model has any.
    """

    workload: Workload
    ours: Sequence[Sampler]
    steps: Sequence[int]
    baseline_steps: int
    full: bool = False
    reference_steps: int = REFERENCE_STEPS
    forecasts: Sequence[Sampler] = ()
    metric: Metric | None = None

    @cached_property
    def rival_runs(self) -> list[tuple[Sampler, int]]:
        if not self.workload.can_swap:  # the only rival is fewer steps
            return [
                (self.workload.own, math.ceil(self.baseline_steps / (each.speedup or 1))) for each in self.forecasts
            ]
        low, high = min(self.steps) / 2, max(self.steps) * 2
        between = (rung for rung in _LADDER if low <= rung <= high) if self.full else (2 * each for each in self.steps)
        rivals = [rival for rival in self.workload.rivals if self.full or rival.is_usual]
        budgets = [each for each in sorted({*self.steps, *between, high}) if each * self.workload.strength >= 1]
        return [(rival, steps) for steps in budgets for rival in rivals]

    def cost(self) -> int:
        """About how many model calls are still to be made, apart from those of any caches."""
        workload = self.workload
        cacheable = [*((each, self.baseline_steps) for each in (workload.own, workload.rivals[0])), *self.rival_runs]
        distinct = {(sampler.name, steps): (sampler, steps) for sampler, steps in cacheable}.values()
        missing = sum(steps for sampler, steps in distinct if not workload.cached(sampler, steps))
        references = len({steps for _, steps in cacheable}) if workload.strength < 1 else 1
        if workload.can_swap and not workload.cached(workload.reference, self.reference_steps):
            missing += references * self.reference_steps
        forecasts = sum(math.ceil(self.baseline_steps / (each.speedup or 1)) for each in self.forecasts)
        return round((missing + forecasts + len(self.ours) * sum(self.steps)) * len(workload.calls) * workload.strength)

    def seconds_per_call(self) -> float:
        """An estimate from the later calls of a short run."""
        times = [time.perf_counter()]
        steps = math.ceil(6 / self.workload.strength)
        self.workload.run_one(
            [*self.ours, self.workload.own][0], steps, 0, lambda state: times.append(synchronised_clock(state))
        )
        return (times[-1] - times[-5]) / 4

    def run(self, progress: bool = True) -> Results:
        workload = self.workload
        with tqdm(total=self.cost(), unit="call", disable=not progress, mininterval=1, delay=1) as bar:
            judge = Judge(workload, self.baseline_steps, self.reference_steps, self.metric, bar.update)
            # Ours first: a calibration for another model should fail before the long part.
            runs = [(each, steps) for each in self.ours for steps in self.steps]
            outcomes = [workload.run(*run, bar.update) for run in runs]
            results = Results(judge.reference(self.baseline_steps), judge.own, judge.baseline)
            results.ours += [judge.measure(*run, outcome) for run, outcome in zip(runs, outcomes, strict=True)]
            for sampler in self.forecasts:
                row = judge.measure(sampler, self.baseline_steps)
                name = row.sampler.removeprefix("calibrated ") if workload.ignored_calibration else row.sampler
                results.forecasts.append(row._replace(sampler=name))
            results.stock += self._rivals(judge, self.rival_runs, results)
            if self.forecasts:
                caches = [(each, self.baseline_steps) for each in workload.cache_samplers(self.baseline_steps)]
                results.caches += self._rivals(judge, caches, results)
            for row in results.shown():
                results.closeness[row.key] = judge.closeness(row.latents)
        return results

    def _rivals(self, judge: Judge, runs: list[tuple[Sampler, int]], results: Results) -> list[Measurement]:
        measured = []
        for sampler, steps in runs:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    is_baseline = (sampler.name, steps) == results.baseline.key
                    measured.append(results.baseline if is_baseline else judge.rival(sampler, steps))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # stock schedulers and caches fail on some pipelines, each in its own way
                results.failures[f"{sampler.name}, {steps} steps"] = repr(error)
        return measured
