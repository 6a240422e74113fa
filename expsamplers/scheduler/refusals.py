"""Pipelines that no swap can serve. `scripts/survey_pipelines.py` checks this list against diffusers' source."""

import re
from functools import cache

_REASONS = {
    "assumes Euler's scaling of the latents": "StableDiffusionLatentUpscale",
    "steps each token from its own noise level": "LTXCondition|SanaWM.*",
    "branches on its scheduler's class": (
        "Bria|EasyAnimate.*|HiDreamImage|LongCatAudioDiT|LTXI2VLongMultiPrompt|LTX2DFR.*|AudioDiffusion"
        "|StableDiffusionModelEditing"
    ),
    "uses its scheduler's internals": (
        "LEditsPP.*|ChronoEdit|Cosmos.*|CycleDiffusion|StableDiffusionParadigms|DanceDiffusion|TextToVideoZero.*"
    ),
    "needs the timesteps of its inverse scheduler": "StableDiffusionDiffEdit|StableDiffusionPix2PixZero",
    "tells its scheduler where each step ends": "Kandinsky(V22)?Prior.*|UnCLIP.*|AnyFlow.*",
    "has a noise schedule of its own": (
        "CogVideoX.*|CogView3Plus|ConsisID|StableVideoDiffusion|StableAudio|StableCascade.*|Wuerstchen.*|Helios.*"
        "|ScoreSdeVe|KarrasVe|RePaint|RFD4Proteina.*|MiniMaxH3.*|PikaH3.*|PImageOSS"
    ),
    "runs a consistency model": "LatentConsistencyModel.*|ConsistencyModel|SanaSprint.*",
    "samples discrete tokens": "Amused.*|VQDiffusion|LLaDA2|DiffusionGemma",
}


@cache
def refusal(name: str) -> str | None:
    """Why the pipeline class of this name cannot take our scheduler, or None if it can."""
    stem = re.sub("(Modular)?Pipeline", "", name)
    return next((reason for reason, names in _REASONS.items() if re.fullmatch(names, stem)), None)


def check_pipeline(pipeline_class: type) -> None:
    for each in pipeline_class.__mro__:
        if each.__module__.startswith("diffusers.") and (reason := refusal(each.__name__)):
            raise ValueError(f"{each.__name__} {reason}, so it cannot use an ExpScheduler; keep its own scheduler")
