"""`fit_forecasts`: the one routine behind `calibrate_forecast`, `match_steps` and the node."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np

from expsamplers.calibration.calibrator import MAX_BUDGETS, read_budgets
from expsamplers.calibration.forecast_calibrator import ForecastCalibrator, generations
from expsamplers.calibration.progress import Progress
from expsamplers.calibration.recordings import Generate
from expsamplers.calibration.runner import Arguments
from expsamplers.forecasting.planner import check_speedup
from expsamplers.solvers.calibration import Calibration

USUAL_SPEEDUPS = (2, 3, 5)


def read_speedups(speedups: float | Sequence[float]) -> list[float]:
    checked = sorted({check_speedup(each) for each in np.array(speedups, dtype=object).flatten()})
    if not 1 <= len(checked) <= MAX_BUDGETS or checked[0] == 1:
        raise ValueError(f"speedups must hold 1 to {MAX_BUDGETS} numbers, each above 1, not {speedups!r}")
    return checked


def check_psnr(psnr: object) -> None:
    if not (isinstance(psnr, Real) and 0 < float(psnr) < math.inf):
        raise ValueError(f"psnr must be a positive number of decibels, not {psnr!r}")


def fit_forecasts(
    generate: Generate,
    calls: Sequence[Arguments],
    speedups: float | Sequence[float],
    psnr: float,
    images: int | None,
    seed: int,
    progress: Progress,
) -> Calibration:
    checked = read_speedups(speedups)
    check_psnr(psnr)
    read_budgets((), images)
    if not images:
        progress.say(f"Fitting forecasts costs at most {generations(len(checked))} of your ordinary generations.")
    calibrator = ForecastCalibrator(generate, calls, checked, images, seed, progress)
    return Calibration(None, calibrator.shape, (), (), forecasts=calibrator.fit(), least_psnr=float(psnr))
