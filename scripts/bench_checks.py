"""Whether a fit's check can be trusted: the error of the fits that it keeps, over the default's, on other images.

It uses the guided small workloads and the images of tune_derivation.py, so no test seed or class.
"""

import statistics
from collections import defaultdict

from tabulate import tabulate
from workloads.examples import DEVELOPMENT, case_of, error, request_for

import expsamplers as es
from expsamplers.solvers.planner import Solver, choose_plan

SEED, BUDGETS = 400, (5, 10)


def main() -> None:
    settings = [each for each in DEVELOPMENT if each.scale > 1 and not each.is_canvas]
    ratios = defaultdict(list)
    for setting in settings:
        calls = setting.calls(36, 1, for_test=False)
        calibration = es.calibrate(setting.pipeline(), BUDGETS, calls, seed=SEED, progress=False)
        for fit in (fit for fit in calibration.fits if fit.rows):
            plans = (choose_plan(request_for(setting, fit.steps), Solver(calibration=c)) for c in (calibration, None))
            ours, default = (error(case_of(setting), plan) for plan in plans)
            ratios[fit.steps].append(ours / default)
    rows = [
        [steps, f"{len(kept)} of {len(settings)}", statistics.geometric_mean(kept), max(kept)]
        for steps, kept in ratios.items()
    ]
    print(tabulate(rows, ["Calls", "Fits kept", "Their error over the default's", "At worst"], "github", ".2f"))


if __name__ == "__main__":
    main()
