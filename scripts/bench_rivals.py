"""Measure the stock schedulers on the workloads, and rewrite their error curves in scripts/workloads/curves/.

Every stock setting runs on a few of the test's images, at three budgets. At each budget of the curve, the best of
those, and the winner of the budget before, run on all images. So does the pipeline's own scheduler.
All workloads take about an hour on two CPU cores. Run it after a change to a workload, or to diffusers' schedulers.
"""

import json
import warnings

import click
import diffusers
import numpy as np
from torch import Tensor
from workloads.curves import path_of
from workloads.settings import FIRST_TEST_SEED, GROUPS, SETTINGS, Setting, named

from expsamplers.calibration.metrics import image_errors
from expsamplers.calibration.samplers import Sampler
from expsamplers.tools.pipeline_workload import PipelineWorkload


def screen(setting: Setting, reference: Tensor, budgets: tuple[int, ...]) -> list[list[Sampler]]:
    """For each budget, the rivals by rising error. A smaller batch of one seed begins with the same noise."""
    images = 2 if setting.network == "cifar" else 4 if setting.is_canvas else 12
    workload = PipelineWorkload(setting.pipeline(), setting.calls(1, images, for_test=True), FIRST_TEST_SEED)
    tried = (7, 14, 28) if setting.is_canvas else (5, 10, 20)
    scores = []
    for rival in workload.rivals:
        errors = [image_errors(workload.run(rival, steps).latents, reference[:images]) for steps in tried]
        # One image that branches off must not decide.
        typical = np.sqrt(np.minimum(errors, 1e3)).mean(1)
        scores.append(np.interp(np.log(budgets), np.log(tried), np.log(typical)))
    return [[workload.rivals[index] for index in np.argsort(column)] for column in np.transpose(scores)]


def measure(setting: Setting) -> dict[str, object]:
    workload, reference = setting.workload(), setting.reference()

    def point(sampler: Sampler, steps: int) -> dict[str, object]:
        outcome = workload.run(sampler, steps)
        errors = [float(f"{error:.4g}") for error in image_errors(outcome.latents, reference)]
        return {"sampler": sampler.name, "steps": steps, "calls": outcome.calls, "errors": errors}

    budgets = (5, 7, 10, 14, 20, 28, 40, 56, 80) if setting.is_canvas else (3, 5, 7, 10, 14, 20, 28)
    best, winner = [], []
    for steps, ranked in zip(budgets, screen(setting, reference, budgets), strict=True):
        finalists = {each.name: each for each in [*ranked[: 2 if setting.network == "cifar" else 3], *winner]}
        best.append(min((point(each, steps) for each in finalists.values()), key=lambda each: np.mean(each["errors"])))
        winner = [finalists[best[-1]["sampler"]]]
    own_budgets = (7, 14, 28, 56, 112) if setting.is_canvas else (5, 10, 20, 50)
    own = [point(workload.rivals[0], steps) for steps in own_budgets]
    return {"diffusers": diffusers.__version__, "best": best, "own": own}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*GROUPS, *SETTINGS]))
def main(names: tuple[str, ...]) -> None:
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="diffusers")
    for setting in named(names):
        curves = measure(setting)
        path_of(setting).write_text(json.dumps(curves) + "\n")
        found = (f"{each['steps']}: {np.mean(each['errors']):.3g} ({each['sampler']})" for each in curves["best"])
        print(setting, *found, sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
