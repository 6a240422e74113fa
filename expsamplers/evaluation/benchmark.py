"""The runs that a comparison takes."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from tqdm.auto import tqdm

from expsamplers.evaluation.metrics import image_errors
from expsamplers.evaluation.results import Measurement, Results
from expsamplers.evaluation.samplers import Sampler
from expsamplers.evaluation.workloads import Outcome, Workload, synchronised_clock

REFERENCE_STEPS = 200
_LADDER = (2, 3, 4, 5, 7, 10, 14, 20, 28, 40, 56, 80, 112, 160)


def measurement(sampler: Sampler, steps: int, outcome: Outcome, reference: Tensor) -> Measurement:
    errors = image_errors(outcome.latents, reference)
    return Measurement(sampler.name, steps, outcome.calls, errors, outcome.seconds / len(errors), outcome.latents)


def converged(workload: Workload, steps: int, on_call: Callable[[], object]) -> Tensor:
    reference = workload.run_cached(workload.reference, steps, on_call).latents
    if not reference.isfinite().all():
        raise ValueError("the reference run is not finite; try the model in float32")
    return reference


@dataclass
class Benchmark:
    """Rivals also run at twice our budgets, to find equal error. A full sweep runs them all, on a finer ladder."""

    workload: Workload
    ours: Sequence[Sampler]
    steps: Sequence[int]
    baseline_steps: int
    full: bool = False
    reference_steps: int = REFERENCE_STEPS
    rival_steps: Sequence[int] = ()  # in place of that ladder

    @cached_property
    def rival_runs(self) -> list[tuple[Sampler, int]]:
        low, high = min(self.steps) / 2, max(self.steps) * 2
        between = (rung for rung in _LADDER if low <= rung <= high) if self.full else (2 * each for each in self.steps)
        budgets = self.rival_steps or sorted({*self.steps, *between, high})
        rivals = [rival for rival in self.workload.rivals if self.full or rival.is_usual]
        return [(rival, steps) for steps in budgets for rival in rivals]

    def cost(self) -> int:
        """The model calls that are still to be made."""
        workload, baseline = self.workload, (self.workload.rivals[0], self.baseline_steps)
        cacheable = [
            (workload.reference, self.reference_steps),
            baseline,
            *(run for run in self.rival_runs if run != baseline),
        ]
        missing = sum(steps for sampler, steps in cacheable if not workload.cached(sampler, steps))
        return (missing + len(self.ours) * sum(self.steps)) * len(workload.calls)

    def seconds_per_call(self) -> float:
        """An estimate from the last four calls of a short run."""
        times: list[float] = []
        self.workload.run_one(self.ours[0], 6, 0, lambda state: times.append(synchronised_clock(state)))
        return (times[-1] - times[-5]) / 4

    def run(self, progress: bool = True) -> Results:
        workload, own = self.workload, self.workload.rivals[0]
        with tqdm(total=self.cost(), unit="call", disable=not progress, mininterval=1, delay=1) as bar:
            # Ours first: a calibration for another model should fail before the long part.
            ours = [(each, steps, workload.run(each, steps, bar.update)) for each in self.ours for steps in self.steps]
            reference = converged(workload, self.reference_steps, bar.update)

            def measure(sampler: Sampler, steps: int) -> Measurement:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    return measurement(sampler, steps, workload.run_cached(sampler, steps, bar.update), reference)

            results = Results(reference, measure(own, self.baseline_steps), workload.rivals[1].name)
            results.ours += [measurement(*run, reference) for run in ours]
            for sampler, steps in self.rival_runs:
                try:
                    is_baseline = (sampler, steps) == (own, self.baseline_steps)
                    results.stock.append(results.baseline if is_baseline else measure(sampler, steps))
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # stock schedulers fail on some pipelines, each in its own way
                    results.failures[f"{sampler.name}, {steps} steps"] = repr(error)
        return results
