"""Data augmentation of training batches, by kornia on whichever device holds them."""

from functools import partial
from typing import Any

import torch
from kornia import augmentation as K
from pydantic import Field
from torch import Tensor, nn

from irmanet.core.fingerprints import fingerprint
from irmanet.core.plugins.registry import Choice, Slot, shape_of
from irmanet.core.plugins.sources import source_digests
from irmanet.core.settings import Fraction, Settings
from irmanet.models.inputs.augmentation_probe import AugmentationProbe

# The steps that have passed `require_true_labels`, since most jobs of a sweep share theirs.
_probed: set[str] = set()


class AugmentSettings(Settings):
    """How far augmentation may change each property, either way. Zero or false leaves it alone."""

    rotation: float = Field(ge=0, le=180)
    shift: Fraction
    zoom: Fraction
    brightness: Fraction
    contrast: Fraction
    saturation: Fraction
    crop: Fraction
    flip: bool
    extra: tuple[Choice, ...] = ()

    @property
    def key(self) -> dict[str, Any]:
        """The settings for a fingerprint, with the source digests of the user's own steps."""
        values = self.model_dump(exclude=None if self.extra else {"extra"})
        return values | ({"sources": source_digests(values)} if self.extra else {})

    def extras(self) -> nn.Sequential:
        """The user's own steps."""
        return nn.Sequential(*(slot.build(choice) for slot, choice in self._slots()))

    def check(self, size: int, channels: int) -> None:
        """Run the user's steps on a tiny batch."""
        images = torch.rand(2, channels, size, size, generator=torch.Generator().manual_seed(0))
        for slot, choice in self._slots():
            step = slot.build(choice)
            with slot.trying(choice, f"on images of {shape_of(images)}"):
                changed = step(images.clone())
            is_batch = isinstance(changed, Tensor) and changed.ndim == 4 and changed.is_floating_point()
            if not (
                is_batch and changed.shape[:2] == images.shape[:2] and changed.shape[2] == changed.shape[3]
            ):
                raise slot.error(
                    choice,
                    f"returned {shape_of(changed)} for images of {shape_of(images)}. An augmentation returns "
                    "as many square images of floats, with as many channels.",
                )
            slot.require_tensors(choice, step)

    def require_true_labels(self, size: int, channels: int, mirrors: bool = False) -> None:
        """Refuse a user's step that would make an image's label wrong.

        Args:
            mirrors: Whether mirror images are trained on with mirrored labels (``recipe.mirror``).
        """
        for slot, choice in self._slots():
            if (key := fingerprint(choice, source_digests(choice), size, channels, mirrors)) in _probed:
                continue
            probe = AugmentationProbe(partial(slot.build, choice), size, channels)
            with slot.trying(choice, "on a batch of made-up images"):
                if probe.mixes_images():
                    raise slot.error(
                        choice,
                        "mixes the images of a batch, but their labels would not be mixed. Leave it out. "
                        "A step of augment.extra must change each image by itself.",
                    )
                if mirrors and probe.mirrors_images():
                    raise slot.error(
                        choice,
                        "mirrors an image and keeps its code, and so would undo recipe.mirror. "
                        "Leave it out, or set recipe.mirror=false.",
                    )
            _probed.add(key)

    def _slots(self) -> list[tuple[Slot[nn.Module], Choice]]:
        return [(Slot(f"augment.extra.{at}", nn.Module), choice) for at, choice in enumerate(self.extra)]

    def build(self, size: int, channels: int = 1, extras: nn.Module | None = None) -> nn.Sequential:
        """Build the augmentation as one module on floats in [0, 1]. Crops come out ``size`` pixels wide."""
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
        return nn.Sequential(*steps, self.extras() if extras is None else extras)


class Noise(nn.Module):
    """Adds Gaussian noise to feature vectors, which kornia does not take."""

    def __init__(self, deviation: float) -> None:
        super().__init__()
        self._deviation = deviation

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors + self._deviation * torch.randn_like(vectors)


def _around_one(spread: float) -> tuple[float, float]:
    return 1 - spread, 1 + spread
