"""The Radon paper's inputs (projections, gradient histograms or pixels), and a preview of all inputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from PIL import Image
from pydantic import Field, TypeAdapter
from torch import Tensor

from irmanet import ops
from irmanet.core.settings import Location, Settings
from irmanet.data.drawing import Tile, as_picture, contact_sheet
from irmanet.data.readers.decoding import WORKING_SIDE
from irmanet.data.readers.images import read_working_copy
from irmanet.errors import IrmanetError
from irmanet.models.inference import Traits
from irmanet.models.inputs.augmentation import AugmentSettings
from irmanet.models.inputs.prepare import InputSettings, Prepare, SquareImages, each_to_square
from irmanet.ops.descriptors import projection_length

_TILE_SIDE = 300


class _ImageFeatures(Settings):
    traits: ClassVar[Traits] = Traits()
    standardised: ClassVar[bool] = False
    size: int = Field(ge=8, le=1024)


class RadonFeatures(_ImageFeatures):
    standardised: ClassVar[bool] = True
    name: Literal["radon"]
    angles: int = Field(ge=1, le=360)

    @property
    def width(self) -> int:
        return self.angles * projection_length(self.size)

    @property
    def picture_rows(self) -> int:
        return self.angles

    def describe(self, squares: Tensor) -> Tensor:
        return ops.Radon(self.angles, normalise=True)(squares)[:, 0]


class HogFeatures(_ImageFeatures):
    traits: ClassVar[Traits] = Traits(no_gradients="HOG features have")
    name: Literal["hog"]
    orientations: int = Field(ge=1, le=180)
    cells: int = Field(ge=1, le=64)

    @property
    def width(self) -> int:
        return self.orientations * self.cells**2

    @property
    def picture_rows(self) -> int:
        return self.cells

    def describe(self, squares: Tensor) -> Tensor:
        return ops.hog(squares, self.orientations, self.cells)


class RawFeatures(_ImageFeatures):
    name: Literal["raw"]

    @property
    def width(self) -> int:
        return self.size**2

    @property
    def picture_rows(self) -> int:
        return self.size

    def describe(self, squares: Tensor) -> Tensor:
        return squares


class PrecomputedFeatures(Settings):
    picture_rows: ClassVar[int] = 1
    name: Literal["precomputed"]
    file: Location
    standardised: bool


ImageFeatures = RadonFeatures | HogFeatures | RawFeatures
FeatureSettings = Annotated[ImageFeatures | PrecomputedFeatures, Field(discriminator="name")]


class FeatureVectors(Prepare):
    """Pad with black to a centred square, scale, and describe: ``(B, width)`` floats."""

    def __init__(self, features: dict[str, Any]) -> None:
        super().__init__()
        self.arguments = {"features": features}
        self.features: ImageFeatures = TypeAdapter(ImageFeatures).validate_python(features)
        self.traits = self.features.traits

    def assemble(self, stacks: Sequence[Tensor]) -> Tensor:
        return self.features.describe(self.squares(stacks)).flatten(1)

    def squares(self, stacks: Sequence[Tensor]) -> Tensor:
        return each_to_square(stacks, "constant", self.features.size)


class AugmentedVectors(FeatureVectors):
    """The features of a randomly changed copy of each image. Used in training only."""

    def __init__(self, features: dict[str, Any], augment: AugmentSettings, seed: int) -> None:
        super().__init__(features)
        self.arguments |= {"augment": augment.key, "seed": seed}
        self._augment = augment

    def squares(self, stacks: Sequence[Tensor]) -> Tensor:
        return self._augment.build(self.features.size)(super().squares(stacks))


class GivenVectors(Prepare):
    """The placeholder ``Prepare`` of a model whose features were computed by another program."""

    traits = Traits(reads_images=False)

    def __init__(self) -> None:
        super().__init__()
        self.arguments = {}

    def assemble(self, stacks: Sequence[Tensor]) -> Tensor:
        raise IrmanetError("This model was trained on precomputed features, so it cannot read images.")


def preview(image: Path, inputs: list[InputSettings], radon: dict[str, object]) -> Image.Image:
    """The radiograph, each of the inputs, and its Radon projections."""
    pixels = read_working_copy(image)
    originals = [torch.from_numpy(pixels)[None]]
    tiles = [Tile(pixels, ["as read"])]
    for settings in inputs:
        square = SquareImages(settings.channels(), settings.paddings, WORKING_SIDE)(originals)[0]
        tiles.append(Tile(square.movedim(0, -1).squeeze(-1).numpy(), [f"input={settings.name}"]))
    features = FeatureVectors(radon)
    projections = features(originals).view(features.features.picture_rows, -1).numpy()
    tiles.append(Tile(as_picture(projections, 0, 1, _TILE_SIDE), ["features=radon: one row for each angle"]))
    return contact_sheet(image.name, [tiles[:4], tiles[4:]], _TILE_SIDE)
