"""The cost of one scheduler step, beside stock DPM++ 2M and UniPC in the same run, on a CUDA device if there is one."""

from collections.abc import Callable
from dataclasses import replace

import click
import diffusers
import torch
from timing import DEVICE, LATENTS, SD, medians, show, step_timer, timed

import expsamplers as es

STOCK_RIVAL = {"dpmpp_2m": "DPM++ 2M", "default": "DPM++ 2M", "calibrated": "DPM++ 2M", "unipc_2": "UniPC-2"}
CALIBRATED_STEPS = 10


def calibration() -> es.Calibration:
    """Only the length of its rows matters here."""
    schedule = es.ExpScheduler(**SD).schedule
    model = es.toys.Gaussian(schedule)
    measured = es.calibrate(model, CALIBRATED_STEPS, schedule=schedule, like=torch.zeros(8, 64), progress=False)
    return replace(measured, latent_shapes=tuple(shape[1:] for shape in LATENTS.values()))


def three_copies(latents: torch.Tensor) -> Callable[[], float]:
    """A yardstick for the memory's speed: about the traffic that the default's step needs."""
    tensors = [latents.float().clone() for _ in range(6)]
    return timed(lambda: [tensors[index].copy_(tensors[index + 3]) for index in range(3)])


@click.command(help=__doc__)
@click.option("--dtype", type=click.Choice(["float32", "float16", "bfloat16"]), default="float32")
@torch.no_grad()
def main(dtype: str) -> None:
    schedulers = {
        "DPM++ 2M": diffusers.DPMSolverMultistepScheduler(**SD),
        "UniPC-2": diffusers.UniPCMultistepScheduler(**SD),
        "dpmpp_2m": es.ExpScheduler(**SD, method="dpmpp_2m"),
        "unipc_2": es.ExpScheduler(**SD, method="unipc_2"),
        "default": es.ExpScheduler(**SD),
        "calibrated": es.ExpScheduler(**SD, calibration=calibration()),
    }
    rows = []
    for shape in LATENTS.values():
        latents = torch.randn(shape, device=DEVICE, dtype=getattr(torch, dtype))
        timers = {
            name: step_timer(scheduler, latents, CALIBRATED_STEPS if name == "calibrated" else 20)
            for name, scheduler in schedulers.items()
        }
        seconds = medians(timers | {"copies": three_copies(latents)}, rounds=200 if latents.numel() < 1e5 else 25)
        cells = {name: f"{value * 1e6:,.0f} µs" for name, value in seconds.items()}
        cells |= {ours: f"{cells[ours]}, {seconds[stock] / seconds[ours]:.1f}×" for ours, stock in STOCK_RIVAL.items()}
        rows.append(["×".join(map(str, shape)), *cells.values()])
    setting = f"{dtype} on {DEVICE}, torch {torch.__version__}, diffusers {diffusers.__version__}"
    show(setting, ["Latent", *schedulers, "Three copies"], rows)


if __name__ == "__main__":
    main()
