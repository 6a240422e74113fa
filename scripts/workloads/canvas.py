"""Canvases: latents of today's size from the small networks, inside diffusers' real pipeline classes.

A small network paints the means of k×k blocks. Those see only 1/k of the noise, so the layout is decided at high
noise, as it is in a large model. A second trained network adds the detail, one octave at a time.
"""

import contextlib
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
from diffusers import ConfigMixin, ModelMixin
from torch import Tensor

import expsamplers as es
from expsamplers.core.levels import DATA
from workloads.networks import SIZE, Network, join_octave, pack, predict_v, split_octave, unpack

DETAIL_SIZE = 0.5  # of each added octave, against the finest one of the network's own pictures
VAE_FACTOR = 8  # which the pipelines assume when they have no VAE

# The scheduler configs of FLUX.1-dev, Wan 2.1 and SDXL base.
SCHEDULERS = {
    "flux": lambda: diffusers.FlowMatchEulerDiscreteScheduler(
        shift=3.0, use_dynamic_shifting=True, base_shift=0.5, max_shift=1.15
    ),
    "wan": lambda: diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    ),
    "sdxl": lambda: diffusers.EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", timestep_spacing="leading", steps_offset=1
    ),
}


class Canvas(torch.nn.Module):
    """Predicts x0 for a latent of 16·k by 16·k, where k is a power of 2."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.painter, self.detail = network.load(), network.load_detail()

    def forward(self, x: Tensor, alpha: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        if x.shape[-1] == SIZE:
            unit, angle = x / alpha.hypot(sigma), sigma.atan2(alpha)
            return angle.cos() * unit - angle.sin() * predict_v(self.painter, unit, angle, labels)
        sums, differences = split_octave(x)
        means = self(sums, 2 * alpha, sigma, labels)
        unit, angle = differences / (DETAIL_SIZE * alpha).hypot(sigma), sigma.atan2(DETAIL_SIZE * alpha)
        detail = angle.cos() * unit - angle.sin() * self.detail(unit, angle, means)
        return join_octave(2 * means, DETAIL_SIZE * detail)


class CanvasNetwork(ModelMixin, ConfigMixin):
    """A canvas that answers as a family's network does. A prompt's embedding is its class label."""

    config_name = "config.json"

    def __init__(self, network: Network, scheduler: Any, **config: Any) -> None:
        super().__init__()
        self.register_to_config(**config)
        self.canvas, self.no_class = Canvas(network), torch.tensor(network.classes)
        presented = es.ExpScheduler.from_config(scheduler.config)
        self.schedule, self.prediction = presented.schedule, presented.prediction

    def cache_context(self, *args: Any, **keywords: Any) -> Any:
        """diffusers' caches run on a painter that is a transformer."""
        context = getattr(self.canvas.painter, "cache_context", None)
        return context(*args, **keywords) if context else contextlib.nullcontext()

    def _reset_stateful_cache(self) -> None:
        """Pipelines call this after each run."""
        getattr(self.canvas.painter, "_reset_stateful_cache", lambda: None)()

    def predict(self, x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        level = self.schedule.level(float(t.flatten()[0]))
        x0 = self.canvas(x, torch.tensor(level.alpha), torch.tensor(level.sigma), labels.flatten().long())
        of_x, of_x0 = DATA.convert(self.schedule.output_form(self.prediction, level), level)
        return of_x * x + of_x0 * x0


class FluxCanvas(CanvasNetwork):
    """Guidance is an input of the network, as in FLUX.1-dev, which was distilled from guided outputs."""

    def forward(
        self, hidden_states: Tensor, timestep: Tensor, guidance: Tensor, pooled_projections: Tensor, **_: Any
    ) -> tuple[Tensor]:
        guided = es.Guidance(self.predict, pooled_projections[:, 0].long(), self.no_class, float(guidance[0]))
        return (pack(guided(unpack(hidden_states), 1000 * timestep.double())),)


class WanCanvas(CanvasNetwork):
    """Its videos have one frame."""

    def forward(
        self, hidden_states: Tensor, timestep: Tensor, encoder_hidden_states: Tensor, **_: Any
    ) -> tuple[Tensor]:
        return (self.predict(hidden_states[:, :, 0], timestep, encoder_hidden_states)[:, :, None],)


class SDXLCanvas(CanvasNetwork):
    add_embedding = SimpleNamespace(linear_1=SimpleNamespace(in_features=1))  # the pipeline checks this size

    def forward(self, sample: Tensor, timestep: Tensor, encoder_hidden_states: Tensor, **_: Any) -> tuple[Tensor]:
        return (self.predict(sample, timestep, encoder_hidden_states),)


def load(family: str, network: Network) -> Any:
    """The family's own pipeline class, with no text encoder and no VAE."""
    scheduler, channels = SCHEDULERS[family](), network.channels
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer"))
    if family == "wan":
        model = WanCanvas(network, scheduler, in_channels=channels, out_channels=channels, patch_size=(1, 2, 2))
        return diffusers.WanPipeline(transformer=model, scheduler=scheduler, **absent)
    absent |= dict.fromkeys(("text_encoder_2", "tokenizer_2"))
    if family == "flux":
        model = FluxCanvas(network, scheduler, in_channels=4 * channels, guidance_embeds=True)
        return diffusers.FluxPipeline(transformer=model, scheduler=scheduler, **absent)
    sizes = {"in_channels": channels, "out_channels": channels, "sample_size": 128, "addition_time_embed_dim": 0}
    model = SDXLCanvas(network, scheduler, **sizes, time_cond_proj_dim=None, addition_embed_type="text_time")
    return diffusers.StableDiffusionXLPipeline(unet=model, scheduler=scheduler, add_watermarker=False, **absent)


def call(family: str, network: Network, block: int, labels: list[int], scale: float) -> dict[str, Any]:
    """The keyword arguments that ask the pipeline for one picture of each label."""
    prompts = torch.tensor(labels, dtype=torch.float32).view(-1, 1, 1)
    negative = torch.full_like(prompts, network.classes)
    side = VAE_FACTOR * SIZE * block
    arguments = {"prompt_embeds": prompts, "height": side, "width": side, "guidance_scale": scale}
    if family == "wan":
        return arguments | {"negative_prompt_embeds": negative, "num_frames": 1}
    arguments["pooled_prompt_embeds"] = prompts[:, 0]
    if family == "flux":
        return arguments
    return arguments | {"negative_prompt_embeds": negative, "negative_pooled_prompt_embeds": negative[:, 0]}


def as_pictures(latents: Tensor) -> Tensor:
    """Any family's latents, with the shape (batch, channels, height, width)."""
    return unpack(latents) if latents.ndim == 3 else latents.flatten(1, -3)
