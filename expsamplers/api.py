"""`calibrate()`."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from expsamplers.calibration.fitter import Fitter
from expsamplers.calibration.runner import Arguments, ModelRunner, Runner, check_calls
from expsamplers.core.grids import check_steps
from expsamplers.core.schedules import Schedule
from expsamplers.planning.calibration import Calibration
from expsamplers.runtime.guidance import Guidance
from expsamplers.runtime.loop import time_format
from expsamplers.runtime.thresholding import Threshold

MAX_STEPS = 50
MAX_BUDGETS = 16


def calibrate(
    pipe: Any,
    steps: int | Sequence[int] = (5, 10),
    calls: Sequence[Arguments] = ({},),
    *,
    images: int | None = None,
    seed: int = 0,
    progress: bool = True,
    integer_timesteps: bool = False,
    schedule: Schedule | None = None,
    like: Tensor | None = None,
    prediction: str = "epsilon",
    threshold: Threshold | None = None,
) -> Calibration:
    """Fit a grid and rows to one model, for each number of model calls in `steps`. It needs no gradients.

    Args:
        pipe: A diffusers pipeline, whose scheduler is put back afterwards; or a `model(x, t)` as for `sample()`.
        steps: The budgets to fit, each at most 50.
        calls: The keyword arguments of each pipeline call, or of the model. Vary the prompt and the guidance
            as real use will. They are repeated on fresh seeds, or thinned out, to make up `images`.
        images: How many reference images to make. By default, as many as 1,000 model calls a budget pay for.
        seed: Run i uses seed + i. Judge the result on other seeds.
        progress: Show a progress bar.
        integer_timesteps: Keep to whole timesteps, for a model with a learned time table.
        schedule: For a bare model, as for `sample()`. So are `prediction` and `threshold`.
        like: For a bare model, a tensor with the shape, dtype and device of one batch of noise.
    """
    budgets = sorted({check_steps(count) for count in (steps if isinstance(steps, Sequence) else [steps])})
    if not 1 <= len(budgets) <= MAX_BUDGETS or budgets[-1] > MAX_STEPS:
        raise ValueError(f"steps must hold 1 to {MAX_BUDGETS} budgets of at most {MAX_STEPS} calls each, not {steps}")
    if images is not None and not (isinstance(images, Integral) and images >= 2):
        raise ValueError(f"images must be at least 2, one to fit and one to check, not {images!r}")
    check_calls(calls)
    runner: Runner
    if schedule is not None and like is not None:
        runner = ModelRunner(pipe, like, schedule, prediction, threshold, time_format(like, integer_timesteps))
    elif schedule is None and like is None and hasattr(pipe, "scheduler"):
        from expsamplers.scheduler.borrowing import PipelineRunner  # a bare model needs no diffusers

        runner = PipelineRunner(pipe, integer_timesteps)
    else:
        raise TypeError("calibrate needs a pipeline with a scheduler, or a model(x, t) with schedule= and like=")
    with tqdm(unit="call", desc="Calibrating", disable=not progress, delay=1) as bar:
        calibration = Fitter(runner, calls, budgets, seed, bar).calibrate(images)
    return replace(calibration, guidance=(float(pipe.scale),)) if isinstance(pipe, Guidance) else calibration
