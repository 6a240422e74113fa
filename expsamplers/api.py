"""`calibrate` and `compare`, which take a pipeline or a bare model. Only a pipeline makes them import diffusers."""

import os
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from expsamplers.calibration.calibrator import Calibrator
from expsamplers.calibration.runner import Arguments, ModelRunner, Runner, check_calls
from expsamplers.core.grids import check_steps
from expsamplers.core.schedules import Schedule
from expsamplers.evaluation.benchmark import REFERENCE_STEPS, Benchmark
from expsamplers.evaluation.matching import match
from expsamplers.evaluation.samplers import our_samplers
from expsamplers.evaluation.workloads import ModelWorkload, Workload
from expsamplers.planning.calibration import Calibration, CalibrationSource, as_calibration
from expsamplers.runtime.loop import time_format
from expsamplers.runtime.thresholding import Threshold

if TYPE_CHECKING:
    from expsamplers.evaluation.report import Comparison

MAX_STEPS = 50
MAX_BUDGETS = 16
MAX_IMAGES = 10_000
MAX_BASELINE_STEPS = 1000
_BARE_BASELINE = "DPM++ 2M Karras"
_JUDGED_IMAGES = 8
_JUDGING_SEEDS = (500_000, 600_000)


def _model_runner(
    model: Any,
    schedule: Schedule | None,
    like: Tensor | None,
    prediction: str,
    threshold: Threshold | None,
    integers: bool,
) -> ModelRunner | None:
    """None for a pipeline."""
    if schedule is not None and like is not None:
        return ModelRunner(model, like, schedule, prediction, threshold, time_format(like, integers))
    if schedule is None and like is None and hasattr(model, "scheduler"):
        return None
    raise TypeError("this needs a pipeline with a scheduler, or a model(x, t) with schedule= and like=")


def _workload(
    pipe: Any,
    bare: ModelRunner | None,
    baseline: str | None,
    calls: Sequence[Arguments],
    seed: int,
    cache: Path | None = None,
) -> Workload:
    if bare:
        if cache:
            raise ValueError("only a pipeline's runs can be cached")
        return ModelWorkload(bare, baseline or _BARE_BASELINE, calls, seed)
    if baseline:
        raise ValueError("baseline= is for a bare model; a pipeline's baseline is its own scheduler")
    from expsamplers.evaluation.pipeline_workload import PipelineWorkload

    return PipelineWorkload(pipe, calls, seed, cache)


def _budgets(steps: int | Sequence[int]) -> list[int]:
    return sorted({check_steps(count) for count in np.array(steps, dtype=object).flatten()})


def _check_baseline_steps(steps: int) -> None:
    if check_steps(steps) > MAX_BASELINE_STEPS:
        raise ValueError(f"the baseline may take at most {MAX_BASELINE_STEPS:,} steps, not {steps:,}")


