"""Train the small class-conditional UNet that the benchmarks use as their guided model.

Each class is one of scikit-image's bundled photographs (public domain or CC0), and each example a random
16×16 crop of it. The network predicts v from the angle atan(σ/α), so it serves any noise schedule.
"""

import math
from pathlib import Path

import click
import skimage.data
import torch
from diffusers import UNet2DModel
from PIL import Image
from small_model import CLASSES, PHOTOGRAPHS, SIZE, WEIGHTS, predict_v
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import trange

BATCH = 64
LABEL_DROPOUT = 0.15
PHOTO_SIZE = 64  # a crop then shows a part of an object, not only texture


def load_photographs() -> torch.Tensor:
    """One square image in [-1, 1] per class."""
    pictures = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in PHOTOGRAPHS]
    pixels = [bytearray(picture.resize((PHOTO_SIZE, PHOTO_SIZE)).tobytes()) for picture in pictures]
    stack = torch.stack([torch.frombuffer(data, dtype=torch.uint8) for data in pixels])
    return stack.view(CLASSES, PHOTO_SIZE, PHOTO_SIZE, 3).permute(0, 3, 1, 2) / 127.5 - 1


def random_crops(photographs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(CLASSES, (BATCH,))
    top, left = torch.randint(PHOTO_SIZE - SIZE + 1, (2, BATCH))
    windows = photographs.unfold(2, SIZE, 1).unfold(3, SIZE, 1)
    crops = windows[labels, :, top, left]
    return torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, crops, crops.flip(-1)), labels


@click.command(help=__doc__)
@click.option("--steps", default=8000, show_default=True, help="Optimiser steps.")
@click.option("--out", default=WEIGHTS, type=click.Path(path_type=Path), help="Folder for the weights.")
def main(steps: int, out: Path) -> None:
    torch.manual_seed(0)
    photographs = load_photographs()
    unet = UNet2DModel(
        sample_size=SIZE,
        block_out_channels=(24, 48, 48),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        norm_num_groups=8,
        num_class_embeds=CLASSES + 1,
    ).to(memory_format=torch.channels_last)
    average = AveragedModel(unet, multi_avg_fn=get_ema_multi_avg_fn(0.995))
    optimiser = torch.optim.AdamW(unet.parameters(), weight_decay=0.0, fused=True)
    learning_rate = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps, pct_start=0.05)

    for _ in (progress := trange(steps, mininterval=5)):
        x0, labels = random_crops(photographs)
        labels[torch.rand(BATCH) < LABEL_DROPOUT] = CLASSES
        angle, noise = torch.rand(BATCH, 1, 1, 1) * math.pi / 2, torch.randn_like(x0)
        alpha, sigma = angle.cos(), angle.sin()
        v = predict_v(unet, alpha * x0 + sigma * noise, angle.flatten(), labels)
        loss = (v - (alpha * noise - sigma * x0)).square().mean()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimiser.step()
        learning_rate.step()
        average.update_parameters(unet)
        progress.set_postfix(loss=loss.item(), refresh=False)

    average.module.to(memory_format=torch.contiguous_format).half().save_pretrained(out)


if __name__ == "__main__":
    main()
