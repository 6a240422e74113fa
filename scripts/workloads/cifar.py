"""The real CIFAR-10 network, alone or under perturbed-attention guidance (Ahn et al. 2024, arXiv:2403.17377)."""

from typing import Any

import torch
from diffusers import DDPMPipeline, DiffusionPipeline, ImagePipelineOutput, UNet2DModel
from diffusers.models.attention_processor import Attention
from torch import Tensor

from workloads.networks import as_images
from workloads.winograd import use_winograd


def predict_epsilon(unet: UNet2DModel, x: Tensor, t: Tensor, guidance: float) -> Tensor:
    """The weak branch lets each position attend only to itself, in the first attention layer.

    The middle one, which diffusers perturbs by default, hardly moves this network.
    """
    if guidance == 1:
        return unet(x, t).sample

    def perturb(layer: Attention, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        weak = inputs[0][len(x) :]
        own_value = layer.to_out[0](layer.to_v(layer.group_norm(weak).movedim(1, -1))).movedim(-1, 1)
        return torch.cat([output[: len(x)], (weak + own_value) / layer.rescale_output_factor])

    with unet.down_blocks[1].attentions[0].register_forward_hook(perturb):
        strong, weak = unet(torch.cat([x, x]), t).sample.chunk(2)
    return weak.lerp(strong, guidance)


class CifarPipeline(DiffusionPipeline):
    """Unlike `DDPMPipeline`, it scales the latents as each scheduler asks, so stock Euler can compete."""

    def __init__(self, unet: UNet2DModel, scheduler: Any) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)

    @torch.no_grad()
    def __call__(
        self,
        batch_size: int = 1,
        guidance_scale: float = 1.0,
        num_inference_steps: int = 20,
        generator: torch.Generator | None = None,
        output_type: str = "pil",
    ) -> ImagePipelineOutput:
        scheduler = self.scheduler
        scheduler.set_timesteps(num_inference_steps)
        x = torch.randn(batch_size, 3, 32, 32, generator=generator)
        x = x / scheduler.scale_model_input(torch.ones(()), scheduler.timesteps[0])
        for t in scheduler.timesteps:
            epsilon = predict_epsilon(self.unet, scheduler.scale_model_input(x, t), t, guidance_scale)
            x = scheduler.step(epsilon, t, x).prev_sample
        if output_type == "pil":
            return ImagePipelineOutput(as_images(x))
        return ImagePipelineOutput(x)


def load() -> CifarPipeline:
    pipe = DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
    return CifarPipeline(use_winograd(pipe.unet.to(memory_format=torch.channels_last)), pipe.scheduler)
