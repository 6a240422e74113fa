"""`es.Forecaster` in a hand-written loop, on the real CIFAR-10 model, beside the plain loop and fewer steps."""

from pathlib import Path

import click
import torch
from diffusers import DDIMScheduler, UNet2DModel
from workloads.networks import as_images

import expsamplers as es
from expsamplers.tools.pictures import contact_sheet, thumbnail

MODEL = "google/ddpm-cifar10-32"


@torch.no_grad()
def generate(unet: UNet2DModel, steps: int, speedup: float) -> tuple[torch.Tensor, es.Forecaster]:
    scheduler = DDIMScheduler.from_pretrained(MODEL)
    scheduler.set_timesteps(steps)
    forecaster = es.Forecaster(scheduler, speedup, guidance=1)
    x = torch.randn(8, 3, 32, 32, generator=torch.Generator().manual_seed(1000))
    for t in scheduler.timesteps:
        x, output = forecaster(lambda x, t=t: unet(x, t).sample, x)
        x = scheduler.step(output, t, x).prev_sample
    return x, forecaster


@click.command(help=__doc__)
@click.option("--out", default="results/own-loop.png", type=click.Path(path_type=Path), show_default=True)
def main(out: Path) -> None:
    unet, rows = UNet2DModel.from_pretrained(MODEL), {}
    for name, steps, speedup in (("own", 50, 1), ("forecast", 50, 3), ("fewer steps", 17, 1)):
        rows[name], forecaster = generate(unet, steps, speedup)
        distance = (rows[name] - rows["own"]).flatten(1).square().mean(1).sqrt().mean()
        print(f"{name}: {forecaster.model_calls} model calls, at an RMS distance of {distance:.4f} from own")
    out.parent.mkdir(parents=True, exist_ok=True)
    contact_sheet([thumbnail(each) for row in rows.values() for each in as_images(row)], list(rows)).save(out)
    print(f"Wrote {out}")


if __name__ == "__main__":
    main()
