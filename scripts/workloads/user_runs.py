"""Users' own settings, whose pictures a forecast tries to keep."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor

import expsamplers as es
from expsamplers.hosts.diffusers.borrowing import run_pipeline
from workloads.settings import Setting

SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "DDIM": ("DDIMScheduler", {"clip_sample": False}),
    "clipping DDIM": ("DDIMScheduler", {"clip_sample": True}),
    "Euler": ("EulerDiscreteScheduler", {}),
    "flow Euler": ("FlowMatchEulerDiscreteScheduler", {}),
    "Euler a": ("EulerAncestralDiscreteScheduler", {}),
    "DPM++ 2M Karras": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "UniPC": ("UniPCMultistepScheduler", {}),
    "PNDM": ("PNDMScheduler", {"skip_prk_steps": True}),
}


class UserRun(NamedTuple):
    """A workload, a key of `SCHEDULERS`, the number of steps, and the strength of an edit."""

    setting: Setting
    scheduler: str
    steps: int
    strength: float = 1.0

    def __str__(self) -> str:
        return f"{self.setting}, {self.scheduler} at {self.steps}" + (", an edit" if self.strength < 1 else "")

    def pipeline(self) -> Any:
        pipe, (name, options) = self.setting.pipeline(), SCHEDULERS[self.scheduler]
        pipe.scheduler = getattr(diffusers, name).from_config(pipe.scheduler.config, **options)
        return pipe

    def call(self, pipe: Any, images: int, for_test: bool) -> dict[str, Any]:
        """An edit starts from the model's own unguided pictures."""
        (call,) = self.setting.calls(1, images, for_test)
        if self.strength == 1:
            return call
        pictures = results(pipe, call | {"guidance_scale": 1.0}, 20, seed=9000)
        return call | {"image": pictures, "strength": self.strength}


def results(pipe: Any, call: dict[str, Any], steps: int, seed: int) -> Tensor:
    return torch.as_tensor(run_pipeline(pipe, pipe.scheduler, call, steps, seed)[0])


def forecasts(
    pipe: Any, call: dict[str, Any], steps: int, seed: int, speedups: tuple[float, ...], calibration: Any = None
) -> Iterator[tuple[Tensor, es.Forecast]]:
    for speedup in speedups:
        with es.forecast(pipe, speedup, calibration) as handle:
            yield results(pipe, call, steps, seed), handle
