"""Where high order wins and loses: error by method and calls, with and without guidance, and under a model's error."""

import torch
from measures import mean_error
from tabulate import tabulate
from workloads.settings import SETTINGS

import expsamplers as es
from expsamplers.calibration.samplers import our_samplers

METHODS = ("ddim", "dpm_2", "dpmpp_2m", "unipc_2", "unipc_3")


def on_network(name: str, budgets: tuple[int, ...] = (5, 10, 20, 40)) -> str:
    workload, reference = SETTINGS[name].workload(), SETTINGS[name].reference()
    rows = [
        [sampler.name, *(mean_error(workload.run(sampler, steps).latents, reference) for steps in budgets)]
        for sampler in our_samplers(METHODS)
    ]
    return tabulate(rows, [name, *map(str, budgets)], "github", ".4f")


def under_model_error(budgets: tuple[int, ...] = (5, 10, 20, 40, 160)) -> str:
    """The default sampler's distance from the exact solution for Gaussian data, when ε is wrong by a known amount."""
    schedule, noise = es.ContinuousVP(), torch.randn(1, 4096, generator=torch.Generator().manual_seed(0))
    model = es.toys.Gaussian(schedule)
    exact = model.solution(noise, schedule.level(1.0), schedule.clean)
    rows = [
        [
            str(size),
            *(
                mean_error(es.sample(es.toys.WithError(model, size), noise, schedule=schedule, steps=n), exact)
                for n in budgets
            ),
        ]
        for size in (0, 0.01, 0.1)
    ]
    return tabulate(rows, ["Error in ε", *map(str, budgets)], "github", ".4f", disable_numparse=[0])


if __name__ == "__main__":
    print(on_network("photos-epsilon-1"), on_network("photos-epsilon-7.5"), under_model_error(), sep="\n\n")
