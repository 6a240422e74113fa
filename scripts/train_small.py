"""Train the small class-conditional networks that the benchmarks use as guided models, and their detail networks.

The photographs are those bundled with scikit-image (public domain or CC0).
"""

import math
from collections.abc import Callable
from pathlib import Path

import click
import skimage.data
import torch
from diffusers import FluxTransformer2DModel, UNet2DModel
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import pixel_unshuffle
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import trange
from workloads.networks import NETWORKS, SIZE, WEIGHTS, Detail, Network, Painter, predict_v, split_octave

BATCH = 64
LABEL_DROPOUT = 0.15
PHOTOGRAPHS = (
    "astronaut", "brick", "camera", "chelsea", "coffee", "coins", "hubble_deep_field", "retina", "rocket", "gravel",
)  # fmt: skip
COLOUR_PHOTOGRAPHS = (
    "astronaut", "chelsea", "coffee", "hubble_deep_field", "retina", "rocket", "immunohistochemistry", "camera",
)  # fmt: skip

Batches = Callable[[], tuple[Tensor, Tensor]]


def load_photographs(names: tuple[str, ...], size: int) -> Tensor:
    """Square images in [-1, 1]."""
    pictures = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in names]
    pixels = [bytearray(picture.resize((size, size)).tobytes()) for picture in pictures]
    stack = torch.stack([torch.frombuffer(data, dtype=torch.uint8) for data in pixels])
    return stack.view(len(names), size, size, 3).permute(0, 3, 1, 2) / 127.5 - 1


