"""The benchmark workloads: CIFAR-10, and the small guided network as an ε and as a flow model."""

from pathlib import Path
from typing import Any

import diffusers
import platformdirs
import small_model
import torch

from expsamplers.evaluation.workload import Workload

NAMES = ("cifar", *(f"{kind}-{scale}" for kind in ("epsilon", "flow") for scale in (1, 4, 7.5)))
FIRST_TEST_SEED = 1000  # far from calibrate's seeds, and from the ones on which the default was chosen
CACHE: Path = platformdirs.user_cache_path("expsamplers")


def load_pipeline(name: str) -> Any:
    diffusers.utils.logging.set_verbosity_error()
    diffusers.utils.logging.disable_progress_bar()
    if name != "cifar":
        return small_model.load(name.split("-")[0])
    pipe = diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipe.unet.to(memory_format=torch.channels_last)
    return pipe


def calls_for(name: str, batches: int, batch_size: int) -> list[dict[str, Any]]:
    """Pipeline calls that go through the classes in turn."""
    if name == "cifar":
        return [{"batch_size": batch_size}] * batches
    labels = torch.arange(batches * batch_size).remainder(small_model.CLASSES).view(batches, -1).tolist()
    return [{"class_labels": batch, "guidance_scale": float(name.split("-")[1])} for batch in labels]


def load(name: str, first_seed: int = FIRST_TEST_SEED) -> Workload:
    """24 CIFAR images, or 80 small ones."""
    calls = calls_for(name, 3, 8) if name == "cifar" else calls_for(name, 2, 40)
    return Workload(load_pipeline(name), calls, first_seed, CACHE)
