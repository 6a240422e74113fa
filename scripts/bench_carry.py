"""How far a fitted forecast carries: its distance over the default's, on requests that it was not fitted on.

The fit is forced on each request, also where a calibration would decline it. Rows belong to their steps, so another
number of steps has none. The last figure is the share of pictures below the promise. It takes five minutes on one core.
"""

import statistics
import warnings
from unittest import mock

from tabulate import tabulate
from workloads.settings import Setting
from workloads.user_runs import UserRun, results

import expsamplers as es
from expsamplers.calibration.metrics import image_errors
from expsamplers.calibration.promises import decibels
from expsamplers.forecasting.planner import choose_forecast
from expsamplers.solvers import fitted_forecast

SEED, SPEEDUP = 5000, 3
RUNS = [
    UserRun(Setting("latents", "flux", 3.5, 4), "flow Euler", 28),
    UserRun(Setting("latents", "sdxl", 5, 4), "Euler", 30),
    UserRun(Setting("latents", "wan", 3, 4), "UniPC", 30),
]
# The factors on the guidance scale, and on the side of the picture.
CHANGES = [(1, 1), (1 / 1.5, 1), (1 / 1.15, 1), (1.15, 1), (1.5, 1), (1, 0.5), (1, 2)]


def carried(run: UserRun) -> list[tuple[float, float]]:
    calibration = es.calibrate_forecast(run.pipeline(), run.calls(16, 1, for_test=False), SPEEDUP, progress=False)
    found = []
    for scale, side in CHANGES:
        setting = run.setting._replace(scale=run.setting.scale * scale, block=int(run.setting.block * side))
        other = run._replace(setting=setting)
        pipe, call = other.pipeline(), other.calls(2, 18, for_test=False)[1]  # the classes after those of the fit
        own, distances = results(pipe, call, SEED), []
        for source in (None, calibration):
            choose_forecast.cache_clear()
            with (
                mock.patch.object(fitted_forecast.Setting, "difference", return_value=None),
                es.forecast(pipe, SPEEDUP, source),
            ):
                distances.append(image_errors(results(pipe, call, SEED), own))
        is_below = decibels(distances[1], 4 * float(own.std())) < calibration.forecasts[0].promised_psnr
        found.append((distances[1].mean() / distances[0].mean(), is_below.mean()))
    return found


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="diffusers")
    table = []
    for (scale, side), *cells in zip(CHANGES, *map(carried, RUNS), strict=True):
        ratios, shares = zip(*cells, strict=True)
        table.append([scale, side, *ratios, statistics.geometric_mean(ratios), statistics.mean(shares)])
    kinds = [run.setting.kind for run in RUNS]
    print(tabulate(table, ["Guidance ×", "Side ×", *kinds, "Mean", "Below"], "github", ".2f"))
