"""Telling a picture from the black square that a pipeline returns when something went wrong."""

import warnings
from contextlib import ExitStack
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

_LATENTS = "the model's output was not finite; try --dtype float32, or less --guidance"
_DECODED = "the VAE's output was not finite; try --dtype float32 or bfloat16"
_BLANKED = "the model's safety checker blanked the picture; try another prompt or seed"


class PictureCheck(ExitStack):
    """Watches one pipeline call. Once it is a PIL image, a value that was not finite looks like any other."""

    latents: Tensor

    def __init__(self, pipe: Any, batch: int) -> None:
        super().__init__()
        self._batch, self._decoded = batch, torch.ones(batch, dtype=torch.bool)
        if decoder := getattr(getattr(pipe, "vae", None), "decoder", None):
            self.enter_context(decoder.register_forward_hook(self._watch))
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "invalid value encountered in cast")

    def _is_finite(self, values: Tensor) -> Tensor:
        each = values.isfinite().flatten(1).all(1).cpu()
        return each if len(each) == self._batch else each.all().expand(self._batch)

    def _watch(self, decoder: Any, inputs: Any, output: Tensor) -> None:
        self._decoded = self._decoded & self._is_finite(output)

    def judge(self, result: Any) -> list[Image | str]:
        """Each picture, or the cause of its fault."""
        if not hasattr(result, "images"):
            raise ValueError("this pipeline does not make still pictures; use the Python API")
        flags = (getattr(result, name, None) for name in ("nsfw_content_detected", "nsfw_detected"))
        blanked = next((each for each in flags if each is not None), [False] * self._batch)
        rows = zip(result.images, self._is_finite(self.latents), self._decoded, blanked, strict=True)
        return [
            _LATENTS if not sampled else _DECODED if not decoded else _BLANKED if is_blank else picture
            for picture, sampled, decoded, is_blank in rows
        ]
