"""The size of a call's latent, which many pipelines make only after they have set their timesteps."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from expsamplers.hosts.diffusers.traits import config_of, network_of, part

_SPATIAL_FACTORS = ("vae_scale_factor", "vae_scale_factor_spatial", "vae_spatial_compression_ratio")
_TEMPORAL_FACTORS = ("vae_scale_factor_temporal", "vae_temporal_compression_ratio")


def latent_size(pipe: Any, arguments: Mapping[str, Any]) -> int | None:
    """The number of values in one sample's latent, or None if the call does not tell."""
    if isinstance(latents := arguments.get("latents"), Tensor) and latents.ndim > 1:
        return math.prod(latents.shape[1:])
    network, vae = config_of(network_of(pipe)), config_of(part(pipe, "vae"))
    channels = vae.get("latent_channels") or vae.get("z_dim") or network.get("in_channels")
    if not isinstance(channels, int):
        return None
    image, height, width = (arguments.get(name) for name in ("image", "height", "width"))
    factor = _factor(pipe, _SPATIAL_FACTORS)
    if isinstance(height, int) and isinstance(width, int):
        area = (height // factor) * (width // factor)
    elif isinstance(image, Tensor) and image.ndim > 2:
        is_encoded = image.shape[-3] == channels
        area = math.prod(side // (1 if is_encoded else factor) for side in image.shape[-2:])
    elif isinstance(side := network.get("sample_size"), int):
        area = side**2
    else:
        return None
    return channels * area * ((_frames(arguments) - 1) // _factor(pipe, _TEMPORAL_FACTORS) + 1)


def _factor(pipe: Any, names: tuple[str, ...]) -> int:
    factors = (getattr(pipe, name, None) for name in names)
    return next((factor for factor in factors if isinstance(factor, int)), 1)


def _frames(arguments: Mapping[str, Any]) -> int:
    frames, video = arguments.get("num_frames"), arguments.get("video")
    if isinstance(frames, int):
        return frames
    if isinstance(video, list) and video:
        return len(video[0]) if isinstance(video[0], list) else len(video)
    return video.shape[1] if isinstance(video, Tensor) and video.ndim == 5 else 1
