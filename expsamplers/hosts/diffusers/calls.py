"""What one call of a pipeline means, from its declared parameters alone."""

import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

from expsamplers.hosts.diffusers.families import WINDOWS, Guides
from expsamplers.hosts.diffusers.sizes import latent_size
from expsamplers.hosts.diffusers.traits import Traits, config_of, is_modular, parameters_of, part, traits_of
from expsamplers.runtime.noise import Generators
from expsamplers.solvers.request import Handover

Arguments = Mapping[str, Any]

# Custom pipelines have their own names for what they edit, such as init_image or video_path.
_EDITED, _NOT_EDITED = ("image", "video", "audio", "frames"), ("control", "ip_adapter", "num_", "guidance", "mask")
_MASK = re.compile("mask|mask_(image|video)|(image|inpaint|inpainting)_mask")


class Call(NamedTuple):
    """The defaults stand for a loop of the user's own, of which nothing is known.

    Attributes:
        guidance: The scale w of the guidance u + w·(c − u), which is what stiffens the ODE.
        embedded_guidance: A scale that is only an input of the network.
        handover: Where a second network takes over, as in Wan 2.2.
        size: The number of values in one sample's latent.
        strength: The share of the steps that an edit takes.
        edit_steps: The number of steps that an edit takes, where the call says that instead.
        denoising_end: The share of the schedule after which a base stops.
        is_refiner: Whether it goes on from where a base stopped.
        windows: The shares of the run's steps at which something is turned on or off.
        makes_sigmas: Whether sigmas that reach the scheduler are the pipeline's habit, and free to be replaced.
        is_masked: Whether a part of the picture is kept.
        generator: The call's, which many pipelines do not pass on to their scheduler.
    """

    guidance: float | None = None
    embedded_guidance: float | None = None
    handover: Handover | None = None
    size: int | None = None
    strength: float = 1.0
    edit_steps: int | None = None
    denoising_end: float | None = None
    is_refiner: bool = False
    windows: tuple[float, ...] = ()
    makes_sigmas: bool = False
    is_masked: bool = False
    generator: Generators = None

    @property
    def is_split(self) -> bool:
        """Whether a base and a refiner share the run."""
        return self.is_refiner or self.denoising_end is not None

    def cutoff(self, train_timesteps: int) -> int:
        """The lowest timestep that a base runs, as SDXL's pipelines round it."""
        return round(train_timesteps * (1 - (self.denoising_end or 1)))

    def skipped_steps(self, steps: int) -> int:
        """How many of the scheduler's steps an edit leaves out. FLUX and its kin round up, and may take one more."""
        return steps - (int(steps * self.strength) if self.edit_steps is None else min(self.edit_steps, steps))


def read_call(pipe: Any, arguments: Arguments) -> Call:
    """The facts of a call. Parameters that `arguments` leaves out have their defaults."""
    traits, arguments = traits_of(pipe), {**parameters_of(pipe), **arguments}
    is_refiner = _is_share(arguments.get("denoising_start"))
    strength = _number(arguments.get("strength"))
    edits = strength is not None and _has_something_to_edit(arguments) and not is_refiner
    return Call(
        guidance=_guidance(pipe, traits, arguments),
        embedded_guidance=_number(arguments.get("guidance_scale")) if traits.embeds_guidance else None,
        handover=_handover(pipe, arguments),
        size=latent_size(pipe, arguments),
        strength=min(max(strength or 0.0, 0.0), 1.0) if edits else 1.0,
        edit_steps=arguments["num_inference_steps"] if edits and arguments.get("enforce_inference_steps") else None,
        denoising_end=arguments["denoising_end"] if _is_share(arguments.get("denoising_end")) else None,
        is_refiner=is_refiner,
        windows=tuple(sorted({float(share) for share in _windows(pipe, arguments) if _is_share(share)})),
        makes_sigmas=arguments.get("sigmas") is None and not traits.family.keeps_sigmas,
        is_masked=any(_MASK.fullmatch(name) for name, value in arguments.items() if value is not None),
        generator=arguments.get("generator"),
    )


def scale_parameter(pipe: Any) -> str:
    """The parameter that sets the pipeline's classifier-free guidance."""
    return "true_cfg_scale" if traits_of(pipe).family.guides is Guides.BY_TRUE_SCALE else "guidance_scale"


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, Real) else None


def _is_share(value: Any) -> bool:
    return 0 < (_number(value) or 0) < 1


def _has_something_to_edit(arguments: Arguments) -> bool:
    given = [name for name, value in arguments.items() if value is not None and not isinstance(value, Real)]
    inputs = [name for name in given if not any(word in name for word in _NOT_EDITED)]
    # Video pipelines take the video to edit as `latents` too; elsewhere that is the initial noise.
    return any(word in name for name in inputs for word in _EDITED) or ("video" in arguments and "latents" in given)


def _guidance(pipe: Any, traits: Traits, arguments: Arguments) -> float | None:
    if (guider := part(pipe, "guider")) is not None:
        if not config_of(guider).get("enabled", True):
            return 1.0
        scale = _number(getattr(guider, "guidance_scale", None))
        is_from_zero = getattr(guider, "use_original_formulation", False)
        return None if scale is None else max(1.0, scale + 1 if is_from_zero else scale)
    scale = _stated_scale(traits, arguments)
    if scale is None:
        takes_scale = any("guidance" in name or "cfg" in name for name in arguments)
        is_known = traits.name.endswith("Pipeline") and not takes_scale and not is_modular(pipe)
        scale = 1.0 if is_known or traits.embeds_guidance else None
    # Perturbed-attention guidance pushes as far again.
    return None if scale is None else max(scale, 1.0) + (_number(arguments.get("pag_scale")) or 0)


def _stated_scale(traits: Traits, arguments: Arguments) -> float | None:
    guides, scale = traits.family.guides, _number(arguments.get("guidance_scale"))
    if guides is Guides.BY_TRUE_SCALE:
        has_negative = any(arguments.get(name) is not None for name in ("negative_prompt", "negative_prompt_embeds"))
        return _number(arguments.get("true_cfg_scale")) if has_negative else 1.0
    if traits.embeds_guidance:
        return 1.0
    if scale is None and arguments.get("guidance_schedule") is not None:  # Ideogram has a scale for each step
        return float(max(arguments["guidance_schedule"]))
    if scale is not None and (guides is Guides.FROM_ZERO or (guides is Guides.FROM_ZERO_ABOVE_ONE and scale > 1)):
        return scale + 1
    return scale


def _handover(pipe: Any, arguments: Arguments) -> Handover | None:
    if part(pipe, "transformer_2") is None or (share := config_of(pipe).get("boundary_ratio")) is None:
        return None
    return Handover(share, _number(arguments.get("guidance_scale_2")))


def _windows(pipe: Any, arguments: Arguments) -> Iterator[Any]:
    for name, switch in WINDOWS.items():
        if switch is None or arguments.get(switch) is not None:
            value = arguments.get(name)
            yield from value if isinstance(value, list | tuple) else [value]  # each ControlNet may have its own
    yield from (config_of(part(pipe, "guider")).get(name) for name in ("start", "stop"))
    callback = arguments.get("callback_on_step_end")
    for each in part(callback, "callbacks") or [callback]:
        yield config_of(each).get("cutoff_step_ratio")
