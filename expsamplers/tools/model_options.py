"""From the shared options to a loaded pipeline, and the keyword arguments of its calls."""

import inspect
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from expsamplers.hosts.diffusers.attaching import attach
from expsamplers.hosts.diffusers.calls import read_call
from expsamplers.hosts.diffusers.families import Guides
from expsamplers.hosts.diffusers.loading import load_pipeline
from expsamplers.hosts.diffusers.loras import apply_loras
from expsamplers.hosts.diffusers.traits import accepts, parameters_of, traits_of
from expsamplers.solvers.calibration import Calibration
from expsamplers.solvers.codec import FILE_NAME
from expsamplers.tools.options import IMAGE_MODEL, TEXT_MODEL
from expsamplers.tools.prompts import read_prompts


@contextmanager
def memory_advice(*options: str) -> Iterator[None]:
    """Turn running out of memory into advice."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:  # the CPU and MPS have no class of their own for it
        words = ("out of memory", "can't allocate memory", "not enough memory", "size calculation overflowed")
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or any(each in str(error) for each in words)):
            raise
        advice = ", ".join([*options, "a smaller --width and --height", "--dtype float16"])
        raise ValueError(f"the device ran out of memory; try {advice}, or --offload") from error


@dataclass
class ModelOptions:
    """The values of `model_options`. `inputs` maps further keywords of each call to their flags and values."""

    model: str | None
    variant: str | None
    config: str | None
    lora: Sequence[tuple[str, float]]
    prompt: str | None
    prompts: Path | None
    negative_prompt: str | None
    width: int | None
    height: int | None
    device: str | None
    dtype: str | None
    offload: bool
    prediction: str | None = None
    distilled: bool | None = None
    inputs: dict[str, tuple[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.prompt is not None and self.prompts:
            raise ValueError("give --prompt or --prompts, not both")
        self.texts = read_prompts(self.prompts) if self.prompts else [] if self.prompt is None else [self.prompt]
        self.name = self.model or (TEXT_MODEL if self.texts else IMAGE_MODEL)

    @cached_property
    def _device(self) -> torch.device:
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

    @cached_property
    def pipe(self) -> Any:
        """The pipeline, loaded. It is on the CPU until `move_to_device`."""
        dtype = getattr(torch, self.dtype) if self.dtype else None
        pipe = load_pipeline(self.name, self.variant, self.config, self._device, dtype, self.prediction)
        apply_loras(pipe, self.lora)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def own_calibration(self) -> Calibration | None:
        """The calibration.json in the model's folder, if there is one."""
        path = Path(self.name, FILE_NAME)
        return Calibration.load(path) if path.is_file() else None

    def declare_distilled(self) -> None:
        """Tell the scheduler what --distilled says, for a command that does not attach by itself."""
        if self.distilled is not None:
            attach(self.pipe, distilled=self.distilled)

    def move_to_device(self) -> None:
        with memory_advice():
            if self.offload:
                self.pipe.enable_model_cpu_offload(device=self._device)
            else:
                self.pipe.to(self._device)

    def texts_or(self, built_in: Sequence[str]) -> Sequence[str | None]:
        """The user's prompts, else these; for a model without text, a single None."""
        return self.texts or (built_in if accepts(self.pipe, "prompt") else [None])

    def default_of(self, name: str) -> Any:
        return parameters_of(self.pipe).get(name)

    def effective_guidance(self, call: dict[str, Any]) -> float | None:
        """The scale of classifier-free guidance that a call comes to."""
        return read_call(self.pipe, call).guidance

    def _guidance_inputs(self, guidance: float | None) -> tuple[str, float | None, str | None]:
        """The keyword for the scale, its value, and the negative prompt.

        In some families `true_cfg_scale` guides, and only with a negative prompt. Its `guidance_scale` is
        an input of the network, if the network has one.
        """
        negative, traits = self.negative_prompt, traits_of(self.pipe)
        is_plain = negative is None and (guidance is None or traits.embeds_guidance)
        if traits.family.guides is not Guides.BY_TRUE_SCALE or is_plain:
            return "guidance_scale", guidance, negative
        if guidance is None and self.default_of("true_cfg_scale") <= 1:
            guidance = self.default_of("guidance_scale")
        return "true_cfg_scale", guidance, " " if negative is None else negative

    def call(self, prompts: Sequence[str | None], guidance: float | None) -> dict[str, Any]:
        """The keyword arguments for one image of each prompt. A model without text takes prompts of None."""
        pipe, kind = self.pipe, type(self.pipe).__name__
        if prompts[0] is None and accepts(pipe, "prompt"):
            raise ValueError(f"{self.name} is a text model: give --prompt or --prompts")
        is_embedded = traits_of(pipe).embeds_guidance
        scale_name, scale, negative = self._guidance_inputs(guidance)
        given = {
            "prompt": ("--prompt", None if prompts[0] is None else list(prompts)),
            "negative_prompt": ("--negative-prompt", None if negative is None else [negative] * len(prompts)),
            scale_name: ("--guidance", scale),
            "width": ("--width", self.width),
            "height": ("--height", self.height),
            **self.inputs,
        }
        call = {name: value for name, (_, value) in given.items() if value is not None}
        for name in call:
            if not accepts(pipe, name):
                raise ValueError(f"{self.name} is a {kind}, which takes no {given[name][0]}")
        if self.negative_prompt is not None and self.effective_guidance(call) == 1:
            raise ValueError("--negative-prompt has no effect without guidance; raise --guidance, or leave it out")
        if guidance is not None and 0 < guidance < 1 and self.effective_guidance(call) == 1 and not is_embedded:
            raise ValueError(f"a {kind} takes --guidance {guidance:g} for none at all; give 1, or more")
        if (guidance or 1) > 1 and pipe.config.get("is_distilled"):
            raise ValueError(f"{self.name} is distilled, so --guidance has no effect on it")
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
