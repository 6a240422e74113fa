"""Steps, whole loops, graph replay and overheads on a CUDA device, with random weights and no download.

Without CUDA it runs on the CPU at reduced size, and leaves out graph replay and peak memory.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import diffusers
import torch
from tabulate import tabulate
from timing import SD, medians, step_timer, timed

import expsamplers as es

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
DTYPE = torch.float16 if CUDA else torch.float32
LATENTS = {"SD": (1, 4, 64, 64), "SDXL": (1, 4, 128, 128), "FLUX": (1, 4096, 64), "video": (1, 16, 21, 60, 104)}


def show(title: str, headers: list[str], rows: list[list[Any]]) -> None:
    print(f"\n{title}\n\n{tabulate(rows, headers, 'github', disable_numparse=True)}", flush=True)


def peak_bandwidth() -> float:
    """Bytes a second, read and written, of a copy too large for any cache."""
    source = torch.ones(1 << 26, device=DEVICE)
    return 2 * source.nbytes / medians({"copy": timed(partial(torch.empty_like(source).copy_, source))}, 10)["copy"]


def steps() -> None:
    schedulers = {
        "ours": es.ExpScheduler(**SD, method="dpmpp_2m"),
        "DPM++ 2M": diffusers.DPMSolverMultistepScheduler(**SD),
        "UniPC": diffusers.UniPCMultistepScheduler(**SD),
    }
    rows, bandwidth = [], peak_bandwidth()
    for name, shape in LATENTS.items():
        for dtype in (torch.float16, torch.bfloat16):
            latents = torch.randn(shape, device=DEVICE, dtype=dtype)
            seconds = medians({key: step_timer(each, latents) for key, each in schedulers.items()}, 30 if CUDA else 7)
            # At the least: read the state and the output, write the state, and read and write float32 history.
            floor = latents.numel() * (3 * latents.element_size() + 8) / bandwidth
            ratios = (
                seconds["DPM++ 2M"] / seconds["ours"],
                seconds["UniPC"] / seconds["ours"],
                seconds["ours"] / floor,
            )
            rows.append([name, dtype, f"{seconds['ours'] * 1e6:,.0f}", *(f"{ratio:.1f}×" for ratio in ratios)])
    headers = ["Latent", "dtype", "dpmpp_2m, µs", "Faster than DPM++ 2M", "Faster than UniPC", "Over the floor"]
    show(f"One step (floor: {bandwidth / 1e9:,.0f} GB/s)", headers, rows)


def text_unet(name: str) -> tuple[Any, torch.Tensor, dict[str, Any]]:
    """A UNet with the architecture of SD 1.5 or SDXL, its latents, and its conditioning for a guided batch."""
    config: dict[str, Any] = {"cross_attention_dim": 768}
    size, random = 64, partial(torch.randn, device=DEVICE, dtype=DTYPE)
    added = {}
    if name == "SDXL":
        size, added = 128, {"added_cond_kwargs": {"text_embeds": random(2, 1280), "time_ids": random(2, 6)}}
        config = {
            "block_out_channels": (320, 640, 1280),
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            "transformer_layers_per_block": (1, 2, 10) if CUDA else 1,
            "attention_head_dim": (5, 10, 20) if CUDA else 2,
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        }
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


def overheads() -> None:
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
        fitted = es.ExpScheduler(**SD, prediction_type="sample", calibration=calibrate())
        plain = diffusers.DPMSolverMultistepScheduler(**SD)
        pairs[f"10 calibrated steps, {name}"] = step_timer(fitted, x, 10), step_timer(plain, x, 10)
    rows = []
    for name, actions in pairs.items():
        rounds = 2 if name.startswith(("import", "calibrate")) else 15
        seconds = medians({str(index): timed(action) for index, action in enumerate(actions)}, rounds)
        rows.append([name, *(f"{value * 1e3:,.2f}" for value in seconds.values())])
    show("Overheads, with a model that costs nothing", ["", "Ours, ms", "Stock, ms"], rows)


PARTS = {
    "steps": steps,
    "eager": partial(loops, compiled=False),
    "compiled": partial(loops, compiled=True),
    "graph": graph_replay,
    "overheads": overheads,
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
