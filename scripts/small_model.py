"""The small guided network from train_small.py, presented as an ε pipeline and as a flow pipeline."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import (
    DiffusionPipeline,
    DPMSolverMultistepScheduler,
    FlowMatchEulerDiscreteScheduler,
    ImagePipelineOutput,
    UNet2DModel,
)

import expsamplers as es
from expsamplers.core.schedules import Form, Level

PHOTOGRAPHS = (
    "astronaut", "brick", "camera", "chelsea", "coffee", "coins", "hubble_deep_field", "retina", "rocket", "gravel",
)  # fmt: skip
CLASSES = len(PHOTOGRAPHS)  # also the label that stands for "no class"
SIZE = 16
WEIGHTS = Path(__file__).parent / "small_unet"


def predict_v(unet: UNet2DModel, x: torch.Tensor, angle: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """v = cos(angle)·ε − sin(angle)·x0, for x = cos(angle)·x0 + sin(angle)·ε."""
    return unet(x, angle * (200 / math.pi), class_labels=labels).sample


class SmallPipeline(DiffusionPipeline):
    """The network behaves as the kind of model that the first scheduler's config describes."""

    def __init__(self, unet: UNet2DModel, scheduler: Any) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)
        self.presented_as = es.ExpScheduler.from_config(scheduler.config)

    def model(self, x: torch.Tensor, t: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        schedule = self.presented_as.schedule
        level = schedule.level(float(t[0]))
        norm, angle = math.hypot(level.alpha, level.sigma), math.atan2(level.sigma, level.alpha)
        v = predict_v(self.unet, x / norm, torch.tensor(angle), labels)
        unit = Level(level.t, level.alpha / norm, level.sigma / norm)
        of_x, of_v = Form(-unit.sigma, unit.alpha).convert(
            schedule.output_form(self.presented_as.prediction, level), unit
        )
        return of_x / norm * x + of_v * v

    @torch.no_grad()
    def __call__(
        self,
        class_labels: list[int],
        guidance_scale: float = 4.0,
        num_inference_steps: int = 20,
        generator: torch.Generator | None = None,
        output_type: str = "pil",
    ) -> ImagePipelineOutput:
        guided = es.Guidance(self.model, torch.tensor(class_labels), torch.tensor(CLASSES), guidance_scale)
        x = torch.randn(len(class_labels), 3, SIZE, SIZE, generator=generator)
        self.scheduler.set_timesteps(num_inference_steps)
        for t in self.scheduler.timesteps:
            x = self.scheduler.step(guided(x, t.expand(len(x))), t, x).prev_sample
        if output_type == "pil":
            return ImagePipelineOutput(self.numpy_to_pil((x / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).numpy()))
        return ImagePipelineOutput(x)


SCHEDULERS = {
    "epsilon": partial(DPMSolverMultistepScheduler, beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"),
    "linear": DPMSolverMultistepScheduler,
    "flow": partial(FlowMatchEulerDiscreteScheduler, shift=3.0),
}


def load(kind: str, weights: Path = WEIGHTS) -> SmallPipeline:
    """An ε model on Stable Diffusion's betas or on linear ones, or a flow with a shift of 3."""
    unet = UNet2DModel.from_pretrained(weights).float().to(memory_format=torch.channels_last)
    return SmallPipeline(unet, SCHEDULERS[kind]())
