"""The benchmark workloads. Each is a model at one guidance scale, on seeds and classes that nothing was fitted on."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import cifar_model
import diffusers
import numpy as np
import platformdirs
import small_model

import expsamplers as es
from expsamplers.evaluation.pipeline_workload import PipelineWorkload

FIRST_TEST_SEED = 1000  # far from calibrate's seeds, and from those of tune_default.py
CACHE: Path = platformdirs.user_cache_path("expsamplers")


class Setting(NamedTuple):
    """A network, the kind of model that it is presented as, and a guidance scale."""

    network: str
    kind: str
    scale: float

    def __str__(self) -> str:
        return f"{self.network}-{self.kind}-{self.scale:g}"

    def pipeline(self) -> Any:
        diffusers.utils.logging.set_verbosity_error()
        diffusers.utils.logging.disable_progress_bar()
        return cifar_model.load() if self.network == "cifar" else small_model.load(self.kind, self.network)

    def calls(self, runs: int, batch_size: int, for_test: bool) -> list[dict[str, Any]]:
        """Pipeline calls that go through the classes in a fixed, mixed order."""
        if self.network == "cifar":
            return [{"batch_size": batch_size, "guidance_scale": self.scale}] * runs
        classes = np.random.default_rng(0).permutation(small_model.NETWORKS[self.network].labels(for_test))
        labels = np.resize(classes, (runs, batch_size)).tolist()
        return [{"class_labels": batch, "guidance_scale": self.scale} for batch in labels]

    def workload(self) -> PipelineWorkload:
        """24 CIFAR images, or 12 under guidance; 72 of a small network."""
        sizes = (2, 36) if self.network != "cifar" else (4, 6) if self.scale == 1 else (4, 3)
        return PipelineWorkload(self.pipeline(), self.calls(*sizes, for_test=True), FIRST_TEST_SEED, CACHE)


_SMALL = [
    (network, kind, scale) for network in small_model.NETWORKS for kind in ("epsilon", "flow") for scale in (1, 4, 7.5)
]
SETTINGS = {
    str(each): each for each in (Setting(*row) for row in [("cifar", "epsilon", 1), ("cifar", "epsilon", 2.5), *_SMALL])
}


@functools.cache
def _profile(network: str, kind: str) -> es.Calibration:
    scales = (1, 3, 7.5) if network != "cifar" else (1, 2.5)
    calls = [call for scale in scales for call in Setting(network, kind, scale).calls(7, 1, for_test=False)]
    return es.calibrate(Setting(network, kind, 1).pipeline(), (), calls, progress=False)


def profile_of(setting: Setting) -> es.Calibration:
    """One calibration with no fitted plan serves all of a model's scales. Guidance 4 lies between measured ones."""
    return _profile(setting.network, setting.kind)
