"""From the shared options to a loaded pipeline, and the keyword arguments of its calls."""

import inspect
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from diffusers.utils import logging as diffusers_logging
from huggingface_hub.utils import enable_progress_bars
from transformers.utils import logging as transformers_logging

from expsamplers.cli.options import IMAGE_MODEL, TEXT_MODEL
from expsamplers.cli.prompts import read_prompts
from expsamplers.scheduler.borrowing import accepts


@contextmanager
def _quiet() -> Iterator[None]:
    """Loading is chatty, and an error should stand alone."""
    levels = {library: library.get_verbosity() for library in (diffusers_logging, transformers_logging)}
    for library in levels:
        library.set_verbosity(library.CRITICAL)
    diffusers_logging.disable_progress_bar()
    transformers_logging.disable_progress_bar()
    enable_progress_bars()  # the Hub's, which the line above turned off too: a download can take long
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for library, level in levels.items():
            library.set_verbosity(level)


@contextmanager
def memory_advice(*options: str) -> Iterator[None]:
    """Turn running out of device memory into advice."""
    try:
        yield
    except RuntimeError as error:  # MPS has no class of its own for it
        if not (isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)):
            raise
        advice = ", ".join([*options, "a smaller --width and --height", "--dtype float16"])
        raise ValueError(f"the device ran out of memory; try {advice}, or --offload") from error


@dataclass
class ModelOptions:
    """The values of `model_options`."""

    model: str | None
    prompt: str | None
    prompts: Path | None
    negative_prompt: str | None
    width: int | None
    height: int | None
    device: str | None
    dtype: str | None
    offload: bool

    def __post_init__(self) -> None:
        if self.prompt is not None and self.prompts:
            raise ValueError("give --prompt or --prompts, not both")
        self.texts = read_prompts(self.prompts) if self.prompts else [] if self.prompt is None else [self.prompt]
        self.name = self.model or (TEXT_MODEL if self.texts else IMAGE_MODEL)

    def _choose_device(self) -> torch.device:
        best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        try:
            device = torch.device(self.device or best.type)
            if device.type == "cuda" and device.index is None:
                device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.zeros(1, device=device).cpu()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(
                f"--device {self.device or best} is not available; this machine has {best.type}"
            ) from error
        if self.offload and device.type == "cpu":
            raise ValueError("--offload moves networks off a GPU, but the device is the CPU")
        return device

    def _choose_dtype(self, device: torch.device, components: dict[str, Any]) -> torch.dtype:
        if self.dtype:
            return getattr(torch, self.dtype)
        if device.type == "cpu" or "vae" not in components:
            return torch.float32
        return torch.bfloat16 if "transformer" in components else torch.float16  # transformers overflow float16

    @cached_property
    def pipe(self) -> Any:
        """The pipeline, loaded and on its device."""
        device = self._choose_device()
        if Path(self.name).exists() and not Path(self.name, "model_index.json").exists():
            raise ValueError(f"cannot load the model {self.name}: it is not a folder with a model_index.json")
        try:
            with _quiet():
                dtype = self._choose_dtype(device, DiffusionPipeline.load_config(self.name))
                pipe = DiffusionPipeline.from_pretrained(self.name, dtype=dtype)
        except Exception as error:  # the Hub, JSON, safetensors and torch each have their own
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(f"cannot load the model {self.name}: {cause}") from error
        with memory_advice():
            if self.offload:
                pipe.enable_model_cpu_offload(device=device)
            else:
                pipe.to(device)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def texts_or(self, built_in: Sequence[str]) -> Sequence[str | None]:
        """The user's prompts, else these; for a model without text, a single None."""
        return self.texts or (built_in if accepts(self.pipe, "prompt") else [None])

    def call(self, prompts: Sequence[str | None], guidance: float | None) -> dict[str, Any]:
        """The keyword arguments for one image of each prompt. A model without text takes prompts of None."""
        pipe, kind = self.pipe, type(self.pipe).__name__
        if prompts[0] is None and accepts(pipe, "prompt"):
            raise ValueError(f"{self.name} is a text model: give --prompt or --prompts")
        # Where a pipeline has both, `guidance_scale` is an input of a distilled network.
        has_negative_branch = accepts(pipe, "true_cfg_scale") and (self.negative_prompt is not None)
        given = {
            "prompt": ("--prompt", None if prompts[0] is None else list(prompts)),
            "negative_prompt": ("--negative-prompt", _repeated(self.negative_prompt, len(prompts))),
            "true_cfg_scale" if has_negative_branch else "guidance_scale": ("--guidance", guidance),
            "width": ("--width", self.width),
            "height": ("--height", self.height),
        }
        call = {name: value for name, (_, value) in given.items() if value is not None}
        for name in call:
            if not accepts(pipe, name):
                raise ValueError(f"{self.name} is a {kind}, which takes no {given[name][0]}")
        if ("width" in call) != ("height" in call) and hasattr(pipe, "unet"):  # SD would drop the one that was given
            side = pipe.unet.config.sample_size * getattr(pipe, "vae_scale_factor", 1)
            call = {"width": side, "height": side, **call}
        if prompts[0] is None:
            call["batch_size"] = len(prompts)
        try:
            inspect.signature(pipe.__call__).bind(**call)
        except TypeError as error:
            raise ValueError(f"a {kind} needs inputs that only the Python API can pass ({error})") from error
        return call


def _repeated(text: str | None, count: int) -> list[str] | None:
    return None if text is None else [text] * count
