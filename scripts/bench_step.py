"""The cost of one scheduler step on the CPU, beside stock DPM++ 2M and UniPC in the same run."""

import diffusers
import torch
from tabulate import tabulate
from timing import SD, medians, step_timer

import expsamplers as es

SHAPES = ((1, 4, 64, 64), (8, 4, 128, 128), (1, 16, 21, 60, 104))
PAIRS = (("dpmpp_2m", "DPM++ 2M"), ("default", "DPM++ 2M"), ("unipc_2", "UniPC-2"))


def main() -> None:
    schedulers = {
        "DPM++ 2M": diffusers.DPMSolverMultistepScheduler(**SD),
        "UniPC-2": diffusers.UniPCMultistepScheduler(**SD),
        "dpmpp_2m": es.ExpScheduler(**SD, method="dpmpp_2m"),
        "unipc_2": es.ExpScheduler(**SD, method="unipc_2"),
        "default": es.ExpScheduler(**SD),
    }
    rows = []
    for shape in SHAPES:
        latents = torch.randn(shape)
        timers = {name: step_timer(scheduler, latents) for name, scheduler in schedulers.items()}
        seconds = medians(timers, rounds=200 if latents.numel() < 1e5 else 15)
        for ours, stock in PAIRS:
            times = (f"{seconds[name] * 1e6:,.1f}" for name in (ours, stock))
            rows.append(["×".join(map(str, shape)), ours, stock, *times, f"{seconds[stock] / seconds[ours]:.1f}×"])
    print(f"float32, {torch.get_num_threads()} threads, torch {torch.__version__}, diffusers {diffusers.__version__}")
    print(
        tabulate(rows, ["Latent", "Ours", "Stock", "Ours, µs", "Stock, µs", "Faster"], "github", disable_numparse=True)
    )


if __name__ == "__main__":
    with torch.no_grad():
        main()
