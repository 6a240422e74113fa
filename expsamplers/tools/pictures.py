"""PNG files and contact sheets."""

import io
import math
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageOps
from PIL.PngImagePlugin import PngInfo

_GAP = 4
_LABEL_HEIGHT = 22


def png_bytes(picture: Image.Image, metadata: Mapping[str, str] | None = None) -> bytes:
    """A PNG file with one text entry for each item of `metadata`."""
    info, file = PngInfo(), io.BytesIO()
    for name, value in (metadata or {}).items():
        info.add_text(name, value)
    picture.save(file, format="PNG", pnginfo=info)
    return file.getvalue()


def thumbnail(picture: Image.Image) -> Image.Image:
    """At most 256 pixels across. Tiny pictures grow by whole pixels, so that nothing is smoothed."""
    if max(picture.size) > 256:
        return ImageOps.contain(picture, (256, 256))
    return ImageOps.scale(picture, max(1, 96 // max(picture.size)), Image.Resampling.NEAREST).copy()


def contact_sheet(pictures: Sequence[Image.Image], row_labels: Sequence[str] = ()) -> Image.Image:
    """Pictures of one size in a square, or in one row under each label."""
    columns = len(pictures) // len(row_labels) if row_labels else math.ceil(math.sqrt(len(pictures)))
    heading = _LABEL_HEIGHT if row_labels else 0
    width, height = pictures[0].width + _GAP, pictures[0].height + _GAP + heading
    sheet = Image.new("RGB", (columns * width + _GAP, math.ceil(len(pictures) / columns) * height + _GAP), "white")
    for index, picture in enumerate(pictures):
        row, column = divmod(index, columns)
        sheet.paste(picture, (_GAP + column * width, _GAP + row * height + heading))
    for row, label in enumerate(row_labels):
        ImageDraw.Draw(sheet).text((_GAP, _GAP + row * height + 2), label, fill="black", font_size=14)
    return sheet
