"""The small guided networks from train_small.py, each presented as an ε pipeline or as a flow pipeline."""

import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import (
    DiffusionPipeline,
    DPMSolverMultistepScheduler,
    FlowMatchEulerDiscreteScheduler,
    ImagePipelineOutput,
    UNet2DModel,
)
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear, pixel_shuffle

import expsamplers as es
from expsamplers.core.schedules import Form, Level

SIZE = 16


class Network(NamedTuple):
    name: str
    channels: int
    classes: int  # also the label that stands for "no class"

    @property
    def folder(self) -> Path:
        return Path(__file__).parent / "networks" / self.name

    def labels(self, for_test: bool) -> list[int]:
        """Where there are enough classes, the odd ones are kept out of all tuning and fitting."""
        return list(range(for_test, self.classes, 2) if self.classes > 20 else range(self.classes))

    def load(self) -> UNet2DModel:
        return UNet2DModel.from_pretrained(self.folder).float().to(memory_format=torch.channels_last)


NETWORKS = {each.name: each for each in (Network("photos", 3, 10), Network("latents", 4, 72), Network("shapes", 3, 24))}
SCHEDULERS = {
    "epsilon": partial(DPMSolverMultistepScheduler, beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"),
    "linear": DPMSolverMultistepScheduler,
    "flow": partial(FlowMatchEulerDiscreteScheduler, shift=3.0),
}


def predict_v(unet: UNet2DModel, x: Tensor, angle: Tensor, labels: Tensor) -> Tensor:
    """v = cos(angle)·ε − sin(angle)·x0, for x = cos(angle)·x0 + sin(angle)·ε."""
    return unet(x, angle * (200 / math.pi), class_labels=labels).sample


def to_pixels(x: Tensor) -> Tensor:
    """Four channels are latents, with a linear decoder."""
    if x.shape[1] == 3:
        return x
    decoder = load_file(NETWORKS["latents"].folder / "decoder.safetensors")
    return pixel_shuffle(linear(x.movedim(1, -1), **decoder).movedim(-1, 1), 2)


class SmallPipeline(DiffusionPipeline):
    """The network behaves as the kind of model that the first scheduler's config describes.

    With `image`, it edits as Stable Diffusion's img2img pipeline does.
    """

    def __init__(self, unet: UNet2DModel, scheduler: Any) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)
        presented = es.ExpScheduler.from_config(scheduler.config)
        self.schedule, self.prediction = presented.schedule, presented.prediction

    def model(self, x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        level = self.schedule.level(float(t[0]))
        v = predict_v(self.unet, x / level.norm, torch.tensor(level.angle), labels)
        unit = Level(level.t, level.alpha / level.norm, level.sigma / level.norm)
        of_x, of_v = Form(-unit.sigma, unit.alpha).convert(self.schedule.output_form(self.prediction, level), unit)
        return of_x / level.norm * x + of_v * v

    @torch.no_grad()
    def __call__(
        self,
        class_labels: list[int],
        guidance_scale: float = 4.0,
        num_inference_steps: int = 20,
        generator: torch.Generator | None = None,
        output_type: str = "pil",
        size: int = SIZE,
        image: Tensor | None = None,
        strength: float = 1.0,
    ) -> ImagePipelineOutput:
        no_class = torch.tensor(self.unet.config.num_class_embeds - 1)
        guided = es.Guidance(self.model, torch.tensor(class_labels), no_class, guidance_scale)
        x = torch.randn(len(class_labels), self.unet.config.in_channels, size, size, generator=generator)
        self.scheduler.set_timesteps(num_inference_steps)
        timesteps = self.scheduler.timesteps
        if image is not None:
            start = (num_inference_steps - int(num_inference_steps * strength)) * self.scheduler.order
            timesteps = timesteps[start:]
            self.scheduler.set_begin_index(start)
            level = self.schedule.level(float(timesteps[0]))
            x = level.alpha * image + level.sigma * x
        x = x / self._input_scale(timesteps[0])
        for t in timesteps:
            x = self.scheduler.step(guided(x * self._input_scale(t), t.expand(len(x))), t, x).prev_sample
        if output_type == "pil":
            pixels = (to_pixels(x) / 2 + 0.5).clamp(0, 1)
            return ImagePipelineOutput(self.numpy_to_pil(pixels.permute(0, 2, 3, 1).numpy()))
        return ImagePipelineOutput(x)

    def _input_scale(self, t: Tensor) -> Tensor | float:
        """Stock Euler carries its latents at another scale."""
        scale = getattr(self.scheduler, "scale_model_input", None)
        return scale(torch.ones(()), t) if scale else 1.0


def load(kind: str, network: str = "photos") -> SmallPipeline:
    """An ε model on Stable Diffusion's betas or on linear ones, or a flow with a shift of 3."""
    return SmallPipeline(NETWORKS[network].load(), SCHEDULERS[kind]())
