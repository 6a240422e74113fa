"""The small trained networks from train_small.py. Each predicts v from the angle atan(σ/α), so it serves any schedule.

v = cos(angle)·ε − sin(angle)·x0, for the unit state x = cos(angle)·x0 + sin(angle)·ε.
"""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from diffusers import FluxPipeline, FluxTransformer2DModel, UNet2DModel
from diffusers.utils.pil_utils import numpy_to_pil
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear, one_hot, pixel_shuffle, pixel_unshuffle, silu

SIZE = 16
ROUGHNESS = 0.2
WEIGHTS = Path(__file__).parent / "weights"

Painter = UNet2DModel | FluxTransformer2DModel


class Network(NamedTuple):
    """A class-conditional network for 16×16 pictures, and the data that it was trained on."""

    name: str
    data: str
    channels: int
    classes: int  # also the label that stands for "no class"

    def labels(self, for_test: bool) -> list[int]:
        """Where there are enough classes, the odd ones are kept out of all tuning and fitting."""
        return list(range(for_test, self.classes, 2) if self.classes > 20 else range(self.classes))

    def load(self) -> Painter:
        if self.name in ("transformer", "rough"):
            transformer = FluxTransformer2DModel.from_pretrained(WEIGHTS / "transformer").float()
            if self.name == "rough":
                transformer.time_text_embed.register_forward_hook(_roughened)
            return transformer
        return UNet2DModel.from_pretrained(WEIGHTS / self.name).float().to(memory_format=torch.channels_last)

    def load_detail(self) -> Detail:
        detail = Detail(self.channels)
        detail.load_state_dict(load_file(WEIGHTS / self.data / "detail.safetensors"))
        return detail


NETWORKS = {
    each.name: each
    for each in (
        Network("photos", "photos", 3, 10),
        Network("latents", "latents", 4, 72),
        Network("shapes", "shapes", 3, 24),
        Network("transformer", "latents", 4, 72),
        Network("rough", "latents", 4, 72),
    )
}


def _roughened(_: nn.Module, inputs: tuple[Tensor, Tensor], embedding: Tensor) -> Tensor:
    """Large models are rougher along a run than these. So each class's embedding gets a random walk of its own in time.

    The walk is a sum of sines with amplitudes 1/k. `scripts/show_roughness.py` measures the result.
    """
    time, classes = inputs
    waves = torch.arange(4.0, 68.0, 4.0)
    phases = torch.rand(classes.shape[1], embedding.shape[1], len(waves), generator=torch.Generator().manual_seed(0))
    angles = 2 * math.pi * (phases[classes.argmax(1)] + waves * time.view(-1, 1, 1) / 100)
    return embedding + ROUGHNESS * embedding.std(1, keepdim=True) * (angles.sin() / waves).sum(-1)


def predict_v(painter: Painter, x: Tensor, angle: Tensor, labels: Tensor) -> Tensor:
    """`angle` is one for all samples, or one for each."""
    if isinstance(painter, UNet2DModel):
        return painter(x, angle * (200 / math.pi), class_labels=labels).sample
    side = x.shape[-1] // 2
    classes = one_hot(labels, painter.config.pooled_projection_dim).to(x.dtype)
    tokens = painter(
        hidden_states=pack(x),
        timestep=(angle * (0.2 / math.pi)).expand(len(x)),  # the transformer multiplies it by 1,000
        pooled_projections=classes,
        encoder_hidden_states=classes[:, None],
        txt_ids=torch.zeros(1, 3),
        img_ids=FluxPipeline._prepare_latent_image_ids(len(x), side, side, x.device, x.dtype),
        return_dict=False,
    )[0]
    return unpack(tokens)


def pack(x: Tensor) -> Tensor:
    """One token for each 2×2 patch, as FLUX has it."""
    return pixel_unshuffle(x, 2).flatten(2).transpose(1, 2)


def unpack(tokens: Tensor) -> Tensor:
    side = math.isqrt(tokens.shape[1])
    return pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (side, side)), 2)


def to_pixels(x: Tensor) -> Tensor:
    """Four channels are latents, with a linear decoder."""
    if x.shape[1] == 3:
        return x
    decoder = load_file(WEIGHTS / "latents" / "decoder.safetensors")
    return pixel_shuffle(linear(x.movedim(1, -1), **decoder).movedim(-1, 1), 2)


def as_images(pixels: Tensor) -> list[Image.Image]:
    """From values in [−1, 1]."""
    return numpy_to_pil((pixels / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).numpy())


_HAAR = torch.tensor([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2


def split_octave(x: Tensor) -> tuple[Tensor, Tensor]:
    """Haar's orthonormal transform of each 2×2 patch: twice the patch's mean, and three differences for each channel.

    White noise stays white in both. The differences have their channels last.
    """
    batch, channels, height, width = x.shape
    patches = x.reshape(batch, channels, height // 2, 2, width // 2, 2).permute(0, 2, 4, 1, 3, 5)
    parts = patches.flatten(-2) @ _HAAR
    return parts[..., 0].movedim(-1, 1), parts[..., 1:].flatten(-2)


def join_octave(sums: Tensor, differences: Tensor) -> Tensor:
    """The inverse of `split_octave`."""
    batch, channels, height, width = sums.shape
    parts = torch.cat([sums.movedim(1, -1)[..., None], differences.unflatten(-1, (channels, 3))], -1)
    patches = (parts @ _HAAR).unflatten(-1, (2, 2))
    return patches.permute(0, 3, 1, 4, 2, 5).reshape(batch, channels, 2 * height, 2 * width)


class Detail(nn.Module):
    """Predicts v for one octave's differences, given the clean picture of half the size. It takes any size."""

    def __init__(self, channels: int, width: int = 32) -> None:
        super().__init__()
        self.context = nn.Conv2d(channels, width, 3, padding=1)
        self.first, self.middle = nn.Linear(3 * channels, width), nn.Linear(width, width)
        self.last = nn.Linear(width, 3 * channels)
        self.time = nn.Sequential(nn.Linear(8, 64), nn.SiLU(), nn.Linear(64, width + 6 * channels))
        self.sizes = (3 * channels, width, 3 * channels)

    def forward(self, differences: Tensor, angle: Tensor, means: Tensor) -> Tensor:
        phases = angle.view(-1, 1, 1, 1) * torch.tensor([1.0, 2.0, 4.0, 8.0])
        gain, bias, skip = self.time(torch.cat([phases.cos(), phases.sin()], -1)).split(self.sizes, -1)
        context = self.context(means.contiguous(memory_format=torch.channels_last)).movedim(1, -1)
        hidden = silu(self.first(differences * (1 + gain)) + context + bias)
        return self.last(silu(self.middle(hidden))) + skip * differences
