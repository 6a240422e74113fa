"""The node that calibrates the loaded model, with its LoRAs and its conditioning."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from expsamplers.calibration.calibrator import Calibrator, read_budgets
from expsamplers.calibration.runner import Arguments
from expsamplers.comfyui.host import CATEGORY, MORE_PROMPTS, NODE_ID, latent_for, new_file, progress_on, save
from expsamplers.core.host_run import NOT_CALIBRATED, HostRun
from expsamplers.core.schedules import DiscreteVP, FlowMatching, Schedule
from expsamplers.hosts.kdiffusion.host import Sampling
from expsamplers.runtime import loop
from expsamplers.runtime.engine import Engine
from expsamplers.runtime.trial import Trial
from expsamplers.solvers.request import Request


@dataclass
class _Runner:
    """A calibration's `Runner`, for which a run is one sampling job of the host."""

    model: Any
    negative: Any
    latent: Tensor

    architecture, scale_keywords = None, ("scale",)

    @cached_property
    def schedule(self) -> Schedule:
        """The model's schedule in diffusers' timesteps, so that the file serves there too."""
        model_sampling = self.model.get_model_object("model_sampling")
        sampling = Sampling.of(model_sampling)
        if sampling.is_flow:
            return FlowMatching(sampling.shift, t_min=1.0, t_max=1000.0)
        if not hasattr(model_sampling, "linear_start"):
            return sampling.schedule()
        signal = 1 / (1 + model_sampling.sigmas.cpu().double().numpy() ** 2)
        if getattr(model_sampling, "zsnr", False):  # ComfyUI stops just short of zero
            signal[-1] = 0.0
        return DiscreteVP(1 - signal / np.append(1.0, signal[:-1]))

    def run(self, arguments: Arguments, seed: int, trial: Trial) -> None:
        import comfy.model_management
        import comfy.sample
        import comfy.samplers

        schedule, sampling = self.schedule, Sampling.of(self.model.get_model_object("model_sampling"))
        plan = trial.choose(Request(schedule, trial.steps, guidance=arguments["scale"], size=self.latent[0].numel()))
        # The host carries a diffusion's state as x0 + σ·ε.
        sigmas = [level.sigma if sampling.is_flow else min(level.ratio, sampling.highest) for level in plan.levels]
        noise = torch.randn(self.latent.shape, generator=torch.Generator().manual_seed(seed))

        def sampler(denoiser: Any, x: Tensor, _: Tensor, extra_args: dict[str, Any], **__: Any) -> Tensor:
            calls = iter(zip(plan.levels, sigmas, strict=True))

            def predict_x0(x: Tensor, _: Tensor) -> Tensor:
                comfy.model_management.throw_exception_if_processing_interrupted()
                level, sigma = next(calls)
                return denoiser(x * (sigma / level.sigma), x.new_full(x.shape[:1], sigma), **extra_args)

            engine = Engine(plan, schedule, "x0", None, trial.observer, trial.rows)
            return loop.run(engine, predict_x0, noise.to(x) * schedule.noise_scale(plan.levels[0]))

        job = comfy.samplers.KSAMPLER(sampler), torch.tensor(sigmas), arguments["positive"], self.negative, self.latent
        comfy.sample.sample_custom(self.model, noise, arguments["scale"], *job, disable_pbar=True, seed=seed)


class ExpCalibrate:
    """Measures a model, and saves a file that `ExpSampler` lists."""

    CATEGORY, FUNCTION, RETURN_TYPES, RETURN_NAMES, OUTPUT_NODE = CATEGORY, "calibrate", ("STRING",), ("summary",), True
    DESCRIPTION = "Measure this model once, at this size and cfg. Varied prompts make the result hold for others."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = {
            "model": ("MODEL",),
            "positive": ("CONDITIONING",),
            "negative": ("CONDITIONING",),
            "latent_image": ("LATENT",),
            "cfg": ("FLOAT", {"default": 7.0, "min": 1.0, "max": 100.0, "step": 0.1}),
            "name": ("STRING", {"default": "my-model"}),
            "fitted_steps": ("INT", {"default": 0, "min": 0, "max": 50, "tooltip": "Also fit a plan for these steps."}),
            "images": ("INT", {"default": 0, "min": 0, "max": 1000, "tooltip": "0 takes the usual number."}),
        }
        return {"required": required, "optional": MORE_PROMPTS, "hidden": NODE_ID}

    def calibrate(
        self,
        model: Any,
        positive: Any,
        negative: Any,
        latent_image: dict[str, Any],
        cfg: float,
        name: str,
        fitted_steps: int = 0,
        images: int = 0,
        node_id: Any = None,
        **more_prompts: Any,
    ) -> dict[str, Any]:
        path, budgets = new_file(name), read_budgets([fitted_steps] if fitted_steps else [], images or None)
        if latent_image["samples"].is_nested:
            raise ValueError("this latent has several parts, as for video with sound; ExpCalibrateForecast serves it")
        empty = latent_image | {"samples": torch.zeros_like(latent_image["samples"])}
        runner = _Runner(model, negative, latent_for(model, empty))
        if HostRun(0, guidance=cfg).is_like_schnell(runner.schedule):
            raise ValueError(NOT_CALIBRATED)
        calls = [{"positive": each, "scale": cfg} for each in (positive, *more_prompts.values()) if each is not None]
        calibrator = Calibrator(runner, calls, budgets, images or None, 0, progress_on(node_id))
        return save(calibrator.fit(*budgets), path, node_id)
