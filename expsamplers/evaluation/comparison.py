"""Our samplers beside the stock ones, on one workload."""

import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from expsamplers.evaluation.metrics import Saving, calls_saved, mean_error
from expsamplers.evaluation.samplers import Sampler, popular_stock, reference_sampler, stock_samplers
from expsamplers.evaluation.workload import Workload

REFERENCE_STEPS = 200
_LADDER = (2, 3, 4, 5, 7, 10, 14, 20, 28, 40, 56, 80, 112, 160)


def _synchronised_clock() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


class Measurement(NamedTuple):
    sampler: str
    steps: int
    error: float
    seconds: float  # per image
    latents: Tensor


@dataclass
class Comparison:
    """What was measured. `failures` says why a stock setting could not run."""

    reference: Tensor
    popular: str
    ours: list[Measurement] = field(default_factory=list)
    stock: list[Measurement] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    def best_stock(self) -> dict[int, Measurement]:
        """The best stock setting at each budget, in hindsight."""
        worst_first = sorted(self.stock, key=lambda measured: (measured.steps, -measured.error))
        return {measured.steps: measured for measured in worst_first}

    def saving(self, measured: Measurement, against: str | None = None) -> Saving:
        """Calls saved against one stock setting, or against the best."""
        baseline = [each for each in self.stock if each.sampler == against] if against else self.best_stock().values()
        return calls_saved(measured.error, measured.steps, {each.steps: each.error for each in baseline})

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values; a figure that is not finite becomes None."""

        def number(value: float) -> float | None:
            return value if math.isfinite(value) else None

        def row(measured: Measurement) -> dict[str, Any]:
            name, steps, error, seconds, _ = measured
            return {"sampler": name, "calls": steps, "error": number(error), "seconds_per_image": seconds}

        def savings(measured: Measurement) -> dict[str, Any]:
            best, popular = self.saving(measured), self.saving(measured, self.popular)
            return {
                "calls_saved": number(best.ratio),
                "calls_saved_bound": best.bound,
                "calls_saved_against_popular": number(popular.ratio),
                "calls_saved_against_popular_bound": popular.bound,
            }

        return {
            "images": len(self.reference),
            "popular": self.popular,
            "ours": [row(measured) | savings(measured) for measured in self.ours],
            "stock": [row(measured) for measured in self.stock],
            "failures": self.failures,
        }


@dataclass
class Benchmark:
    """The runs that a comparison takes. Stock settings also run at half and twice the budgets, to find equal error."""

    workload: Workload
    ours: Sequence[Sampler]
    steps: Sequence[int]
    reference_steps: int = REFERENCE_STEPS

    def _stock_runs(self) -> list[tuple[Sampler, int]]:
        low, high = min(self.steps) / 2, max(self.steps) * 2
        budgets = sorted({*self.steps, high, *(rung for rung in _LADDER if low <= rung <= high)})
        return [(sampler, steps) for steps in budgets for sampler in stock_samplers(self.workload.config)]

    def cost(self) -> int:
        """The model calls that are still to be made."""
        cacheable = [(reference_sampler(self.workload.config), self.reference_steps), *self._stock_runs()]
        missing = sum(steps for sampler, steps in cacheable if not self.workload.is_cached(sampler, steps))
        return (missing + len(self.ours) * sum(self.steps)) * len(self.workload.calls)

    def seconds_per_call(self) -> float:
        """An estimate from the last four calls of a short run."""
        times: list[float] = []
        trial = Workload(self.workload.pipe, self.workload.calls[:1], self.workload.first_seed)
        for sampler in self.ours:
            sampler.build(trial.config)  # a calibration for another model should fail before the long part
        trial.run(self.ours[0], 6, lambda: times.append(_synchronised_clock()))
        return (times[-1] - times[-5]) / 4

    def run(self, progress: bool = True) -> Comparison:
        workload = self.workload
        with tqdm(total=self.cost(), unit="call", disable=not progress, mininterval=1) as bar:
            reference = workload.run_cached(
                reference_sampler(workload.config), self.reference_steps, bar.update
            ).latents
            if not reference.isfinite().all():
                raise ValueError("the reference run is not finite; try the model in float32")
            comparison = Comparison(reference, popular_stock(workload.config))

            def measure(sampler: Sampler, steps: int, run: Any) -> Measurement:
                latents, seconds = run(sampler, steps, bar.update)
                return Measurement(sampler.name, steps, mean_error(latents, reference), seconds / len(latents), latents)

            comparison.ours += [measure(sampler, steps, workload.run) for sampler in self.ours for steps in self.steps]
            for sampler, steps in self._stock_runs():
                try:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")
                        comparison.stock.append(measure(sampler, steps, workload.run_cached))
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # stock schedulers fail on some pipelines, each in its own way
                    comparison.failures[f"{sampler.name}, {steps} calls"] = repr(error)
        return comparison
