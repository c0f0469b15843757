"""A preview of the inputs that the methods make of one radiograph."""

from pathlib import Path

import torch
from PIL import Image

from irmanet.data.drawing import Tile, as_picture, contact_sheet
from irmanet.data.readers.decoding import WORKING_SIDE
from irmanet.data.readers.images import read_working_copy
from irmanet.models.inputs.features import FeatureVectors
from irmanet.models.inputs.prepare import InputSettings, SquareImages

_SIDE = 300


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
    tiles.append(Tile(as_picture(projections, 0, 1, _SIDE), ["features=radon: one row for each angle"]))
    return contact_sheet(image.name, [tiles[:4], tiles[4:]], _SIDE)
