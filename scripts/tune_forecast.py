"""Choose the `Habits` of the default forecast, or the ridge that shrinks a fit towards it.

Each candidate runs through the pipelines, on seeds and classes that no benchmark uses. The score is the geometric mean
of the typical distances from the user's own pictures. Each constant in turn takes its best value, given the others,
unless that gains less than 2%. It takes about a quarter of an hour on one core.
"""

import functools
import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import click
from torch import Tensor
from workloads.settings import Setting
from workloads.user_runs import UserRun, results

import expsamplers as es
from expsamplers.calibration import replay
from expsamplers.calibration.metrics import image_errors
from expsamplers.calibration.reference import typical
from expsamplers.forecasting import habits, planner

SEED, SPEEDUPS, LEAST_GAIN = 5000, (2, 3, 5), 1.02
FLOWS = [
    UserRun(Setting("photos", "flow", 1), "flow Euler", 28),
    UserRun(Setting("latents", "flux", 3.5, 8), "flow Euler", 50),
    UserRun(Setting("photos", "flux", 3.5, 4), "flow Euler", 28),
    UserRun(Setting("rough", "flux", 3.5, 8), "flow Euler", 28),
]
GUIDED_FLOWS = [
    UserRun(Setting("photos", "wan", 5, 4), "UniPC", 30),
    UserRun(Setting("latents", "wan", 4, 8), "UniPC", 50),
    UserRun(Setting("photos", "flow", 5), "flow Euler", 20),
    UserRun(Setting("latents", "flow", 4), "flow DPM++ 2M", 30),
]
SMALL_FLOWS = [
    UserRun(Setting(network, "flow", scale), scheduler, steps)
    for network in ("photos", "latents")
    for scale in (1, 4)
    for scheduler, steps in (("flow Euler", 30), ("flow UniPC", 50))
]
SMALL = [
    UserRun(Setting("latents", "epsilon", 1), "Euler", 50),
    UserRun(Setting("photos", "epsilon", 1), "DPM++ 2M", 20),
    UserRun(Setting("photos", "epsilon", 5), "DDIM", 30),
    UserRun(Setting("photos", "epsilon", 5), "DEIS-3", 20),
    UserRun(Setting("latents", "epsilon", 7.5), "DPM++ 2M Karras", 30),
]
LARGE = [
    UserRun(Setting("latents", "sdxl", 5, 8), "DPM++ 2M Karras", 30),
    UserRun(Setting("photos", "sdxl", 7.5, 4), "PNDM", 50),
    UserRun(Setting("latents", "sdxl", 5, 8), "Euler", 30),
]
CLIPPING = [
    UserRun(Setting("photos", "epsilon", 2), "clipping DDIM", 30),
    UserRun(Setting("photos", "epsilon", 5), "clipping DDIM", 50),
    UserRun(Setting("photos", "linear", 3), "clipping DDIM", 30),
]

type Trials = Mapping[str, tuple[Sequence[float], list[UserRun]]]

HABITS: Trials = {
    "few_calls": ((0, 4, 7, 10), GUIDED_FLOWS[2:] + SMALL[2:]),
    "excess_variance": ((1.0, 4.0, 16.0), CLIPPING),
    "large_flow_tilt": ((-1.0, -0.5, 0.0), FLOWS[1:] + GUIDED_FLOWS[:2]),
    "small_flow_tilt": ((-0.5, 0.0, 0.25, 0.5), SMALL_FLOWS),
    "small_tilt": ((-0.5, 0.0, 0.5), SMALL),
    "large_tilt": ((0.5, 1.0, 1.5), LARGE),
    "correction": ((1.0, 3.0, 6.0), SMALL + LARGE),
    "curvature": ((0.0, 0.3, 1.0), FLOWS + SMALL[:2]),
}
FITTED = [*FLOWS[2:], GUIDED_FLOWS[0], SMALL[0], SMALL[4], LARGE[2]]


@functools.cache
def prepared(run: UserRun) -> tuple[Any, dict[str, Any], Tensor]:
    pipe, (call,) = run.pipeline(), run.calls(1, 12 if run.setting.is_canvas else 30, for_test=False)
    return pipe, call, results(pipe, call, SEED)


def distance(run: UserRun, calibration: es.Calibration | None = None) -> float:
    (pipe, call, own), distances = prepared(run), []
    for speedup in SPEEDUPS:
        planner.choose_forecast.cache_clear()
        with es.forecast(pipe, speedup, calibration):
            distances.append(typical([image_errors(results(pipe, call, SEED), own)]))
    return statistics.geometric_mean(distances)


@functools.cache
def default_distance(run: UserRun, constants: habits.Habits) -> float:
    with mock.patch.object(habits, "HABITS", constants):
        return distance(run)


@functools.cache
def fitted_distance(run: UserRun, ridge: float) -> float:
    with mock.patch.object(replay, "RIDGE", ridge):
        return distance(run, es.calibrate_forecast(run.pipeline(), run.calls(14, 1, False), SPEEDUPS, progress=False))


def tuned(constants: habits.Habits, trials: Trials) -> habits.Habits:
    for name, (values, runs) in trials.items():
        scores, present = {}, getattr(constants, name)
        for value in sorted({*values, present}):
            distances = [default_distance(run, constants._replace(**{name: value})) for run in runs]
            scores[value] = statistics.geometric_mean(distances)
            print(f"{name} = {value}: {scores[value]:.4f}, from", *(f"{each:.4f}" for each in distances), flush=True)
        if LEAST_GAIN * min(scores.values()) < scores[present]:
            constants = constants._replace(**{name: min(scores, key=scores.__getitem__)})
    return constants


@click.command(help=__doc__)
@click.argument("what", type=click.Choice(["habits", "ridge"]))
@click.option("--only", multiple=True, type=click.Choice(list(HABITS)), help="Tune these habits alone.")
def main(what: str, only: tuple[str, ...]) -> None:
    warnings.filterwarnings("ignore", module="diffusers|torchsde")
    if what == "habits":
        print(tuned(habits.HABITS, {name: HABITS[name] for name in only or HABITS}))
    else:
        for ridge in (0.2, 1.0, 5.0):
            ratios = [fitted_distance(run, ridge) / default_distance(run, habits.HABITS) for run in FITTED]
            print(f"{ridge}: {statistics.geometric_mean(ratios):.3f}, from", *(f"{each:.2f}" for each in ratios))


if __name__ == "__main__":
    main()
