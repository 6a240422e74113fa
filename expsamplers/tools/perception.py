"""A perceptual distance between pictures: the cosine distance of a vision network's features."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor
from transformers import AutoModel

from expsamplers.core.schedules import Array

DINOV2 = "facebook/dinov2-small"
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PerceptualDistance:
    """`network` is a DINOv2 model on the Hub or in a folder."""

    def __init__(self, network: str = DINOV2) -> None:
        self._network = AutoModel.from_pretrained(network)

    @torch.no_grad()
    def features(self, pictures: Sequence[Image]) -> Tensor:
        pixels = np.stack(
            [np.asarray(picture.convert("RGB").resize((224, 224), Resampling.BICUBIC)) for picture in pictures]
        )
        normalised = torch.tensor((pixels / 255 - _IMAGENET_MEAN) / _IMAGENET_STD).float().permute(0, 3, 1, 2)
        return torch.cat([self._network(batch).pooler_output for batch in normalised.split(16)])

    def __call__(self, pictures: Sequence[Image], reference_features: Tensor) -> Array:
        return (1 - torch.cosine_similarity(self.features(pictures), reference_features)).double().numpy()
