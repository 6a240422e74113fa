"""The node that gives our own sampler to `SamplerCustom`."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from expsamplers.comfyui.host import CATEGORY, NO_CALIBRATION, NODE_ID, calibration_choices, chosen_calibration
from expsamplers.comfyui.text import show
from expsamplers.core.grids import as_array
from expsamplers.hosts.kdiffusion.host import Host, read_host
from expsamplers.hosts.kdiffusion.sampler import k_sampler
from expsamplers.hosts.kdiffusion.sigmas import k_sigmas
from expsamplers.solvers.calibration import Calibration, UnusedCalibrationWarning

_DISTILLED = {"unknown": None, "yes": True, "no": False}


class ExpSampler:
    """The default sampler or a calibration, with its sigmas.

    The sigmas are ComfyUI's `simple` ones, so `denoise` and `SplitSigmas` mean what they always do. The best levels
    depend on the guidance and on the latent, which only the run knows. So the sampler moves the inner ones then.
    """

    CATEGORY, FUNCTION, RETURN_TYPES = CATEGORY, "build", ("SAMPLER", "SIGMAS")
    DESCRIPTION = "The most accurate picture for a number of model calls. Connect both outputs to SamplerCustom."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = {
            "model": ("MODEL",),
            "steps": ("INT", {"default": 12, "min": 1, "max": 1000}),
            "denoise": ("FLOAT", {"default": 1.0, "min": 0.01, "max": 1.0, "step": 0.01}),
            "calibration": calibration_choices(),
            "distilled": (list(_DISTILLED),),
        }
        return {"required": required, "hidden": NODE_ID}

    def build(
        self,
        model: Any,
        steps: int,
        denoise: float = 1.0,
        calibration: str = NO_CALIBRATION,
        distilled: str = "unknown",
        node_id: Any = None,
    ) -> tuple[Any, Tensor]:
        import comfy.samplers

        measured, is_distilled = chosen_calibration(calibration), _DISTILLED[distilled]
        sampling = model.get_model_object("model_sampling")
        offered = comfy.samplers.calculate_sigmas(sampling, "simple", int(steps / denoise)).cpu()[-(steps + 1) :]
        run = k_sampler(
            None, measured, distilled=is_distilled, on_plan=lambda plan: show(node_id, f"Ran {plan.reason}.")
        )

        def sampler(denoiser: Any, x: Tensor, sigmas: Tensor, extra_args: dict[str, Any], **options: Any) -> Tensor:
            host = read_host(denoiser, extra_args, flow=False)
            host_run = replace(host.run(as_array(sigmas), x), is_distilled=is_distilled)
            if _is_part_of(sigmas, offered) and not host_run.student_cause(bool(measured)):
                ours = _our_sigmas(host, sigmas, x, measured)
                if not host.sampling.is_flow:  # a run from very high up may begin lower, on the same noise
                    x = x * (math.hypot(1, ours[0]) / math.hypot(1, sigmas[0]))
                sigmas = ours.to(sigmas)
                extra_args.get("model_options", {}).get("transformer_options", {})["sample_sigmas"] = sigmas
            return run(denoiser, x, sigmas, extra_args, **options)

        return comfy.samplers.KSAMPLER(sampler), offered


def _is_part_of(sigmas: Tensor, offered: Tensor) -> bool:
    """Whether these are the node's own sigmas or one stage of them. Any others are the user's, and are followed."""
    return 1 < len(sigmas) <= len(offered) and any(map(sigmas.cpu().equal, offered.unfold(0, len(sigmas), 1)))


def _our_sigmas(host: Host, sigmas: Tensor, x: Tensor, calibration: Calibration | None) -> Tensor:
    is_flow, lowest, highest, shift = host.sampling
    ends: dict[str, Any] = {"first": float(sigmas[0]), "last": float(sigmas[-1])}
    options: dict[str, Any] = {"flow": is_flow, "shift": shift, "guidance": host.guidance, "latent_shape": x.shape[1:]}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnusedCalibrationWarning)  # the sampler gives the same warning
        ours = k_sigmas(len(sigmas) - 1, lowest, highest, calibration=calibration, **options, **ends)
    return torch.cat([ours[:-1], sigmas[-1:].cpu()])
