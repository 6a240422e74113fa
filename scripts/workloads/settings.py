"""The benchmark workloads. Each is a model at one guidance scale, on seeds and classes that nothing was fitted on."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import platformdirs
import torch
from torch import Tensor

import expsamplers as es
from expsamplers.calibration.samplers import Sampler
from expsamplers.tools.pipeline_workload import PipelineWorkload
from workloads import canvas, cifar, small
from workloads.networks import NETWORKS

FIRST_TEST_SEED = 1000  # far from calibrate's seeds, and from those of tune_default.py
CACHE: Path = platformdirs.user_cache_path("expsamplers")
REFERENCE = Sampler("reference", {"method": "unipc_2", "grid": "logistic"})


class Setting(NamedTuple):
    """A network, the kind of model or the family that it is presented as, a guidance scale, and a canvas's blocks."""

    network: str
    kind: str
    scale: float
    block: int = 1

    def __str__(self) -> str:
        return f"{self.network}-{self.kind}-{self.scale:g}" + (f"-x{self.block}" if self.is_canvas else "")

    @property
    def is_canvas(self) -> bool:
        return self.kind in canvas.SCHEDULERS

    def pipeline(self) -> Any:
        diffusers.utils.logging.set_verbosity_error()
        diffusers.utils.logging.disable_progress_bar()
        if self.is_canvas:
            return canvas.load(self.kind, NETWORKS[self.network])
        return cifar.load() if self.network == "cifar" else small.load(self.kind, self.network)

    def calls(self, runs: int, batch_size: int, for_test: bool) -> list[dict[str, Any]]:
        """Pipeline calls that go through the classes in a fixed, mixed order."""
        if self.network == "cifar":
            return [{"batch_size": batch_size, "guidance_scale": self.scale}] * runs
        network = NETWORKS[self.network]
        classes = np.random.default_rng(0).permutation(network.labels(for_test))
        labels = np.resize(classes, (runs, batch_size)).tolist()
        if self.is_canvas:
            return [canvas.call(self.kind, network, self.block, batch, self.scale) for batch in labels]
        return [{"class_labels": batch, "guidance_scale": self.scale} for batch in labels]

    def workload(self) -> PipelineWorkload:
        """72 images of a small network, 16 of a canvas, 24 of CIFAR-10, and 12 of CIFAR-10 under guidance."""
        if self.network == "cifar":
            runs, batch_size = 4, 6 if self.scale == 1 else 3
        else:
            runs, batch_size = (2, 8) if self.is_canvas else (2, 36)
        return PipelineWorkload(self.pipeline(), self.calls(runs, batch_size, for_test=True), FIRST_TEST_SEED)

    def reference(self) -> Tensor:
        """The converged results of `workload`, which are kept outside the repository."""
        path = CACHE / f"reference-{self}.pt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(self.workload().run(REFERENCE, 160 if self.is_canvas else 100).latents, path)
        return torch.load(path)


CIFAR = [Setting("cifar", "epsilon", 1), Setting("cifar", "epsilon", 2.5)]
SMALL = [
    Setting(network, kind, scale)
    for network in ("photos", "latents", "shapes")
    for kind in ("epsilon", "flow")
    for scale in (1, 4, 7.5)
]
LARGE_FLOWS = [
    Setting("latents", "flux", 3.5, 8),
    Setting("photos", "flux", 3.5, 4),
    Setting("transformer", "flux", 3.5, 8),
    Setting("shapes", "flux", 3.5, 8),
    Setting("photos", "wan", 5, 8),
    Setting("shapes", "wan", 5, 4),
]
LARGE_SDXL = [Setting("latents", "sdxl", 5, 8), Setting("photos", "sdxl", 7.5, 4), Setting("shapes", "sdxl", 5, 8)]
GROUPS = {"large-flows": LARGE_FLOWS, "large-sdxl": LARGE_SDXL, "small": SMALL, "cifar": CIFAR}
SETTINGS = {str(each): each for group in GROUPS.values() for each in group}


def named(names: tuple[str, ...]) -> list[Setting]:
    """The settings that a command line names, singly or by group. No name means all."""
    return [each for name in names or GROUPS for each in GROUPS.get(name) or [SETTINGS[name]]]


@functools.cache
def _profile(setting: Setting, scales: tuple[float, ...]) -> es.Calibration:
    calls = [call for scale in scales for call in setting._replace(scale=scale).calls(7, 1, for_test=False)]
    return es.calibrate(setting.pipeline(), (), calls, progress=False)


def profile_of(setting: Setting) -> es.Calibration:
    """A calibration with no fitted plan. One serves all of a small model's scales, so 4 lies between measured ones."""
    scales = (setting.scale,) if setting.is_canvas else (1, 2.5) if setting.network == "cifar" else (1, 3, 7.5)
    return _profile(setting._replace(scale=1), scales)
