"""The small guided networks from train_small.py, each presented as an ε pipeline or as a flow pipeline."""

from functools import partial
from typing import Any

import torch
from diffusers import (
    DiffusionPipeline,
    DPMSolverMultistepScheduler,
    FlowMatchEulerDiscreteScheduler,
    ImagePipelineOutput,
    UNet2DModel,
)
from torch import Tensor

import expsamplers as es
from expsamplers.core.levels import Form, Level
from workloads.networks import NETWORKS, SIZE, as_images, predict_v, to_pixels

SCHEDULERS = {
    "epsilon": partial(DPMSolverMultistepScheduler, beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"),
    "linear": DPMSolverMultistepScheduler,
    "flow": partial(FlowMatchEulerDiscreteScheduler, shift=3.0),
}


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
            return ImagePipelineOutput(as_images(to_pixels(x)))
        return ImagePipelineOutput(x)

    def _input_scale(self, t: Tensor) -> Tensor | float:
        """Stock Euler carries its latents at another scale."""
        scale = getattr(self.scheduler, "scale_model_input", None)
        return scale(torch.ones(()), t) if scale else 1.0


def load(kind: str, network: str = "photos") -> SmallPipeline:
    """An ε model on Stable Diffusion's betas or on linear ones, or a flow with a shift of 3."""
    return SmallPipeline(NETWORKS[network].load(), SCHEDULERS[kind]())
