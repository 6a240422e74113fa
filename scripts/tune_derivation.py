"""Choose the `Assumptions` with which plans are derived from a profile.

Each candidate's plans run on the tuning examples of tune_default.py, from three profiles of each workload. The score is
the geometric mean of their error over the default's. One constant is varied at a time around those in use.
"""

import itertools
import statistics

import torch
import tune_default
import workloads
from tabulate import tabulate

import expsamplers as es
from expsamplers.planning.derivation import ASSUMED, derive_plan
from expsamplers.planning.planner import Solver, choose_plan
from expsamplers.planning.request import Request

KINDS = {"epsilon": "low_top", "flow": "pure_noise_top"}
STEPS_BY_SEED = {100: 6, 200: 9, 300: 13}
ALTERNATIVES = {
    "spread": [(0.0,), (-1.0, 1.0), (-2.0, 0.0, 0.0, 1.0), (-2.0, 0.0, 0.5), (-3.0, 0.0, 0.0, 0.0, 1.0)],
    "novelty": [0.1, 0.4, 0.7],
    "caution": [0.0, 0.3, 1.0],
    "hedge": [0.0, 0.3, 0.6, 0.9],
    "softness": [0.05, 0.1, 0.2],
}
IMAGES = 48


def error(setting: workloads.Setting, plan: es.Plan) -> float:
    noise, labels, reference = (
        each[:IMAGES] for each in tune_default.examples(KINDS[setting.kind], setting.network, float(setting.scale))
    )
    result = tune_default.run(torch.tensor(tune_default.as_table(plan)), setting.network, noise, labels, setting.scale)
    return (result - reference).flatten(1).square().mean(1).sqrt().mean().item()


@torch.no_grad()
def main() -> None:
    candidates = dict.fromkeys(
        [ASSUMED, *(ASSUMED._replace(**{name: value}) for name in ALTERNATIVES for value in ALTERNATIVES[name])]
    )
    ratios: dict[object, list[float]] = {candidate: [] for candidate in candidates}
    settings = [each for each in workloads.SETTINGS.values() if each.network in ("photos", "latents")]
    for setting, (seed, steps) in itertools.product(settings, STEPS_BY_SEED.items()):
        calls = setting.calls(21, 1, for_test=False)[seed // 100 - 1 :: 3]
        (profile,) = es.calibrate(setting.pipeline(), (), calls, seed=seed, progress=False).profiles
        request = Request(tune_default.SCHEDULES[KINDS[setting.kind]], steps, guidance=setting.scale)
        default_error = error(setting, choose_plan(request, Solver()))
        for assumed in candidates:
            plan = derive_plan(profile, request, assumed)
            ratios[assumed].append(error(setting, plan) / default_error)
    rows = [[*assumed, statistics.geometric_mean(ratios[assumed]), max(ratios[assumed])] for assumed in candidates]
    print(tabulate(rows, [*ASSUMED._fields, "Error over the default's", "At worst"], "github", ".3f"))


if __name__ == "__main__":
    main()
