"""`generate --image`: turning the loaded pipeline into its img2img or inpainting form."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from expsamplers.hosts.diffusers.loading import as_editor
from expsamplers.hosts.diffusers.traits import accepts
from expsamplers.tools.model_options import ModelOptions

_MULTIPLE = 16  # every VAE and patch size divides it


def read_picture(path: Path) -> Image.Image:
    """Upright, as a viewer shows it, and on black where it is transparent."""
    with Image.open(path) as file:
        picture = ImageOps.exif_transpose(file)
    if picture.mode.startswith(("I", "F")):  # grey in 16 bits or in floats, which Pillow would clip at 255
        picture = Image.fromarray(
            (np.asarray(picture) * (255 if picture.mode == "F" else 1 / 257)).clip(0, 255).round().astype("uint8")
        )
    picture = picture.convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", picture.size, "black"), picture).convert("RGB")


def prepare_edit(options: ModelOptions, image: Image.Image, mask: Image.Image | None, strength: float | None) -> None:
    """The result has the picture's size, unless --width or --height gives another."""
    try:
        options.pipe = as_editor(options.pipe, inpaints=mask is not None)
    except ValueError as error:
        flag = "--mask" if mask else "--image"
        raise ValueError(f"{options.name} is a {type(options.pipe).__name__}, which takes no {flag}") from error
    options.pipe.set_progress_bar_config(disable=True)

    scale = options.width / image.width if options.width else options.height / image.height if options.height else 1
    natural = (max(1, round(side * scale / _MULTIPLE)) * _MULTIPLE for side in image.size)
    width, height = (given or side for given, side in zip((options.width, options.height), natural, strict=True))
    options.width, options.height = (width, height) if accepts(options.pipe, "width") else (None, None)
    options.inputs |= {
        "image": ("--image", image.resize((width, height), Image.Resampling.LANCZOS)),
        "mask_image": ("--mask", mask and mask.resize((width, height))),
        "strength": ("--strength", strength),
    }
