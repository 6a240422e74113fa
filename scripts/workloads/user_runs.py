"""Users' own settings, whose pictures a forecast tries to keep."""

import copy
import functools
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor

from expsamplers.hosts.diffusers.borrowing import run_pipeline
from workloads.settings import Setting

_FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}
EPSILON_SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "DDIM": ("DDIMScheduler", {"clip_sample": False}),
    "clipping DDIM": ("DDIMScheduler", {"clip_sample": True}),
    "DDPM": ("DDPMScheduler", {"clip_sample": True, "variance_type": "fixed_small"}),
    "Euler": ("EulerDiscreteScheduler", {}),
    "Euler a": ("EulerAncestralDiscreteScheduler", {}),
    "Heun": ("HeunDiscreteScheduler", {}),
    "DPM2": ("KDPM2DiscreteScheduler", {}),
    "LMS": ("LMSDiscreteScheduler", {}),
    "PNDM": ("PNDMScheduler", {"skip_prk_steps": True}),
    "DPM++ 2M": ("DPMSolverMultistepScheduler", {}),
    "DPM++ 2M Karras": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "DPM++ 2M SDE": ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
    "DPM++ 2S": ("DPMSolverSinglestepScheduler", {"lower_order_final": True}),
    "DPM++ SDE": ("DPMSolverSDEScheduler", {"noise_sampler_seed": 0}),
    "DEIS-3": ("DEISMultistepScheduler", {"solver_order": 3}),
    "UniPC": ("UniPCMultistepScheduler", {}),
    "SA-Solver": ("SASolverScheduler", {"algorithm_type": "data_prediction"}),
}
FLOW_SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "flow Euler": ("FlowMatchEulerDiscreteScheduler", {}),
    "flow Heun": ("FlowMatchHeunDiscreteScheduler", {}),
    "flow DPM++ 2M": ("DPMSolverMultistepScheduler", _FLOW),
    "flow UniPC": ("UniPCMultistepScheduler", _FLOW),
}
SCHEDULERS = EPSILON_SCHEDULERS | FLOW_SCHEDULERS
_shared_pipeline = functools.cache(Setting.pipeline)


class UserRun(NamedTuple):
    """A workload, a key of `SCHEDULERS`, the number of steps, and the strength of an edit."""

    setting: Setting
    scheduler: str
    steps: int
    strength: float = 1.0

    def __str__(self) -> str:
        return f"{self.setting}, {self.scheduler} at {self.steps}" + (", an edit" if self.strength < 1 else "")

    def pipeline(self) -> Any:
        """A new pipeline, around networks that others share."""
        pipe, (name, options) = copy.copy(_shared_pipeline(self.setting)), SCHEDULERS[self.scheduler]
        pipe.scheduler = getattr(diffusers, name).from_config(pipe.scheduler.config, **options)
        return pipe

    def calls(self, runs: int, images: int, for_test: bool) -> list[dict[str, Any]]:
        """An edit starts from the model's own unguided pictures."""
        calls = [call | {"num_inference_steps": self.steps} for call in self.setting.calls(runs, images, for_test)]
        if self.strength == 1:
            return calls
        pictures = (results(self.pipeline(), call | {"guidance_scale": 1.0}, 9000, 20) for call in calls)
        return [call | {"image": each, "strength": self.strength} for call, each in zip(calls, pictures, strict=True)]


def results(pipe: Any, call: dict[str, Any], seed: int, steps: int | None = None) -> Tensor:
    return torch.as_tensor(run_pipeline(pipe, pipe.scheduler, call, steps, seed)[0])
