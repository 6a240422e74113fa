"""The node that fits a forecast on the user's own sampler and sigmas."""

from typing import Any

import torch
from torch import Tensor

from expsamplers.calibration.forecasts import fit_forecasts
from expsamplers.calibration.recordings import Pictures
from expsamplers.calibration.runner import Arguments
from expsamplers.comfyui.forecasting import with_forecast
from expsamplers.comfyui.host import CATEGORY, MORE_PROMPTS, NODE_ID, latent_for, new_file, progress_on, save
from expsamplers.solvers.fits import LEAST_PSNR


class ExpCalibrateForecast:
    """Saves a file that the forecast nodes list, and shows its promise."""

    CATEGORY, FUNCTION, RETURN_TYPES, RETURN_NAMES, OUTPUT_NODE = CATEGORY, "calibrate", ("STRING",), ("summary",), True
    DESCRIPTION = "Fit a forecast for this model, sampler, sigmas, size and cfg, at the cost of 35 generations."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = {
            "model": ("MODEL",),
            "positive": ("CONDITIONING",),
            "negative": ("CONDITIONING",),
            "sampler": ("SAMPLER",),
            "sigmas": ("SIGMAS",),
            "latent_image": ("LATENT",),
            "cfg": ("FLOAT", {"default": 7.0, "min": 0.0, "max": 100.0, "step": 0.1}),
            "speedup": ("FLOAT", {"default": 3.0, "min": 1.1, "max": 100.0, "step": 0.1}),
            "name": ("STRING", {"default": "my-forecast"}),
            "images": ("INT", {"default": 0, "min": 0, "max": 1000, "tooltip": "0 takes the usual number."}),
        }
        vae = ("VAE", {"tooltip": "With it, the decibels are of pixels, and without it of latents."})
        return {"required": required, "optional": {"vae": vae, **MORE_PROMPTS}, "hidden": NODE_ID}

    def calibrate(
        self,
        model: Any,
        positive: Any,
        negative: Any,
        sampler: Any,
        sigmas: Tensor,
        latent_image: dict[str, Any],
        cfg: float,
        speedup: float,
        name: str,
        images: int = 0,
        vae: Any = None,
        node_id: Any = None,
        **more_prompts: Any,
    ) -> dict[str, Any]:
        import comfy.sample

        path, latent, sampler = new_file(name), latent_for(model, latent_image), with_forecast(sampler, speedup)

        def generate(arguments: Arguments, seed: int) -> Pictures:
            noise, mask = comfy.sample.prepare_noise(latent, seed), latent_image.get("noise_mask")
            job = sampler, sigmas.clone(), arguments["positive"], negative, latent, mask
            samples = comfy.sample.sample_custom(model, noise, cfg, *job, disable_pbar=True, seed=seed)
            parts = samples.unbind() if samples.is_nested else [samples]  # a video comes first, and then its sound
            if vae:
                return Pictures(vae.decode(parts[0]).reshape(len(parts[0]), -1), peak=1.0)
            return Pictures(torch.cat([part.flatten(1) for part in parts], 1))

        calls = [{"positive": each} for each in (positive, *more_prompts.values()) if each is not None]
        calibration = fit_forecasts(generate, calls, speedup, LEAST_PSNR, images or None, 0, progress_on(node_id))
        return save(calibration, path, node_id)
