"""Why DPM-Solver++ exists: at high guidance and few calls the noise form diverges, and the data form does not.

The data are a class-conditional Gaussian mixture inside [-1, 1]. The table gives the RMS distance from a
sample to the nearest component of its class; a true sample lies at about 0.1.
"""

import torch
from tabulate import tabulate

import expsamplers as es

SCHEDULE = es.ContinuousVP()
SAMPLERS = {
    "noise form: dpm_2": {"method": "dpm_2"},
    "noise form: deis_2": {"method": "deis_2"},
    "data form: dpmpp_2m": {"method": "dpmpp_2m"},
    "data form: dpmpp_2m, thresholded": {"method": "dpmpp_2m", "threshold": es.DynamicThreshold()},
}


def distance_from_class(guidance: float, steps: int, **sampler: object) -> float:
    generator = torch.Generator().manual_seed(0)
    means, classes = 1.6 * torch.rand(12, 3, 8, 8, generator=generator) - 0.8, torch.arange(12) % 4
    model = es.toys.GaussianMixture(SCHEDULE, means, std=0.1, classes=classes.tolist())
    labels, noise = torch.arange(256) % 4, torch.randn(256, 3, 8, 8, generator=generator)
    guided = es.Guidance(model, labels, torch.tensor(-1), guidance)
    x = es.sample(guided, noise, schedule=SCHEDULE, steps=steps, grid="trailing", **sampler)
    distances = (x[:, None] - means).flatten(2).square().mean(2).sqrt()
    return distances.masked_fill(labels[:, None] != classes, torch.inf).amin(1).mean().item()


if __name__ == "__main__":
    cases = [(guidance, steps) for guidance in (1, 15) for steps in (5, 7, 10, 20)]
    rows = [[name, *(distance_from_class(*case, **sampler) for case in cases)] for name, sampler in SAMPLERS.items()]
    print(tabulate(rows, ["", *(f"w = {guidance}, {steps} calls" for guidance, steps in cases)], "github", ".2f"))
