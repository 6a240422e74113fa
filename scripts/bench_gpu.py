"""Whole loops and graph replay on a CUDA device, with random weights and no download.

Without CUDA it runs on the CPU at reduced size, and leaves out graph replay and peak memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import click
import diffusers
import torch
from bench_loading import SDXL_UNET
from timing import CUDA, DEVICE, SD, medians, show, timed

import expsamplers as es

DTYPE = torch.float16 if CUDA else torch.float32


def text_unet(name: str) -> tuple[Any, torch.Tensor, dict[str, Any]]:
    """A UNet with the architecture of SD 1.5 or SDXL, its latents, and its conditioning for a guided batch."""
    config: dict[str, Any] = {"cross_attention_dim": 768}
    size, random = 64, partial(torch.randn, device=DEVICE, dtype=DTYPE)
    added = {}
    if name == "SDXL":
        size, added = 128, {"added_cond_kwargs": {"text_embeds": random(2, 1280), "time_ids": random(2, 6)}}
        config = SDXL_UNET | ({} if CUDA else {"transformer_layers_per_block": 1, "attention_head_dim": 2})
    if not CUDA:
        config |= {"block_out_channels": (32,) * (3 if name == "SDXL" else 4), "layers_per_block": 1}
        size //= 4
    with DEVICE:
        unet = diffusers.UNet2DConditionModel(**config).to(DTYPE).eval()
    return (
        unet,
        random(1, 4, size, size),
        {"encoder_hidden_states": random(2, 77, config["cross_attention_dim"]), **added},
    )


def denoising_loop(scheduler: Any, calls: int, advance: Callable[..., torch.Tensor], x: torch.Tensor) -> None:
    scheduler.set_timesteps(calls, device=DEVICE)
    for t in scheduler.timesteps:
        x = advance(scheduler, x, t)


def guided_step(unet: Any, conditioning: dict[str, Any], scheduler: Any, x: torch.Tensor, t: torch.Tensor) -> Any:
    unconditional, conditional = unet(torch.cat([x, x]), t, **conditioning, return_dict=False)[0].chunk(2)
    return scheduler.step(unconditional.lerp(conditional, 7.5), t, x, return_dict=False)[0]


def peak_memory(action: Callable[[], Any]) -> str:
    if not CUDA:
        return "-"
    torch.cuda.reset_peak_memory_stats()
    action()
    return f"{torch.cuda.max_memory_allocated() / 2**20:,.0f}"


def loops(compiled: bool) -> None:
    """Compiled, ours is one graph with the network; stock compiles only the network, as its step cannot be traced."""
    rows = []
    for name in ("SD 1.5", "SDXL"):
        unet, latents, conditioning = text_unet(name)
        ours = stock = partial(guided_step, unet, conditioning)
        if compiled:
            ours = partial(torch.compile(guided_step, fullgraph=True, dynamic=False), unet, conditioning)
            stock = partial(guided_step, torch.compile(unet, fullgraph=True, dynamic=False), conditioning)
        dpmpp = diffusers.DPMSolverMultistepScheduler(**SD)
        runs = {
            "ours, 10": partial(denoising_loop, es.ExpScheduler(**SD), 10, ours, latents),
            "stock, 10": partial(denoising_loop, dpmpp, 10, stock, latents),
            "stock, 20": partial(denoising_loop, dpmpp, 20, stock, latents),
        }
        seconds = medians({key: timed(run) for key, run in runs.items()}, 5)
        rows += [[name, key, f"{seconds[key] * 1e3:,.0f}", peak_memory(run)] for key, run in runs.items()]
    show(f"A guided loop, {'compiled' if compiled else 'eager'}", ["UNet", "Sampler, calls", "ms", "Peak MiB"], rows)


def graph_replay() -> None:
    blocks = {
        "block_out_channels": (128, 256, 256, 256) if CUDA else (32,) * 4,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    }
    unet = diffusers.UNet2DModel(**blocks, attention_head_dim=None).to(DEVICE, DTYPE).eval()
    noise, options = (
        torch.randn(1, 3, 32, 32, device=DEVICE, dtype=DTYPE),
        {"schedule": es.DiscreteVP.named(), "steps": 10},
    )

    def model(x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        return unet(x, t).sample

    def advance(scheduler: Any, x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        return scheduler.step(model(x, t), t, x).prev_sample

    runs = {
        "stock eager loop": partial(denoising_loop, diffusers.DPMSolverMultistepScheduler(), 10, advance, noise),
        "sample()": partial(es.sample, model, noise, **options),
    }
    if CUDA:
        runs["graph replay"] = partial(es.capture(model, noise, **options), noise)
    seconds = medians({key: timed(run) for key, run in runs.items()}, 10)
    rows = [
        [key, f"{value * 1e3:.1f}", f"{seconds['stock eager loop'] / value:.2f}×"] for key, value in seconds.items()
    ]
    show("10 calls of the CIFAR-size UNet at batch 1", ["Loop", "ms", "Faster"], rows)


PARTS = {
    "eager": partial(loops, compiled=False),
    "compiled": partial(loops, compiled=True),
    "graph": graph_replay,
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts: tuple[str, ...]) -> None:
    diffusers.utils.logging.set_verbosity_error()
    print(torch.cuda.get_device_name() if CUDA else "CPU", torch.__version__, "diffusers", diffusers.__version__)
    with torch.no_grad():
        for part in parts or PARTS:
            PARTS[part]()


if __name__ == "__main__":
    main()
