"""The pipeline call that a scheduler is serving.

diffusers tells a scheduler neither the guidance scale nor the strength, and many pipelines keep them only in local
variables. So they are read from the call's stack frame. That is also right where pipelines share one scheduler, as
after `from_pipe`, and where one pipeline serves several threads.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache
from numbers import Real
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from expsamplers.planning.architecture import Architecture

_CASTS_TIMESTEPS = ("StableDiffusionSAG", "SkyReelsV2DiffusionForcing")
_STEPS_COPIES = ("StableDiffusionPanorama", "SkyReelsV2DiffusionForcing", "LTX2", "Kandinsky6TI2VA")
_GUIDES_FROM_ZERO = ("ZImage", "Krea2")  # c + s·(c − u)


class Caller(NamedTuple):
    """A pipeline, and the variables of its call. Either may be missing."""

    pipe: Any = None
    variables: Mapping[str, Any] = {}
    makes_sigmas: bool = True  # whether sigmas that arrive may be the pipeline's own, and not its user's

    @classmethod
    def find(cls, is_ours: Callable[[Any], bool], attached: Any = None) -> "Caller":
        """The innermost running call of a pipeline whose scheduler `is_ours`; failing that, the attached pipeline."""
        frame: FrameType | None = sys._getframe()
        while frame := frame and frame.f_back:
            pipe = frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
            if pipe is not None and is_ours(_part(pipe, "scheduler")):
                if hasattr(pipe, "update_components") and "state" in frame.f_locals:  # a modular pipeline
                    variables, makes_sigmas = _modular_inputs(frame.f_locals["state"].values), True
                else:
                    variables, makes_sigmas = dict(frame.f_locals), _assigns_sigmas(frame.f_code)
                # Sound that has a scheduler of its own keeps to the pipeline's sigmas, so the picture must too.
                return cls(pipe, variables, makes_sigmas and _part(pipe, "audio_scheduler") is None)
        return cls(attached)

    def number(self, name: str) -> float | None:
        value = self.variables.get(name)
        return float(value) if isinstance(value, Real) else None

    @property
    def kind(self) -> str:
        """The name of the pipeline's class in diffusers, also for a subclass."""
        classes = type(self.pipe).__mro__
        return next((each for each in classes if each.__module__.startswith("diffusers.")), classes[0]).__name__

    @property
    def network(self) -> Any:
        parts = (_part(self.pipe, name) for name in ("unet", "transformer", "transformer_2"))
        return next((part for part in parts if part is not None), None)

    @property
    def network_config(self) -> Mapping[str, Any]:
        return _config_of(self.network)

    @property
    def architecture(self) -> Architecture | None:
        network = getattr(self.network, "_orig_mod", self.network)  # through torch.compile
        return Architecture.of(type(network).__name__, self.network_config) if self.network_config else None

    @property
    def guidance(self) -> float | None:
        """The scale w of the call's guidance u + w·(c − u), which is what stiffens the ODE. None if unknown."""
        if (guider := _part(self.pipe, "guider")) is not None:
            scale = getattr(guider, "guidance_scale", None) if _config_of(guider).get("enabled", True) else 0.0
            return None if scale is None else max(1.0, scale + getattr(guider, "use_original_formulation", 0))
        if (scale := self.number("true_cfg_scale")) is not None:
            negatives = (self.variables.get(name) for name in ("negative_prompt", "negative_prompt_embeds"))
            return max(scale, 1.0) if any(each is not None for each in negatives) else 1.0
        if self.pipe is None:
            return None
        stated = (
            self.variables.get("guidance_scale"),
            _part(self.pipe, "_guidance_scale"),
            _part(self.pipe, "guidance_scale"),
        )
        if (scale := next((float(each) for each in stated if isinstance(each, Real)), None)) is None:
            takes_scale = any("guidance" in name or "cfg" in name for name in self._parameters)
            return None if takes_scale or not self.kind.endswith("Pipeline") else 1.0 + (self.number("pag_scale") or 0)
        is_embedded = self.network_config.get("guidance_embeds") or self.network_config.get("time_cond_proj_dim")
        if is_embedded or _config_of(self.pipe).get("is_distilled") or "true_cfg_scale" in self._parameters:
            scale = 1.0
        return max(scale + self.kind.startswith(_GUIDES_FROM_ZERO), 1.0) + (self.number("pag_scale") or 0)

    @property
    def _parameters(self) -> Mapping[str, Any]:
        return _call_parameters(type(self.pipe).__call__)

    @property
    def is_declared_distilled(self) -> bool:
        """Whether the checkpoint says that its network predicts whole steps, and not the ODE's slope."""
        is_named_so = any(word in self.kind for word in ("Distilled", "Turbo", "DreamLiteMobile"))
        flags = self.network_config.get("use_meanflow"), _config_of(self.pipe).get("is_distilled")
        return is_named_so or any(flags) or _part(self.pipe, "is_turbo") is True

    @property
    def is_unguided_text(self) -> bool:
        """Whether a text model runs with no guidance of any kind, which only distilled ones do well."""
        has_prompt = "prompt" in self.variables or "prompt_embeds" in self.variables
        return has_prompt and self.guidance == 1 and (self.number("guidance_scale") or 0) <= 1

    def check_measurable(self) -> None:
        """Refuse to calibrate or compare a pipeline whose latents no one scheduler sees whole."""
        if self.kind.startswith(_STEPS_COPIES):
            raise ValueError(f"a {self.kind} steps several copies of its scheduler, so its runs cannot be measured")

    @property
    def needs_whole_timesteps(self) -> bool:
        return self.network_config.get("time_embedding_type") == "learned" or self.kind.startswith(_CASTS_TIMESTEPS)

    @property
    def flow_time_format(self) -> str:
        """FLUX, Qwen-Image and their kin pass t through the latents' dtype, each in its own way."""
        if getattr(self.network, "dtype", None) != torch.bfloat16:
            return "float32"
        return "bfloat16_fraction" if self.kind.startswith("QwenImage") else "bfloat16"


def _part(owner: Any, name: str) -> Any:
    """An attribute, without running a property or a deprecation warning."""
    return getattr(owner, "__dict__", {}).get(name)


def _config_of(owner: Any) -> Mapping[str, Any]:
    config = getattr(owner, "config", None)
    return config if isinstance(config, Mapping) else {}


def _modular_inputs(values: Mapping[str, Any]) -> dict[str, Any]:
    """One pipeline serves every task, so it holds a default strength even when there is nothing to edit."""
    edits = any(values.get(name) is not None for name in ("image", "image_latents", "video"))
    return {**values, "strength": values.get("strength") if edits else None}


@cache
def _call_parameters(call: Any) -> Mapping[str, Any]:
    return inspect.signature(call).parameters


@cache
def _assigns_sigmas(code: CodeType) -> bool:
    return any(each.opname.startswith("STORE") and "sigmas" in each.argrepr for each in dis.get_instructions(code))
