"""`calibrate_forecast`, which takes a pipeline or a loop of one's own. Only a pipeline makes it import diffusers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from expsamplers.calibration.forecasts import USUAL_SPEEDUPS, fit_forecasts
from expsamplers.calibration.progress import Progress, progress_bar
from expsamplers.calibration.recordings import Pictures
from expsamplers.calibration.runner import Arguments, check_calls
from expsamplers.runtime.noise import check_seed, seeded_globally
from expsamplers.solvers.calibration import Calibration
from expsamplers.solvers.fits import LEAST_PSNR
lazy from expsamplers.hosts.diffusers.borrowing import generate_pictures
lazy from expsamplers.hosts.diffusers.traits import traits_of


def calibrate_forecast(
    pipe: Any,
    calls: Sequence[Arguments] = ({},),
    speedups: float | Sequence[float] = USUAL_SPEEDUPS,
    psnr: float = LEAST_PSNR,
    images: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Calibration:
    """Fit forecasts on your own runs, and find out how near they keep pictures that they have not seen.

    It costs at most 35 of your ordinary generations for one speed-up, and 15 for each further one. Print the result
    for its promises; its `recommended_speedup` is the greatest whose promise reaches `psnr`.

    Args:
        pipe: A diffusers pipeline with your own scheduler, which is left as it was. Or a function
            `loop(generator, **call)` that draws its noise from the generator, steps through an `es.Forecaster` or a
            `k_forecast` sampler, and returns the samples.
        calls: Calls as you make them, each with its `num_inference_steps`. They are reused with new seeds. A promise
            holds for prompts like these, so give a dozen or more varied ones.
        speedups: Those to fit.
        psnr: The decibels that nine new pictures in ten must reach, for a speed-up to be recommended.
        images: How many of your own pictures to record. By default, what the usual cost pays for.
        seed: Run i uses seed + i.
        progress: State the cost, and show a progress bar.
    """
    with progress_bar(progress) as counter:
        return fitted_forecasts(pipe, calls, speedups, psnr, images, seed, counter)


def fitted_forecasts(
    pipe: Any,
    calls: Sequence[Arguments],
    speedups: float | Sequence[float],
    psnr: float,
    images: int | None,
    seed: int,
    progress: Progress,
) -> Calibration:
    check_calls(calls, reserved=("latents",))
    check_seed(seed)
    if hasattr(pipe, "scheduler") and hasattr(pipe, "components"):
        calibration = fit_forecasts(partial(generate_pictures, pipe), calls, speedups, psnr, images, seed, progress)
        return replace(calibration, architecture=traits_of(pipe).architecture)
    if not callable(pipe):
        raise TypeError(
            f"this needs a diffusers pipeline or a function loop(generator, **call), not a {type(pipe).__name__}"
        )
    return fit_forecasts(partial(_run_loop, pipe), calls, speedups, psnr, images, seed, progress)


def _run_loop(loop: Any, arguments: Arguments, seed: int) -> Pictures:
    with seeded_globally(seed), torch.no_grad():
        samples = loop(**{**arguments, "generator": torch.Generator().manual_seed(seed)})
    if not isinstance(samples, torch.Tensor):
        raise TypeError(f"the loop must return its samples as a tensor, not a {type(samples).__name__}")
    return Pictures(samples)
