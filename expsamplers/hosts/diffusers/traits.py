"""What is true of a pipeline in every call."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from expsamplers.hosts.diffusers.families import Family, Guides, diffusers_class, family_of
from expsamplers.solvers.architecture import Architecture

_GUIDANCE_INPUTS = ("guidance_embeds", "time_cond_proj_dim")
_NETWORKS = ("unet", "transformer", "transformer_2")


class Traits(NamedTuple):
    """The defaults stand for no pipeline at all.

    Attributes:
        name: Of its class in diffusers, also for a subclass.
        is_distilled: Whether the checkpoint says that its network predicts whole steps, and not the ODE's slope.
        embeds_guidance: Whether `guidance_scale` is at most an input of the network.
        flow_time_format: What reaches the network of a flow's timesteps; see `grids.snap`.
    """

    name: str = "pipeline"
    family: Family = Family()
    architecture: Architecture | None = None
    takes_prompt: bool = False
    is_distilled: bool = False
    is_sdxl: bool = False
    embeds_guidance: bool = False
    needs_whole_timesteps: bool = False
    flow_time_format: str = "float32"

    def check_swappable(self) -> None:
        if refusal := self.family.refusal:
            raise ValueError(f"{self.name} {refusal}, so it cannot use an ExpScheduler; keep its own scheduler")

    def check_forecastable(self) -> None:
        if refusal := self.family.forecast_refusal:
            raise ValueError(f"{self.name} {refusal}, so its model calls cannot be forecast")

    def check_measurable(self) -> None:
        """Refuse to calibrate or compare a pipeline whose latents no one scheduler sees whole."""
        if self.family.steps_copies:
            raise ValueError(f"a {self.name} steps several copies of its scheduler, so its runs cannot be measured")


def traits_of(pipe: Any) -> Traits:
    if not callable(pipe):
        return Traits()
    parameters, network = parameters_of(pipe), network_of(pipe)
    family, config = family_of(type(pipe), "true_cfg_scale" in parameters), config_of(network)
    is_half = family.time_format.startswith("bfloat16") and getattr(network, "dtype", None) == torch.bfloat16
    is_guidance_free = bool(config_of(pipe).get("is_distilled")) or part(pipe, "is_turbo") is True
    return Traits(
        name=(diffusers_class(type(pipe)) or type(pipe)).__name__,
        family=family,
        # torch.compile wraps a network in another class.
        architecture=Architecture.of(type(getattr(network, "_orig_mod", network)).__name__, config) if config else None,
        takes_prompt=not {"prompt", "prompt_embeds"}.isdisjoint(parameters),
        is_distilled=family.is_distilled or bool(config.get("use_meanflow")) or is_guidance_free,
        is_sdxl=config.get("addition_embed_type") == "text_time",
        embeds_guidance=family.guides is Guides.BY_INPUT or any(map(config.get, _GUIDANCE_INPUTS)) or is_guidance_free,
        needs_whole_timesteps=config.get("time_embedding_type") == "learned" or family.time_format == "int64",
        flow_time_format=family.time_format if is_half else "float32",
    )


def is_modular(pipe: Any) -> bool:
    return hasattr(type(pipe), "update_components")


def accepts(pipe: Any, name: str) -> bool:
    """Whether a call of the pipeline takes this keyword."""
    return name in _parameters(type(pipe).__call__)


def parameters_of(pipe: Any) -> Mapping[str, Any]:
    """The parameters that a call of the pipeline declares, with their defaults."""
    if is_modular(pipe):
        return {each.name: each.default for each in part(pipe, "_blocks").inputs if each.name}
    return _parameters(type(pipe).__call__)


@cache
def _parameters(call: Any) -> Mapping[str, Any]:
    parameters = inspect.signature(call).parameters.items()
    return {name: None if each.default is each.empty else each.default for name, each in parameters}


def network_of(pipe: Any) -> Any:
    return next((part(pipe, name) for name in _NETWORKS if part(pipe, name) is not None), None)


def part(owner: Any, name: str) -> Any:
    """An attribute, without running a property or a deprecation warning."""
    return getattr(owner, "__dict__", {}).get(name)


def config_of(owner: Any) -> Mapping[str, Any]:
    config = getattr(owner, "config", None)
    return config if isinstance(config, Mapping) else {}