def calibrate(
    pipe: Any,
    steps: int | Sequence[int] | None = None,
    calls: Sequence[Arguments] = ({},),
    *,
    match_steps: int | None = None,
    images: int | None = None,
    seed: int = 0,
    progress: bool = True,
    integer_timesteps: bool = False,
    schedule: Schedule | None = None,
    like: Tensor | None = None,
    prediction: str = "epsilon",
    threshold: Threshold | None = None,
    baseline: str | None = None,
) -> Calibration:
    """Measure a model, so that any request can be served in fewer calls. It needs no gradients.

    Args:
        pipe: A diffusers pipeline, whose scheduler is put back afterwards; or a `model(x, t)` as for `sample()`.
        steps: Numbers of calls that get a fitted plan as well, each at most 50; `()` for the profile alone.
            By default 5 and 10, or with `match_steps` the count that it finds.
        calls: The keyword arguments of each pipeline call, or of the model. For a `Guidance`, they replace its
            attributes, such as `condition` and `scale`. Vary the prompt and the guidance as real use will.
        match_steps: Also find the fewest calls whose error is no higher than that of your own scheduler at this many
            steps. The last third of `calls` is kept out to judge that. The answer is the result's `match`.
        images: How many reference images to make at each guidance scale. By default, what the usual cost pays for.
        seed: Run i uses seed + i. Judge the result on other seeds.
        progress: Show a progress bar.
        integer_timesteps: Keep to whole timesteps, for a model with a learned time table.
        schedule: For a bare model, as for `sample()`.
        like: For a bare model, a tensor with the shape, dtype and device of one batch of noise.
        prediction: For a bare model, as for `sample()`.
        threshold: For a bare model, as for `sample()`.
        baseline: For a bare model with `match_steps`, the name of the method to match. By default DPM++ 2M Karras.
    """
    budgets = _budgets((() if match_steps else (5, 10)) if steps is None else steps)
    if len(budgets) > MAX_BUDGETS or max(budgets, default=0) > MAX_STEPS:
        raise ValueError(
            f"steps must hold at most {MAX_BUDGETS} budgets of at most {MAX_STEPS} calls each, not {steps}"
        )
    if images is not None and not (isinstance(images, Integral) and 2 <= images <= MAX_IMAGES):
        raise ValueError(
            f"images must be at least 2, so that each checks the other, and at most {MAX_IMAGES:,}; not {images!r}"
        )
    check_calls(calls)
    runner: Runner | None
    runner = bare = _model_runner(pipe, schedule, like, prediction, threshold, integer_timesteps)
    if runner is None:
        from expsamplers.scheduler.borrowing import PipelineRunner

        runner = PipelineRunner(pipe, integer_timesteps)

    with tqdm(unit="call", desc="Calibrating", disable=not progress, delay=1) as bar:
        if match_steps is not None:
            _check_baseline_steps(match_steps)
            split = len(calls) - len(calls) // 3
            calls, kept_out = calls[:split], calls[split:] or calls
            _workload(pipe, bare, baseline, kept_out, seed)  # refuses what cannot be compared, before the long part
        calibrator = Calibrator(runner, calls, budgets, images, seed, bar)
        for count in budgets:
            calibrator.fit(count)
        if match_steps is None:
            return calibrator.calibration
        bar.total, runs = None, max(2, _JUDGED_IMAGES // calibrator.batch)
        judged = [kept_out[run * max(len(kept_out), runs) // runs % len(kept_out)] for run in range(runs)]
        workloads = [_workload(pipe, bare, baseline, judged, seed + offset) for offset in _JUDGING_SEEDS]
        return match(calibrator, workloads, match_steps, bar.update)


def compare(
    pipe: Any,
    steps: int | Sequence[int] = (5, 10),
    calls: Sequence[Arguments] = ({},),
    *,
    calibration: CalibrationSource = None,
    baseline_steps: int = 30,
    methods: Sequence[str] = (),
    full: bool = False,
    perceptual: bool | str = False,
    reference_steps: int = REFERENCE_STEPS,
    seed: int = 1000,
    cache: str | os.PathLike[str] | None = None,
    progress: bool = True,
    integer_timesteps: bool = False,
    schedule: Schedule | None = None,
    like: Tensor | None = None,
    prediction: str = "epsilon",
    threshold: Threshold | None = None,
    baseline: str | None = None,
) -> "Comparison":
    """Measure our samplers, your own scheduler and some rivals against a converged run from the same noise.

    Args:
        pipe: A diffusers pipeline, which is left as it was; or a `model(x, t)` as for `sample()`.
        steps: The numbers of calls at which ours run.
        calls: The keyword arguments of each pipeline call, or of the model. Each runs once for each sampler.
        calibration: Run this too. By default, the one that the pipeline's scheduler holds, if any.
        baseline_steps: The steps of your own scheduler. Every error is also given as a change from its error.
        methods: More samplers of ours, by name.
        full: Run every stock setting, at more budgets. Otherwise only a short list runs.
        perceptual: Also give the DINOv2 distance between the decoded pictures. A string names another such network.
        reference_steps: The calls of the converged run.
        seed: Entry i of `calls` uses seed + i. The default is far from `calibrate`'s.
        cache: A folder in which to keep the reference's and the rivals' runs, for a pipeline.
        progress: State the cost, and show a progress bar.
        integer_timesteps: For a bare model, as for `sample()`.
        schedule: For a bare model, as for `sample()`.
        like: For a bare model, a tensor with the shape, dtype and device of one batch of noise.
        prediction: For a bare model, as for `sample()`.
        threshold: For a bare model, as for `sample()`.
        baseline: For a bare model, the name of the method that you use now. By default DPM++ 2M Karras.
    """
    from expsamplers.evaluation.report import Comparison  # imports matplotlib

    if not (budgets := _budgets(steps)):
        raise ValueError("steps must hold at least one number of calls")
    _check_baseline_steps(baseline_steps)
    bare = _model_runner(pipe, schedule, like, prediction, threshold, integer_timesteps)
    workload = _workload(pipe, bare, baseline, calls, seed, None if cache is None else Path(cache))
    measured = as_calibration(calibration) or workload.calibration
    if measured:
        workload.check(measured)
    distance = None
    if perceptual:
        from expsamplers.evaluation.perception import DINOV2, PerceptualDistance  # imports transformers

        distance = PerceptualDistance(DINOV2 if perceptual is True else perceptual)
    ours = our_samplers([methods] if isinstance(methods, str) else methods, measured)
    benchmark = Benchmark(workload, ours, budgets, baseline_steps, full, check_steps(reference_steps))
    if progress:
        cost = benchmark.cost()
        tqdm.write(f"This takes {cost:,} model calls: about {cost * benchmark.seconds_per_call() / 60:.1f} min.")
    return Comparison.of(benchmark.run(progress), workload, distance)
