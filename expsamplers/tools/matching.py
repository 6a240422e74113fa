"""Both answers about the user's own setting: the fewest calls that are as accurate, and the fastest close forecast."""

import bisect
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from expsamplers.calibration.calibrator import Calibrator
from expsamplers.calibration.metrics import Metric, image_errors, is_as_accurate
from expsamplers.calibration.samplers import our_samplers
from expsamplers.solvers.calibration import Calibration, UnusedCalibrationWarning
from expsamplers.solvers.fits import KeptPictures, Match
from expsamplers.tools.judge import Judge
from expsamplers.tools.results import Measurement
from expsamplers.tools.workloads import Workload

_FIRST_ORDER = ("DDIM", "DDPM", "Euler")


def reference_steps(workload: Workload, baseline_steps: int) -> int:
    """Enough for the reference's own error to be a small part of the baseline's."""
    is_first_order = any(word in workload.rivals[0].name for word in _FIRST_ORDER)
    return max(40, baseline_steps) if is_first_order else max(80, 3 * baseline_steps)


def expected_calls(workloads: Sequence[Workload], baseline_steps: int) -> int:
    """Roughly: on each, the reference, the baseline with and without its noise, and the search."""
    return sum(len(each.calls) * (reference_steps(each, baseline_steps) + 4 * baseline_steps) for each in workloads)


def match(
    calibrator: Calibrator,
    workloads: Sequence[Workload],
    baseline_steps: int,
    metric: Metric | None,
    on_call: Callable[[], object],
) -> Calibration:
    """Search on the first workload, and confirm on the second. What is confirmed is what the calibration then runs."""
    search, confirm = (
        Judge(each, baseline_steps, reference_steps(each, baseline_steps), metric, on_call) for each in workloads
    )
    _check_set_up(search)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnusedCalibrationWarning)  # a search tries what the calibration does not serve
        calibration, ours = _fewest_steps(calibrator, search, confirm)
    baseline, closeness = confirm.baseline, confirm.closeness(ours.latents)
    found = Match(
        ours.steps,
        ours.error,
        baseline.sampler,
        math.ceil(baseline.calls),
        baseline.error,
        ours.seconds,
        baseline.seconds,
        calls=math.ceil(
            ours.calls if is_as_accurate(ours.errors, baseline.errors) else max(ours.calls, baseline.calls)
        ),
        distance=closeness.distance,
        psnr=closeness.psnr,
    )
    return replace(calibration, match=found)


def _check_set_up(judge: Judge) -> None:
    """Any number of calls would match a baseline that solves another equation than we do."""
    reference = judge.reference(judge.baseline_steps)
    is_apart = image_errors(judge.baseline.latents, reference).mean() > 0.7 * float(reference.std())
    if judge.workload.is_baseline_foreign and judge.baseline_steps >= 4 and is_apart:
        raise ValueError(
            "your baseline's samples are nothing like those that the schedule and the prediction give; check both. "
            "A flow that takes t = 0 as noise needs FlowMatching(noise_at_zero=True)"
        )


def _fewest_steps(calibrator: Calibrator, search: Judge, confirm: Judge) -> tuple[Calibration, Measurement]:
    asked, strength = calibrator.calibration, search.workload.strength
    most = math.ceil(search.baseline.calls / strength)
    most_fitted = min(profile.most_calls for profile in asked.profiles) if strength == 1 else 0

    def accepts(steps: int) -> bool:
        measured = search.measure(our_samplers(calibration=asked)[-1], steps)
        return is_as_accurate(measured.errors, search.baseline.errors)

    # The answer is seldom above a third of the baseline's calls, and each try costs as many as it has.
    counts = range(math.ceil(1 / strength), most)
    third = len(counts) // 3
    bounds = (0, third) if counts and accepts(counts[third]) else (min(third + 1, len(counts)), len(counts))
    steps = counts.start + bisect.bisect(counts, False, *bounds, key=accepts)
    while True:
        calibration = asked
        if steps <= most_fitted and steps < most:
            fits = calibrator.fit(steps).fits
            calibration = replace(asked, fits=tuple(fit for fit in fits if fit.steps == steps or fit in asked.fits))
        ours = confirm.measure(our_samplers(calibration=calibration)[-1], steps)
        if is_as_accurate(ours.errors, confirm.baseline.errors) or steps >= most:
            return calibration, ours
        steps = min(most, steps + 1 + steps // 10)


def with_forecasts(matched: Calibration | None, fitted: Calibration, steps: int | None) -> Calibration:
    """The two calibrations as one. Without `matched`, our sampler cannot run, and so saves nothing."""
    if steps is None:
        return fitted
    speedup = fitted.recommended_speedup
    fits = [fit for fit in fitted.forecasts if fit.speedup == speedup]
    calls, psnr = (len(fits[0].calls), min(fit.promised_psnr for fit in fits)) if fits else (steps, fitted.least_psnr)
    found = (matched and matched.match) or Match(steps, 0.0, "your scheduler", steps, 0.0, 0.0, 0.0)
    found = replace(found, forecast=KeptPictures(fitted.least_psnr, speedup, calls, psnr))
    return replace(matched or fitted, match=found, forecasts=fitted.forecasts, least_psnr=fitted.least_psnr)
