"""Choose the `Habits` of a forecast.

Each candidate runs through the pipelines, on seeds and classes that no benchmark uses. The score is the geometric mean
of the distances from the user's own pictures. Each constant in turn takes its best value, given those before.
It takes about five minutes on one core.
"""

import functools
import statistics
from typing import Any
from unittest import mock

from torch import Tensor
from workloads.settings import Setting
from workloads.user_runs import UserRun, forecasts, results

import expsamplers as es
from expsamplers.calibration.metrics import image_errors
from expsamplers.forecasting.planner import HABITS, Habits, choose_forecast
from expsamplers.hosts.diffusers import session

SEED, SPEEDUPS = 5000, (2, 3, 5)
UNGUIDED = [
    UserRun(Setting("cifar", "epsilon", 1), "DDIM", 50),
    UserRun(Setting("latents", "epsilon", 1), "Euler", 50),
    UserRun(Setting("photos", "flow", 1), "flow Euler", 28),
]
SMALL = [
    UserRun(Setting("photos", "epsilon", 4), "Euler", 50),
    UserRun(Setting("latents", "epsilon", 7.5), "DPM++ 2M Karras", 30),
    UserRun(Setting("photos", "flow", 4), "flow Euler", 28),
]
LARGE = [
    UserRun(Setting("latents", "flux", 3.5, 8), "flow Euler", 50),
    UserRun(Setting("photos", "flux", 3.5, 4), "flow Euler", 28),
    UserRun(Setting("photos", "wan", 5, 8), "UniPC", 30),
    UserRun(Setting("latents", "sdxl", 5, 8), "DPM++ 2M Karras", 30),
    UserRun(Setting("photos", "sdxl", 7.5, 4), "PNDM", 50),
    UserRun(Setting("latents", "sdxl", 5, 8), "Euler", 50),
]
NOISY = [UserRun(Setting("photos", "sdxl", 5, 4), "Euler a", 30)]
CALIBRATED = [*UNGUIDED[1:], *SMALL, *LARGE]
TRIALS = {
    "tilt": ((0.0, 0.5, 1.0, 1.5), LARGE[3:] + NOISY),
    "curvature": ((0.0, 0.3, 1.0), UNGUIDED + LARGE[:2]),
    "hedge": ((0.0, 0.6, 1.0), CALIBRATED),
}


@functools.cache
def prepared(run: UserRun) -> tuple[Any, dict[str, Any], Tensor]:
    pipe, setting = run.pipeline(), run.setting
    call = run.call(pipe, 6 if setting.is_canvas or setting.network == "cifar" else 16, for_test=False)
    return pipe, call, results(pipe, call, run.steps, SEED)


@functools.cache
def calibration_of(run: UserRun) -> es.Calibration:
    return es.calibrate(run.pipeline(), (), run.setting.calls(7, 1, for_test=False), seed=100, progress=False)


@functools.cache
def distance(run: UserRun, habits: Habits, is_calibrated: bool = False) -> float:
    """Between the mean over the images, which one that branches off would decide, and their geometric mean."""
    pipe, call, own = prepared(run)
    with mock.patch.object(session, "choose_forecast", functools.partial(choose_forecast, habits=habits)):
        made = forecasts(pipe, call, run.steps, SEED, SPEEDUPS, calibration_of(run) if is_calibrated else None)
        return statistics.geometric_mean((image_errors(latents, own) ** 0.5).mean() ** 2 for latents, _ in made)


def main() -> None:
    habits = HABITS
    for name, (values, runs) in TRIALS.items():
        scores = {}
        for value in values:
            distances = [distance(run, habits._replace(**{name: value}), runs is CALIBRATED) for run in runs]
            scores[value] = statistics.geometric_mean(distances)
            print(f"{name} = {value}: {scores[value]:.4f}, from", *(f"{each:.4f}" for each in distances), flush=True)
        habits = habits._replace(**{name: min(scores, key=scores.__getitem__)})
    print(habits)


if __name__ == "__main__":
    main()
