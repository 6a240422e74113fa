"""The cost of each interface with a model that costs nothing, on a CUDA device if there is one."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
from timing import DEVICE, LATENTS, SD, medians, show, timed

import expsamplers as es
from expsamplers.solvers.derivation import derive_plan
from expsamplers.solvers.request import Request


@torch.no_grad()
def main() -> None:
    """Ours beside the nearest stock equivalent, where there is one."""
    stock = diffusers.DPMSolverMultistepScheduler(**SD, use_karras_sigmas=True, thresholding=True, sample_max_value=2)
    ours = es.ExpScheduler(**SD)

    def python(program: str) -> Callable[[], Any]:
        return partial(subprocess.run, [sys.executable, "-c", program], check=True)

    pairs: dict[str, tuple[Callable[[], Any], ...]] = {
        "import the package": (python("import expsamplers"), python("import diffusers")),
        "import the scheduler": (
            python("from expsamplers import ExpScheduler"),
            python("from diffusers import DPMSolverMultistepScheduler"),
        ),
        "from_config": (partial(es.ExpScheduler.from_config, stock.config), partial(stock.from_config, stock.config)),
    }
    for count in (10, 1000):
        pairs[f"a new scheduler's set_timesteps({count})"] = tuple(
            lambda each=each, count=count: each.from_config(each.config).set_timesteps(count) for each in (ours, stock)
        )
        pairs[f"set_timesteps({count}) again"] = partial(ours.set_timesteps, count), partial(stock.set_timesteps, count)
    for name in ("SD", "video"):
        x, label = torch.randn(LATENTS[name], device=DEVICE), torch.zeros(1, device=DEVICE)
        pairs[f"thresholding, {name}"] = partial(es.DynamicThreshold(), x), partial(stock._threshold_sample, x)
        pairs[f"guidance, {name}"] = (partial(es.Guidance(lambda x, t, c: x, label, label, 7.5), x, label),)
        options = {"schedule": ours.schedule, "prediction": "x0"}
        pairs[f"sample(), 10 calls, {name}"] = (partial(es.sample, lambda x, t: x, x, steps=10, **options),)
        calibrate = partial(es.calibrate, lambda x, t: x.tanh(), 10, like=x, progress=False, **options)
        pairs[f"calibrate, 10 calls, {name}"] = (calibrate,)
        pairs[f"k_sampler, 10 calls, {name}"] = (partial(es.k_sampler(), lambda x, sigma: x, x, es.k_sigmas(10)),)
        pairs[f"compare, {name}"] = (partial(es.compare, lambda x, t: x.tanh(), like=x, progress=False, **options),)
    actions = torch.randn(1, 16, 7, device=DEVICE)
    policy = partial(es.sample, lambda x, t: x, actions, schedule=es.FlowMatching(), prediction="flow", steps=4)
    pairs["sample(), 4 calls, 16×7 actions"] = (policy,)
    model = es.toys.GaussianMixture(ours.schedule, torch.randn(40, 256))
    (profile,) = es.calibrate(model, (), schedule=ours.schedule, like=torch.zeros(1, 256), progress=False).profiles
    for count in (6, 16):
        pairs[f"deriving a plan of {count} calls"] = (partial(derive_plan, profile, Request(ours.schedule, count)),)
    rows = []
    for name, pair in pairs.items():
        rounds = 2 if name.startswith(("import", "calibrate", "compare")) else 51
        seconds = medians({str(index): timed(action) for index, action in enumerate(pair)}, rounds)
        rows.append([name, *(f"{value * 1e3:,.3f}" for value in seconds.values())])
    show("Overheads, with a model that costs nothing", ["", "Ours, ms", "Stock, ms"], rows)


if __name__ == "__main__":
    main()
