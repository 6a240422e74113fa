"""Whether a fit's check can be trusted: the error of the fits that it keeps, over the default's, on other images.

It uses the guided workloads and the images of tune_derivation.py, so no test seed or class.
"""

import itertools
import statistics
from collections import defaultdict

import torch
import workloads
from tabulate import tabulate
from tune_default import SCHEDULES
from tune_derivation import KINDS, error

import expsamplers as es
from expsamplers.planning.planner import Solver, choose_plan
from expsamplers.planning.request import Request

SEEDS, BUDGETS = (400, 500), (5, 10)


@torch.no_grad()
def main() -> None:
    settings = [
        each for each in workloads.SETTINGS.values() if each.network in ("photos", "latents") and each.scale > 1
    ]
    ratios = defaultdict(list)
    for setting, seed in itertools.product(settings, SEEDS):
        calls = setting.calls(72, 1, for_test=False)[SEEDS.index(seed) :: len(SEEDS)]
        calibration = es.calibrate(setting.pipeline(), BUDGETS, calls, seed=seed, progress=False)
        for fit in (fit for fit in calibration.fits if fit.rows):
            request = Request(SCHEDULES[KINDS[setting.kind]], fit.steps, guidance=setting.scale)
            ours, default = (error(setting, choose_plan(request, Solver(calibration=c))) for c in (calibration, None))
            ratios[fit.steps].append(ours / default)
    rows = [
        [steps, f"{len(kept)} of {len(settings) * len(SEEDS)}", statistics.geometric_mean(kept), max(kept)]
        for steps, kept in ratios.items()
    ]
    print(tabulate(rows, ["Calls", "Fits kept", "Their error over the default's", "At worst"], "github", ".2f"))


if __name__ == "__main__":
    main()
