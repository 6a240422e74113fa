"""Why DPM-Solver++ exists: at high guidance and few calls the noise form diverges; thresholded x0 does not.

The data are overlapping Gaussian classes, nearly all inside [-1, 1]. Each sampler is judged by its RMS
distance from its own converged result, and by the largest value that it returns.
"""

from typing import Any

import torch
from tabulate import tabulate

import expsamplers as es

SCHEDULE = es.ContinuousVP()
SAMPLERS = {
    "noise form: dpm_2": {"method": "dpm_2"},
    "noise form: deis_3": {"method": "deis_3"},
    "data form: dpmpp_2m": {"method": "dpmpp_2m"},
    "data form: dpmpp_2m, thresholded": {"method": "dpmpp_2m", "threshold": es.DynamicThreshold()},
}


def error_and_peak(guidance: float, steps: int, **sampler: Any) -> tuple[float, float]:
    generator = torch.Generator().manual_seed(0)
    model = es.toys.GaussianMixture(SCHEDULE, torch.rand(8, 4, generator=generator) - 0.5, std=0.2)
    guided = es.Guidance(model, torch.arange(512) % 8, torch.tensor(-1), guidance)
    noise = torch.randn(512, 4, generator=generator)
    x, converged = (
        es.sample(guided, noise, schedule=SCHEDULE, steps=n, grid="logsnr", **sampler) for n in (steps, 400)
    )
    return (x - converged).square().mean(1).sqrt().mean().item(), x.abs().max().item()


if __name__ == "__main__":
    cases = [(1, 10), (15, 7), (15, 10), (15, 20)]
    rows = [
        [name, *("{:.3f} (peak {:.1f})".format(*error_and_peak(*case, **sampler)) for case in cases)]
        for name, sampler in SAMPLERS.items()
    ]
    print(tabulate(rows, ["", *(f"w = {guidance}, {steps} calls" for guidance, steps in cases)], "github"))
