"""Random changes to training batches, made by kornia on whichever device holds them."""

import torch
from kornia import augmentation as K
from pydantic import Field
from torch import Tensor, nn

from irmanet.settings import Fraction, Settings


class AugmentSettings(Settings):
    """How far each property may change, either way. Zero or false leaves it alone."""

    rotation: float = Field(ge=0, le=180)
    shift: Fraction
    zoom: Fraction
    brightness: Fraction
    contrast: Fraction
    saturation: Fraction
    crop: Fraction
    flip: bool

    def build(self, size: int, channels: int = 1) -> nn.Sequential:
        """The changes as one module on floats in [0, 1]. Crops come out ``size`` pixels wide."""
        steps: list[nn.Module] = []
        if self.crop:
            steps.append(K.RandomResizedCrop((size, size), scale=(1 - self.crop, 1.0), ratio=(0.75, 1.33)))
        if self.flip:
            steps.append(K.RandomHorizontalFlip())
        if self.rotation or self.shift or self.zoom:
            shift = (self.shift, self.shift)
            steps.append(
                K.RandomAffine(self.rotation, shift, _around_one(self.zoom), padding_mode="border", p=1)
            )
        if self.brightness:
            steps.append(K.RandomBrightness(_around_one(self.brightness)))
        if self.contrast:
            steps.append(K.RandomContrast(_around_one(self.contrast)))
        if self.saturation and channels == 3:
            steps.append(K.RandomSaturation(_around_one(self.saturation)))
        return nn.Sequential(*steps)


class Noise(nn.Module):
    """Adds Gaussian noise to feature vectors, which kornia does not take."""

    def __init__(self, deviation: float) -> None:
        super().__init__()
        self._deviation = deviation

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors + self._deviation * torch.randn_like(vectors)


def _around_one(spread: float) -> tuple[float, float]:
    return 1 - spread, 1 + spread