def random_crops(images: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each image is a class."""
    labels = torch.randint(len(images), (BATCH,))
    top, left = torch.randint(images.shape[-1] - size + 1, (2, BATCH))
    crops = images.unfold(2, size, 1).unfold(3, size, 1)[labels, :, top, left]
    return torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, crops, crops.flip(-1)), labels


def photos() -> Batches:
    """16×16 crops of ten photographs. At 64 pixels, a crop shows a part of an object, not only texture."""
    images = load_photographs(PHOTOGRAPHS, 64)
    return lambda: random_crops(images, SIZE)


def latents() -> Batches:
    """32×32 crops of 72 overlapping parts of photographs, as the whitened 4 principal components of each 2×2 patch."""
    images = load_photographs(COLOUR_PHOTOGRAPHS, 128)
    parts = images.unfold(2, 64, 32).unfold(3, 64, 32).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    patches = pixel_unshuffle(images, 2).movedim(1, -1).flatten(0, 2)
    variances, directions = (each[..., -4:] for each in torch.linalg.eigh(patches.T.cov()))
    mean, encoder = patches.mean(0), directions / variances.sqrt()
    # An eigenvector's sign is arbitrary, and all networks on these data must share one decoder.
    if not (path := WEIGHTS / "latents" / "decoder.safetensors").exists():
        save_file({"weight": (directions * variances.sqrt()).contiguous(), "bias": mean}, path)
    encoder = encoder * (load_file(path)["weight"] * directions).sum(0).sign()

    def batch() -> tuple[Tensor, Tensor]:
        crops, labels = random_crops(parts, 2 * SIZE)
        return ((pixel_unshuffle(crops, 2).movedim(1, -1) - mean) @ encoder).movedim(-1, 1), labels

    return batch


def shapes() -> Batches:
    """A star or polygon of 3 to 6 corners in one of 6 hues, at any place, size and angle, on a random gradient."""
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, SIZE)] * 2, indexing="ij")

    def batch() -> tuple[Tensor, Tensor]:
        labels = torch.randint(24, (BATCH,))
        corners, hue = (3 + labels % 4).view(-1, 1, 1, 1), (labels // 4).view(-1, 1, 1, 1)
        left, top, size, turn, depth, tint = torch.rand(6, BATCH, 1, 1, 1)
        dx, dy = x - 0.8 * (left - 0.5), y - 0.8 * (top - 0.5)
        edge = (0.35 + 0.35 * size) * (1 + (0.1 + 0.3 * depth) * (corners * dy.atan2(dx) + math.tau * turn).cos())
        colour = 0.8 * (math.tau * ((hue + tint) / 6 + torch.arange(3).view(3, 1, 1) / 3)).cos()
        base, across, down = 0.25 * torch.randn(3, BATCH, 3, 1, 1)
        background = base + 0.6 * (across * x + down * y) + 0.04 * torch.randn(BATCH, 1, SIZE, SIZE)
        return background.lerp(colour, (20 * (edge - dx.hypot(dy))).sigmoid()).clamp(-1, 1), labels

    return batch


DATA = {"photos": photos, "latents": latents, "shapes": shapes}
BLOCKS = {
    "photos": {"block_out_channels": (24, 48, 48)},
    "latents": {"block_out_channels": (32, 48, 48)},
    "shapes": {"block_out_channels": (24, 40, 56), "resnet_time_scale_shift": "scale_shift"},
}


def untrained(network: Network) -> Painter:
    if network.name == "transformer":
        return FluxTransformer2DModel(
            in_channels=4 * network.channels,
            num_layers=1,
            num_single_layers=5,
            num_attention_heads=2,
            attention_head_dim=24,
            axes_dims_rope=(4, 10, 10),
            joint_attention_dim=network.classes + 1,
            pooled_projection_dim=network.classes + 1,
        )
    return UNet2DModel(
        sample_size=SIZE,
        in_channels=network.channels,
        out_channels=network.channels,
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        norm_num_groups=8,
        num_class_embeds=network.classes + 1,
        **BLOCKS[network.name],
    ).to(memory_format=torch.channels_last)


def denoising_loss(x0: Tensor, predict: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    angle, noise = torch.rand(len(x0), 1, 1, 1) * math.pi / 2, torch.randn_like(x0)
    alpha, sigma = angle.cos(), angle.sin()
    return (predict(alpha * x0 + sigma * noise, angle.flatten()) - (alpha * noise - sigma * x0)).square().mean()


def train(model: nn.Module, loss_of_batch: Callable[[], Tensor], steps: int) -> nn.Module:
    """The moving average of the weights, in half precision."""
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.995))
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.0, fused=True)
    learning_rate = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps, pct_start=0.05)
    for _ in (progress := trange(steps, mininterval=5)):
        loss = loss_of_batch()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        learning_rate.step()
        average.update_parameters(model)
        progress.set_postfix(loss=loss.item(), refresh=False)
    return average.module.to(memory_format=torch.contiguous_format).half()


@click.command(help=__doc__)
@click.argument("name", type=click.Choice(list(NETWORKS)))
@click.option("--detail", "is_detail", is_flag=True, help="Train the detail network of its data.")
@click.option("--steps", type=int, help="Optimiser steps. [default: 8,000 for a UNet, and otherwise 4,000]")
@click.option("--out", default=WEIGHTS, type=click.Path(path_type=Path), help="[default: the repository's weights]")
def main(name: str, is_detail: bool, steps: int | None, out: Path) -> None:
    torch.manual_seed(0)
    network = NETWORKS[name]
    batch = DATA[network.data]()
    model = Detail(network.channels) if is_detail else untrained(network)

    def loss_of_batch() -> Tensor:
        x0, labels = batch()
        if is_detail:
            sums, differences = split_octave(x0)
            return denoising_loss(differences, lambda x, angle: model(x, angle, sums / 2))
        labels[torch.rand(BATCH) < LABEL_DROPOUT] = network.classes
        return denoising_loss(x0, lambda x, angle: predict_v(model, x, angle, labels))

    trained = train(model, loss_of_batch, steps or (8000 if isinstance(model, UNet2DModel) else 4000))
    if is_detail:
        (out / network.data).mkdir(parents=True, exist_ok=True)
        save_file(trained.state_dict(), out / network.data / "detail.safetensors")
    else:
        trained.save_pretrained(out / name)


if __name__ == "__main__":
    main()
