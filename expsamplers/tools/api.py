"""`calibrate` and `compare`, which take a pipeline or a bare model. Only a pipeline makes them import diffusers."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from expsamplers.calibration.calibrator import Calibrator, distinct_steps, read_budgets
from expsamplers.calibration.forecasts import USUAL_SPEEDUPS, check_psnr
from expsamplers.calibration.metrics import Metric
from expsamplers.calibration.progress import Progress, progress_bar
from expsamplers.calibration.runner import Arguments, ModelRunner, Runner, check_calls
from expsamplers.calibration.samplers import forecast_samplers, our_samplers
from expsamplers.core.grids import check_steps
from expsamplers.core.schedules import Schedule, check_schedule
from expsamplers.forecasting.planner import check_speedup
from expsamplers.runtime.loop import time_format
from expsamplers.runtime.thresholding import Threshold
from expsamplers.solvers.calibration import Calibration, CalibrationSource, as_calibration
from expsamplers.solvers.fits import LEAST_PSNR, duration
from expsamplers.solvers.request import check_guidance
from expsamplers.tools import matching
from expsamplers.tools.advice import recommendation
from expsamplers.tools.benchmark import REFERENCE_STEPS, Benchmark
from expsamplers.tools.forecast_api import fitted_forecasts
from expsamplers.tools.model_workload import ModelWorkload
from expsamplers.tools.workloads import Workload
lazy from expsamplers.hosts.diffusers.attaching import can_swap, own_scheduler
lazy from expsamplers.hosts.diffusers.borrowing import PipelineRunner, borrowed
lazy from expsamplers.hosts.diffusers.caches import check_no_cache
lazy from expsamplers.hosts.diffusers.wrapping import suspended
lazy from expsamplers.tools.perception import DINOV2, PerceptualDistance
lazy from expsamplers.tools.pipeline_workload import PipelineWorkload
lazy from expsamplers.tools.report import Comparison

MAX_BASELINE_STEPS = 1000
_BARE_BASELINE = "DPM++ 2M Karras"
_USUAL_SPEEDUPS = (2, 3)
_JUDGING = ((500_000, 4), (600_000, 8))  # the seeds' offset and the least images: to search on, and to confirm on


def _model_runner(
    model: Any,
    schedule: Schedule | None,
    like: Tensor | Sequence[Tensor] | None,
    prediction: str | None,
    threshold: Threshold | None,
    integers: bool,
    guidance: float | None,
) -> ModelRunner | None:
    """None for a pipeline."""
    if schedule is None and like is None and guidance is None and hasattr(model, "scheduler"):
        return None
    likes = tuple(like) if isinstance(like, list | tuple) else () if like is None else (like,)
    if schedule is None or not likes:
        raise TypeError("this needs a pipeline with a scheduler, or a model(x, t) with schedule= and like=")
    check_schedule(schedule)
    check_guidance(guidance)
    formats = [time_format(each, integers) for each in likes]
    return ModelRunner(model, likes, schedule, prediction or schedule.usual_prediction, threshold, formats[0], guidance)


def _workload(
    pipe: Any, bare: ModelRunner | None, baseline: Any, calls: Sequence[Arguments], seed: int, cache: Path | None = None
) -> Workload:
    if bare:
        if cache:
            raise ValueError("only a pipeline's runs can be cached")
        return ModelWorkload(bare, _BARE_BASELINE if baseline is None else baseline, calls, seed)
    if baseline is not None:
        raise ValueError("baseline= is for a bare model; a pipeline's baseline is its own scheduler")

    return PipelineWorkload(pipe, calls, seed, cache)


@contextmanager
def _runner(pipe: Any, bare: ModelRunner | None, integer_timesteps: bool) -> Iterator[Runner]:
    if bare:
        yield bare
        return

    check_no_cache(pipe, "so the model cannot be measured")
    with suspended(pipe):
        yield PipelineRunner(pipe, integer_timesteps)


def _check_baseline_steps(steps: int) -> None:
    if check_steps(steps) > MAX_BASELINE_STEPS:
        raise ValueError(f"the baseline may take at most {MAX_BASELINE_STEPS:,} steps, not {steps:,}")


def calibrate(
    pipe: Any,
    steps: int | Sequence[int] | None = None,
    calls: Sequence[Arguments] = ({},),
    *,
    match_steps: int | None = None,
    psnr: float = LEAST_PSNR,
    metric: Metric | None = None,
    images: int | None = None,
    seed: int = 0,
    progress: bool = True,
    integer_timesteps: bool = False,
    schedule: Schedule | None = None,
    like: Tensor | Sequence[Tensor] | None = None,
    prediction: str | None = None,
    threshold: Threshold | None = None,
    guidance: float | None = None,
    baseline: Any = None,
) -> Calibration:
    """Measure a model, so that any request can be served in fewer calls. It needs no gradients.

    Args:
        pipe: A diffusers pipeline, whose scheduler is put back afterwards; or a `model(x, t)` as for `sample()`.
            Where our scheduler cannot be measured, it gets only forecasts, and `steps` is refused.
        steps: Numbers of calls that get a fitted plan as well, each at most 50; `()` for the profile alone.
            By default 5 and 10, or with `match_steps` the count that it finds.
        calls: The keyword arguments of each pipeline call, or of the model. For a `Guidance`, they replace its
            attributes, such as `condition` and `scale`. Vary the prompt and the guidance as real use will.
        match_steps: Also find the fewest calls that are as accurate as your own scheduler at this many steps, judged on
            the last third of `calls`. For a pipeline, also run `calibrate_forecast` at these steps. The answers are
            the result's `match`.
        psnr: As for `calibrate_forecast`.
        metric: What "as accurate" means: `metric(samples, reference)` gives a number for each sample, or one for all,
            and less is better. By default, the RMS distance.
        images: How many reference images to make at each guidance scale. By default, what the usual cost pays for.
        seed: Run i uses seed + i. Judge the result on other seeds.
        progress: Show a progress bar.
        integer_timesteps: Keep to whole timesteps, for a model with a learned time table.
        schedule: For a bare model, as for `sample()`.
        like: For a bare model, a tensor with the shape, dtype and device of one batch of noise; or a list of them,
            for several shapes. As many `calls` as shapes are taken in pairs.
        prediction: For a bare model, as for `sample()`.
        threshold: For a bare model, as for `sample()`.
        guidance: For a bare model, as for `sample()`.
        baseline: For a bare model with `match_steps`, what you use now: a method's name, a diffusers scheduler, or a
            function `loop(model, noise, steps)` that returns the samples. By default DPM++ 2M Karras.
    """
    budgets = read_budgets((() if match_steps else (5, 10)) if steps is None else steps, images)
    check_calls(calls)
    check_psnr(psnr)
    if match_steps is None and (metric or baseline is not None):
        raise ValueError("metric and baseline judge a match, so they need match_steps")
    bare = _model_runner(pipe, schedule, like, prediction, threshold, integer_timesteps, guidance)
    calls = kept_out = all_calls = bare.at_each_shape(calls) if bare else calls
    if match_steps is not None:
        _check_baseline_steps(match_steps)

    def forecasts(counter: Progress) -> Calibration:
        own_calls = [{**call, "num_inference_steps": match_steps} for call in all_calls] if match_steps else all_calls
        with borrowed(pipe, own_scheduler(pipe)):
            return fitted_forecasts(pipe, own_calls, USUAL_SPEEDUPS, psnr, images, seed, counter)

    wants_plans = steps is not None and bool(budgets)
    if not (bare or wants_plans or can_swap(pipe)):
        with progress_bar(progress) as counter:
            return matching.with_forecasts(None, forecasts(counter), match_steps)
    with _runner(pipe, bare, integer_timesteps) as runner, progress_bar(progress) as counter:
        if match_steps is None:
            return Calibrator(runner, calls, budgets, images, seed, counter).fit(*budgets)
        if bare and len(bare.likes) > 1:  # every shape is measured, and the last is judged
            kept_out = bare.of_one_shape(calls)
        elif split := len(calls) // 3:
            calls, kept_out = calls[:-split], calls[-split:]

        def workloads(batch: int) -> list[Workload]:
            counts = [(offset, math.ceil(least / batch)) for offset, least in _JUDGING]
            judged = [
                (offset, [kept_out[run * max(len(kept_out), n) // n % len(kept_out)] for run in range(n)])
                for offset, n in counts
            ]
            return [_workload(pipe, bare, baseline, each, seed + offset) for offset, each in judged]

        def later_calls(batch: int) -> int:
            return matching.expected_calls(workloads(batch), match_steps)

        workloads(1)  # refuses what cannot be compared, before the long part
        calibrator = Calibrator(runner, calls, budgets, images, seed, counter, later_calls)
        calibrator.fit(*budgets)
        judged = workloads(calibrator.batch)
        matched = matching.match(calibrator, judged, match_steps, metric, counter.count)
        return matching.with_forecasts(matched, forecasts(counter), match_steps) if judged[0].can_forecast else matched


def compare(
    pipe: Any,
    steps: int | Sequence[int] = (5, 10),
    calls: Sequence[Arguments] = ({},),
    *,
    calibration: CalibrationSource = None,
    baseline_steps: int = 30,
    speedups: Sequence[float] | None = None,
    metric: Metric | None = None,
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
    prediction: str | None = None,
    threshold: Threshold | None = None,
    guidance: float | None = None,
    baseline: Any = None,
) -> Comparison:
    """Measure how far our samplers, forecasts and some rivals are from the converged samples, and from your own.

    Args:
        pipe: A diffusers pipeline, which is left as it was; or a `model(x, t)` as for `sample()`.
        steps: The numbers of calls at which ours run. An edit takes its strength's share of them.
        calls: The keyword arguments of each pipeline call, or of the model. Each runs once for each sampler.
        calibration: Run this too. By default, the one that the pipeline's scheduler holds, if any.
        baseline_steps: The steps of your own scheduler. Every error is also given as a change from its error.
        speedups: Forecasts to run, beside diffusers' caches if the model has them. For a pipeline, 2 and 3 by default.
        metric: What stands in the error's place, as for `calibrate`.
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
        guidance: For a bare model, as for `sample()`.
        baseline: For a bare model, as for `calibrate`.
    """

    if not (budgets := distinct_steps(steps)):
        raise ValueError("steps must hold at least one number of calls")
    _check_baseline_steps(baseline_steps)
    bare = _model_runner(pipe, schedule, like, prediction, threshold, integer_timesteps, guidance)
    if bare and len(bare.likes) > 1:
        raise ValueError("compare one shape at a time")
    workload = _workload(pipe, bare, baseline, calls, seed, None if cache is None else Path(cache))
    measured = as_calibration(calibration) or workload.calibration
    if measured:
        workload.check(measured)
    distance = None
    if perceptual:
        distance = PerceptualDistance(DINOV2 if perceptual is True else perceptual)
    for_attach = measured if measured and measured.schedule else None
    ours = our_samplers([methods] if isinstance(methods, str) else methods, for_attach) if workload.can_swap else []
    if speedups and not workload.can_forecast:
        raise ValueError("speedups need a pipeline whose model calls can be forecast")
    speedups = (_USUAL_SPEEDUPS if workload.can_forecast else ()) if speedups is None else speedups
    speedups = sorted(set(map(check_speedup, speedups)))
    forecasts = forecast_samplers(workload.own, speedups, measured if measured and measured.forecasts else None)
    benchmark = Benchmark(
        workload, ours, budgets, baseline_steps, full, check_steps(reference_steps), forecasts, metric
    )
    if progress:
        cost = benchmark.cost()
        tqdm.write(f"This takes {cost:,} model calls: about {duration(cost * benchmark.seconds_per_call())}.")
    results = benchmark.run(progress)
    name = repr(os.fspath(calibration)) if isinstance(calibration, str | os.PathLike) else "calibration"
    samplers = ours + forecasts + forecast_samplers(workload.own, speedups, None)
    return Comparison.of(results, recommendation(results, samplers, name, not bare), workload, distance)
