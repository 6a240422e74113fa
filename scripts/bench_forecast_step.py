"""What each interface of a forecast adds to a run of 50 steps at a speed-up of 3, with a model that costs nothing.

The figures are microseconds beyond the same run without a forecast. It uses a CUDA device if there is one.
"""

import functools
import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import diffusers
import numpy as np
import torch
from timing import DEVICE, LATENTS, SD, clock, medians, show, step_timer
from torch import Tensor

import expsamplers as es

STEPS, SPEEDUP, ROUNDS = 50, 3, 9

type Tick = Callable[[], object]
"""Each run calls this once in each step. It returns its forecast, if it has one."""


class FreeUNet(diffusers.ModelMixin, diffusers.ConfigMixin):
    config_name = "config.json"

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_to_config(in_channels=channels, sample_size=64, time_cond_proj_dim=None)
        self.weight = torch.nn.Parameter(torch.zeros((), device=DEVICE))

    def forward(self, sample: Tensor, timestep: Tensor, encoder_hidden_states: Tensor, **_: Any) -> tuple[Tensor]:
        return (sample,)


@functools.cache
def pipeline(channels: int) -> Any:
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    scheduler = diffusers.EulerDiscreteScheduler(**SD, steps_offset=1)
    return diffusers.StableDiffusionPipeline(unet=FreeUNet(channels), scheduler=scheduler, **absent)


def in_a_pipeline(x: Tensor, tick: Tick, is_forecast: bool) -> Any:
    pipe, prompt = pipeline(x.shape[1]), torch.zeros(len(x), 77, 768, device=DEVICE)
    pipe.progress_bar = lambda **_: _Bar(tick)
    handle = es.forecast(pipe, SPEEDUP) if is_forecast else None
    prompts = {"prompt_embeds": prompt, "negative_prompt_embeds": prompt}
    pipe(**prompts, latents=x.flatten(2, -2), num_inference_steps=STEPS, output_type="latent")
    if handle:
        handle.remove()
    return handle


class _Bar:
    def __init__(self, tick: Tick) -> None:
        self.update = tick

    def __enter__(self) -> _Bar:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def in_k_diffusion(x: Tensor, tick: Tick, is_forecast: bool) -> Any:
    def sample_euler(model: Any, x: Tensor, sigmas: Tensor, callback: Tick) -> Tensor:
        for sigma, following in pairwise(sigmas):
            x = torch.lerp(model(x, sigma.expand(len(x))), x, following / sigma)
            callback()
        return x

    sampler = es.k_forecast(sample_euler, SPEEDUP) if is_forecast else sample_euler
    sampler(lambda x, sigma: x / 2, x, _SIGMAS.to(DEVICE), tick)
    return sampler


def in_a_loop(x: Tensor, tick: Tick, is_forecast: bool) -> Any:
    forecaster = es.Forecaster(_SIGMAS, SPEEDUP) if is_forecast else lambda function, x: (x, function(x))
    for sigma, following in pairwise(_SIGMAS.tolist()):
        x, denoised = forecaster(lambda x: x / 2, x)
        x = torch.lerp(denoised, x, following / sigma)
        tick()
    return forecaster


_SIGMAS = es.k_sigmas(STEPS, grid="simple")


def added(run: Callable[[Tensor, Tick, bool], Any], x: Tensor) -> list[float]:
    """The seconds that are added to a skipped step, to a real one, and to the whole run."""
    differences = []
    for _ in range(ROUNDS):
        durations = []
        for is_forecast in (False, True):
            times = [clock()]
            forecast = run(x, lambda times=times: times.append(clock()), is_forecast)
            durations.append(np.diff([*times, clock()]))
        if forecast.model_calls != -(-STEPS // SPEEDUP):
            raise RuntimeError(forecast.reason)
        difference, real = durations[1] - durations[0], np.isin(range(STEPS), forecast.plan.calls)
        differences.append([np.median(difference[:-1][~real]), np.median(difference[:-1][real]), difference.sum()])
    return [statistics.median(column) for column in zip(*differences, strict=True)]


@torch.no_grad()
def main() -> None:
    diffusers.utils.logging.set_verbosity_error()
    rows = []
    for name in ("SD", "video"):
        x = torch.randn(LATENTS[name], device=DEVICE)
        (stock,) = medians({"stock": step_timer(diffusers.DPMSolverMultistepScheduler(**SD), x)}, ROUNDS).values()
        for interface, run in (("forecast", in_a_pipeline), ("k_forecast", in_k_diffusion), ("Forecaster", in_a_loop)):
            rows.append([name, interface, *(f"{1e6 * each:,.0f}" for each in (*added(run, x), stock))])
    headers = ["Latent", "Interface", "Skipped step", "Real step", "Whole run", "A step of stock DPM++ 2M"]
    show(f"Microseconds on {DEVICE}", headers, rows)


if __name__ == "__main__":
    main()
