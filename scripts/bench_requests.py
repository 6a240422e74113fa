"""A profile's error over the default's on requests that it was not measured on: edits, other sizes and another shift.

One profile of each small network and kind is measured at guidance 1, 3 and 7.5, on whole runs at 16×16. It is then
used at the test scales. Each figure is a geometric mean over those, and over 6, 9 and 13 calls or over edits of 10 and
20 steps.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import click
import torch
from measures import mean_error
from tabulate import tabulate
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate
from workloads import settings as workloads
from workloads.networks import NETWORKS, SIZE

import expsamplers as es
from expsamplers.core.levels import DATA

REFERENCE = {"steps": 80, "method": "unipc_2", "grid": "logistic"}
SMALL_NETWORKS = ("photos", "latents", "shapes")
BUDGETS, EDIT_STEPS = (6, 9, 13), (10, 20)


def enlarged(pipe: Any) -> Callable[..., Tensor]:
    """The exact x0 for the network's pictures at twice the size with no more detail, where noise counts for half.

    A real model at a higher resolution lies between this and the network run on a larger canvas.
    """

    def model(x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        level = pipe.schedule.level(float(t[0]))
        inner = pipe.schedule.level(float(pipe.schedule.time(torch.tensor(level.ratio / 2).double().numpy())))
        small = avg_pool2d(x, 2) * 2 * inner.sigma / level.sigma
        u, v = pipe.schedule.output_form(pipe.prediction, inner).convert(DATA, inner)
        return interpolate(u * small + v * pipe.model(small, torch.full_like(t, inner.t), labels), scale_factor=2)

    return model


def ratios(setting: workloads.Setting, calibration: es.Calibration, for_test: bool) -> dict[str, float]:
    pipe, network = setting.pipeline(), NETWORKS[setting.network]
    labels = torch.tensor(setting.calls(1, 24, for_test)[0]["class_labels"])
    generator = torch.Generator().manual_seed(workloads.FIRST_TEST_SEED if for_test else 7000)

    def noise(size: int, count: int = len(labels)) -> Tensor:
        return torch.randn(count, network.channels, size, size, generator=generator)

    # To measure what carries over, the calibration is told that it covers these sizes and shifts.
    calibration = replace(
        calibration, latent_shapes=((network.channels, SIZE, SIZE), (network.channels, 2 * SIZE, 2 * SIZE))
    )

    def ratio(x: Tensor, budgets: tuple[int, ...], model: Any = pipe.model, **request: Any) -> float:
        guided = es.Guidance(model, labels[: len(x)], torch.tensor(network.classes), setting.scale)
        request = {"schedule": pipe.schedule, "prediction": pipe.prediction, **request}
        reference = es.sample(guided, x, **request, **REFERENCE)
        errors = [
            [
                mean_error(es.sample(guided, x, steps=steps, calibration=each, **request), reference)
                for each in (calibration, None)
            ]
            for steps in budgets
        ]
        return statistics.geometric_mean(ours / default for ours, default in errors)

    unguided = es.Guidance(pipe.model, labels, torch.tensor(network.classes), 1.0)
    pictures = es.sample(unguided, noise(SIZE), schedule=pipe.schedule, prediction=pipe.prediction, steps=20)
    results = {"Whole runs": ratio(noise(SIZE), BUDGETS)}
    for strength in (0.3, 0.6):
        edits = []
        for steps in EDIT_STEPS:
            pipe.scheduler.set_timesteps(steps)
            calls = int(steps * strength)
            start = pipe.schedule.level(float(pipe.scheduler.timesteps[-calls]))
            edits.append(ratio(start.alpha * pictures + start.sigma * noise(SIZE), (calls,), start=start.t))
        results[f"Strength {strength}"] = statistics.geometric_mean(edits)
    results["Canvas 32×32"] = ratio(noise(2 * SIZE, 8), BUDGETS)
    if setting.kind == "flow":
        doubled = es.FlowMatching(6.0, t_min=pipe.schedule.t_min, t_max=pipe.schedule.t_max)
        results["Enlarged, shift 6"] = ratio(
            noise(2 * SIZE), BUDGETS, enlarged(pipe), schedule=doubled, prediction="x0"
        )
    return results


@click.command(help=__doc__)
@click.argument("networks", nargs=-1, type=click.Choice(SMALL_NETWORKS))
@click.option("--test/--development", "for_test", default=True, help="Which seeds and classes to use.")
def main(networks: tuple[str, ...], for_test: bool) -> None:
    rows = []
    for network, kind in itertools.product(networks or SMALL_NETWORKS, ("epsilon", "flow")):
        settings = [each for each in workloads.SETTINGS.values() if each[:2] == (network, kind)]
        calibration = workloads.profile_of(settings[0])
        columns = defaultdict(list)
        for setting in settings:
            for name, value in ratios(setting, calibration, for_test).items():
                columns[name].append(value)
        cells = {name: f"{statistics.geometric_mean(each):.2f} ({max(each):.2f})" for name, each in columns.items()}
        rows.append({"Workload": f"{network}, {kind}", **cells})
    print(tabulate(rows, "keys", "github"), "In brackets: the worst scale.", sep="\n\n")


if __name__ == "__main__":
    main()
