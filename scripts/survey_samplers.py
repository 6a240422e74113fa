"""Which of ComfyUI's samplers gain from a forecast, through the MODEL node, at 30 steps and a speed-up of 3.

The figure is the forecast's distance from the sampler's own pictures, over that of fewer steps with as many calls.
"""

import importlib
import math
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import click
import torch
from measures import mean_error
from tabulate import tabulate
from workloads.comfy_jobs import TrainedJob, import_comfy

from expsamplers.comfyui import NODE_CLASS_MAPPINGS, forecasting

STEPS, SPEEDUP = 30, 3
RES4LYF = ("res_2m", "res_2s", "res_3m_ode", "res_2s_ode", "deis_2m_ode")


def verdict(job: TrainedJob, sampler: Any) -> str:
    plain, own = job.model, job(sampler, job.simple(STEPS))
    calls_per_step = len(job.sigmas) / STEPS
    (job.model,) = NODE_CLASS_MAPPINGS["ExpForecastModel"]().build(plain, SPEEDUP)
    with mock.patch.object(forecasting, "show") as show:
        ours, calls = job(sampler, job.simple(STEPS)), len(job.sigmas)
    job.model = plain
    if torch.equal(ours, own):
        return f"untouched: {show.call_args.args[1]}"
    fewer = job(sampler, job.simple(math.ceil(calls / calls_per_step - 0.1)))
    return f"{mean_error(ours, own) / mean_error(fewer, own):.2f} in {calls} calls"


def res4lyf_samplers(comfy: Any, checkout: Path) -> dict[str, Any]:
    sys.path.insert(0, str(checkout.parent))
    sys.modules["kornia"] = mock.MagicMock()  # only its image nodes need that
    with mock.patch.object(importlib.import_module("server").PromptServer, "instance", create=True):
        importlib.import_module(checkout.name)
    return {f"RES4LYF's {name}": comfy.samplers.sampler_object(name) for name in RES4LYF}


@click.command(help=__doc__)
@click.argument("checkout", type=click.Path(exists=True, path_type=Path))
@click.option("--res4lyf", type=click.Path(exists=True, path_type=Path), help="A checkout of those nodes.")
def main(checkout: Path, res4lyf: Path | None) -> None:
    warnings.filterwarnings("ignore", module="torchsde")
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        comfy = import_comfy(checkout, folder)
        samplers = {name: comfy.samplers.sampler_object(name) for name in comfy.samplers.SAMPLER_NAMES}
        samplers |= res4lyf_samplers(comfy, res4lyf) if res4lyf else {}
        jobs = [TrainedJob(comfy, kind, pictures=12, for_test=True) for kind in ("sd", "flux")]
        table = []
        for name, sampler in samplers.items():
            table.append([name])
            for job in jobs:
                job.cfg = 1.0 if "cfg_pp" in name else 3.0
                is_finite = job(sampler, job.simple(4)).isfinite().all()
                table[-1].append(verdict(job, sampler) if is_finite else "fails by itself")
    print(tabulate(table, ["Sampler", "Stable Diffusion", "Flow"], "github"))


if __name__ == "__main__":
    main()
