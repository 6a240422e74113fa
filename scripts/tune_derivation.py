"""Choose the `Assumptions` with which plans are derived from a profile.

Each candidate's plans run on the tuning examples of tune_default.py, from one profile of each case. The score is the
geometric mean of their error over the default's. One constant is varied at a time around those in use.
"""

import functools
import itertools
import statistics

import click
from tabulate import tabulate
from workloads.examples import DEVELOPMENT, case_of, error, request_for
from workloads.settings import Setting

import expsamplers as es
from expsamplers.solvers.derivation import ASSUMED, Assumptions, derive_plan
from expsamplers.solvers.planner import Solver, choose_plan
from expsamplers.solvers.profile import Profile

SEED, BUDGETS = 100, (6, 12)
ALTERNATIVES = {
    "spread": [(-1.0, 1.0), (-3.0, 0.0, 0.0, 0.0, 1.0)],
    "novelty": [0.1, 0.7],
    "caution": [0.1, 1.0],
    "lift": [0.0, 1.2],
    "leap": [0.1, 1.0],
    "hedge": [0.3, 0.9],
    "softness": [0.05, 0.2],
}


@functools.cache
def profile_of(setting: Setting) -> Profile:
    return es.calibrate(
        setting.pipeline(), (), setting.calls(7, 1, for_test=False), seed=SEED, progress=False
    ).profiles[0]


@functools.cache
def error_of(setting: Setting, steps: int, assumed: Assumptions | None) -> float:
    """None stands for the default sampler."""
    request = request_for(setting, steps)
    plan = derive_plan(profile_of(setting), request, assumed) if assumed else choose_plan(request, Solver())
    return error(case_of(setting), plan, 8 if setting.is_canvas else 32)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(ALTERNATIVES)))
def main(names: tuple[str, ...]) -> None:
    varied = (ASSUMED._replace(**{name: value}) for name in names or ALTERNATIVES for value in ALTERNATIVES[name])
    rows = []
    for assumed in dict.fromkeys([ASSUMED, *varied]):
        runs = itertools.product(DEVELOPMENT, BUDGETS)
        ratios = [error_of(*run, assumed) / error_of(*run, None) for run in runs]
        rows.append([*assumed, statistics.geometric_mean(ratios), max(ratios)])
    print(tabulate(rows, [*ASSUMED._fields, "Error over the default's", "At worst"], "github", ".3f"))


if __name__ == "__main__":
    main()
