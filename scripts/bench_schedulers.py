"""Whether a forecast ever loses to fewer steps: its distance from the user's pictures, over theirs at as many calls.

Every family of schedulers runs at 20, 30 and 50 steps, at speed-ups of 2, 3 and 5, with and without guidance, on a
network that nothing was tuned on. It takes about a quarter of an hour on one core.
"""

import functools
import itertools
import statistics
import warnings

import click
import numpy as np
from measures import worst_tenth
from tabulate import tabulate
from workloads.settings import FIRST_TEST_SEED, Setting
from workloads.user_runs import FLOW_SCHEDULERS, SCHEDULERS, UserRun, results

import expsamplers as es
from expsamplers.calibration.metrics import image_errors

STEPS, SPEEDUPS, SCALES = (20, 30, 50), (2, 3, 5), (1, 5)


def ratios(name: str, scale: float, network: str, images: int, seed: int) -> dict[tuple[int, int], tuple[float, float]]:
    """For each number of steps and speed-up: the ratio of the mean distances, and that of the worst tenths."""
    run = UserRun(Setting(network, "flow" if name in FLOW_SCHEDULERS else "epsilon", scale), name, 0)
    pipe, (call,) = run.pipeline(), run.calls(1, images, for_test=seed == FIRST_TEST_SEED)
    plain, found = functools.cache(functools.partial(results, pipe, call, seed)), {}
    for steps, speedup in itertools.product(STEPS, SPEEDUPS):
        own = plain(steps)
        with es.forecast(pipe, speedup) as handle:
            ours = image_errors(results(pipe, call, seed, steps), own)
        if not handle.reason.startswith("the default forecast") or handle.model_calls > np.ceil(steps / speedup):
            raise RuntimeError(f"{name} at {steps} steps ran {handle.reason}")
        # Where a step takes two calls, the rival gets the benefit of any rounding.
        theirs = image_errors(
            plain(handle.model_calls // 2 + 1 if pipe.scheduler.order == 2 else handle.model_calls), own
        )
        found[steps, speedup] = ours.mean() / theirs.mean(), worst_tenth(ours) / worst_tenth(theirs)
    return found


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(SCHEDULERS)))
@click.option("--network", default="shapes", show_default=True)
@click.option("--images", default=24, show_default=True)
@click.option("--seed", default=FIRST_TEST_SEED, show_default=True, help="Use another while you tune.")
def main(names: tuple[str, ...], network: str, images: int, seed: int) -> None:
    warnings.filterwarnings("ignore", module="torchsde|diffusers")
    table, cells = [], {}
    for name in names or SCHEDULERS:
        found = {
            (name, scale, *key): value
            for scale in SCALES
            for key, value in ratios(name, scale, network, images, seed).items()
        }
        means, tenths = zip(*found.values(), strict=True)
        table.append([name, statistics.geometric_mean(means), statistics.geometric_mean(tenths), max(means)])
        cells |= found
    print(tabulate(table, ["Scheduler", "Mean", "Worst tenth", "Worst cell"], "github", ".2f"))
    means, tenths = map(statistics.geometric_mean, zip(*cells.values(), strict=True))
    print(f"\nOver {len(cells)} cells: {means:.3f}, and {tenths:.3f} for the worst tenth.")
    print(
        "Above 1.05 (scheduler, guidance, steps, speed-up):",
        {key: round(float(mean), 2) for key, (mean, _) in cells.items() if mean > 1.05},
    )


if __name__ == "__main__":
    main()
