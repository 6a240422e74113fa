"""The table of pipeline families. `scripts/survey_pipelines.py` checks it against diffusers' source."""

import re
from collections.abc import Mapping
from enum import Enum
from functools import cache
from typing import NamedTuple


class Guides(Enum):
    """How a family's arguments give the scale w of u + w·(c − u), where c is conditional and u is not."""

    USUALLY = "w is guidance_scale"
    FROM_ZERO = "w is guidance_scale + 1"
    FROM_ZERO_ABOVE_ONE = "w is guidance_scale + 1, once guidance_scale is above 1"
    BY_TRUE_SCALE = "w is true_cfg_scale, with a negative prompt; guidance_scale is at most an input of the network"
    BY_INPUT = "w is 1; guidance_scale is at most an input of the network"


class Family(NamedTuple):
    """What the pipelines of one family do, beyond the scheduler protocol.

    Attributes:
        guides: How it states its guidance.
        time_format: What reaches a flow's bfloat16 network of each timestep; or "int64", which any network gets.
        keeps_sigmas: Whether it steps something else on the sigmas that it makes, so that they cannot be replaced.
        steps_copies: Whether it steps copies of its scheduler, of which none sees the whole run.
        is_distilled: Whether all its checkpoints are distilled for few steps.
        refusal: Why it cannot take our scheduler.
        forecast_refusal: Why its model's outputs cannot be forecast.
    """

    guides: Guides = Guides.USUALLY
    time_format: str = "bfloat16"
    keeps_sigmas: bool = False
    steps_copies: bool = False
    is_distilled: bool = False
    refusal: str | None = None
    forecast_refusal: str | None = None


_PER_TOKEN = "steps each token from its own noise level"
_BY_CLASS = "branches on its scheduler's class"
_INTERNALS = "uses its scheduler's internals"
_INVERSE = "needs the timesteps of its inverse scheduler"
_STEP_ENDS = "tells its scheduler where each step ends"
_ATTENTION = "reads its network's attention at each step"
_OWN_PACE = "steps parts of its latents at paces of their own"
_GRADIENTS = "follows gradients through its network at each step"

FAMILIES: Mapping[str, Family] = {
    # The first pattern that matches a class's name, less "Pipeline", gives its family.
    "StableDiffusionLatentUpscale": Family(refusal="assumes Euler's scaling of the latents"),
    "LTXCondition|SanaWM.*": Family(refusal=_PER_TOKEN, forecast_refusal=_PER_TOKEN),
    "LTXI2VLongMultiPrompt|LTX2DFR.*": Family(refusal=_BY_CLASS, steps_copies=True, forecast_refusal=_OWN_PACE),
    "CycleDiffusion|StableDiffusionParadigms|TextToVideoZero.*": Family(
        refusal=_INTERNALS, forecast_refusal="uses its network's outputs outside its scheduler's step"
    ),
    "StableDiffusionPix2PixZero": Family(refusal=_INVERSE, forecast_refusal=_GRADIENTS),
    "StableDiffusionAttendAndExcite": Family(forecast_refusal=_GRADIENTS),
    "AnyFlow.*": Family(refusal=_STEP_ENDS, is_distilled=True),
    "Bria|EasyAnimate.*|HiDreamImage|LongCatAudioDiT|AudioDiffusion|StableDiffusionModelEditing": Family(
        refusal=_BY_CLASS
    ),
    "LEditsPP.*": Family(refusal=_INTERNALS, forecast_refusal=_ATTENTION),
    "Cosmos3.*": Family(refusal=_INTERNALS, steps_copies=True),
    "ChronoEdit|Cosmos.*|DanceDiffusion": Family(refusal=_INTERNALS),
    "StableDiffusionDiffEdit": Family(refusal=_INVERSE),
    "Kandinsky(V22)?Prior.*|UnCLIP.*": Family(refusal=_STEP_ENDS, forecast_refusal=_STEP_ENDS),
    "CogVideoX.*|CogView3Plus|ConsisID|StableVideoDiffusion|StableAudio|StableCascade.*|Wuerstchen.*|Helios.*"
    "|ScoreSdeVe|KarrasVe|RePaint|RFD4Proteina.*|MiniMaxH3.*|PikaH3.*|PImageOSS": Family(
        refusal="has a noise schedule of its own"
    ),
    "LatentConsistencyModel.*|ConsistencyModel|SanaSprint.*": Family(
        refusal="runs a consistency model", is_distilled=True
    ),
    "Amused.*|VQDiffusion|LLaDA2|DiffusionGemma": Family(refusal="samples discrete tokens"),
    "StableDiffusionPanorama": Family(steps_copies=True),
    "StableDiffusionSAG": Family(time_format="int64", forecast_refusal=_ATTENTION),
    "SkyReelsV2DiffusionForcing.*": Family(time_format="int64", steps_copies=True, forecast_refusal=_OWN_PACE),
    "LTX2.*|Kandinsky6TI2VA": Family(time_format="float32", keeps_sigmas=True, steps_copies=True),
    "CogView4.*|GlmImage": Family(time_format="float32", keeps_sigmas=True),
    "Kandinsky3.*": Family(Guides.FROM_ZERO_ABOVE_ONE),
    "ZImage.*|Krea2": Family(Guides.FROM_ZERO, "float32"),
    "DreamLiteMobile": Family(Guides.BY_INPUT, is_distilled=True),
    ".*(Distilled|Turbo).*": Family(is_distilled=True),
    "Flux2Klein(Inpaint)?": Family(),
    "Flux2.*|FluxFill|FluxControl(Img2Img|Inpaint)?|FluxControlNet(Img2Img|Inpaint)|VisualCloze.*": Family(
        Guides.BY_INPUT
    ),
    "Flux.*|HunyuanVideo(ImageToVideo|Framepack)?|HunyuanSkyreels.*": Family(Guides.BY_TRUE_SCALE),
    "QwenImage.*": Family(Guides.BY_TRUE_SCALE, "bfloat16_fraction"),
    "StableDiffusion3.*|Wan.*|LucyEdit|LTX.*|Lumina.*": Family(time_format="float32"),
}

WINDOWS: Mapping[str, str | None] = {
    "control_guidance_start": None,
    "control_guidance_end": None,
    "adapter_conditioning_factor": None,
    "gligen_scheduled_sampling_beta": None,
    "cfg_trunc_ratio": None,
    "skip_layer_guidance_start": "skip_guidance_layers",
    "skip_layer_guidance_stop": "skip_guidance_layers",
}
"""The parameters that give a point in a run as a share of its steps, each with any other that turns it on."""


@cache
def family_named(name: str) -> Family | None:
    stem = re.sub("(Modular)?Pipeline", "", name)
    return next((family for names, family in FAMILIES.items() if re.fullmatch(names, stem)), None)


def diffusers_class(pipeline_class: type) -> type | None:
    """The class itself or its nearest ancestor in diffusers, apart from the bases that all pipelines share."""
    classes = (each for each in pipeline_class.__mro__ if each.__module__.startswith("diffusers."))
    return next((each for each in classes if "Pipeline" in each.__name__ and each.__name__ not in _BASES), None)


_BASES = ("DiffusionPipeline", "ModularPipeline")


def family_of(pipeline_class: type, takes_true_scale: bool) -> Family:
    """A custom pipeline that derives from none in diffusers is usually an edited copy of one, with its parameters."""
    if known := diffusers_class(pipeline_class):
        return family_named(known.__name__) or Family()
    return Family(Guides.BY_TRUE_SCALE if takes_true_scale else Guides.USUALLY)
