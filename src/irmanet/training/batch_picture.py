"""The picture of a stage's first batch, as the network gets it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from irmanet.data.drawing import Tile, contact_sheet, save_picture
from irmanet.models.inputs.mixing import Mix, mix_of

_IMAGES, _COLUMNS = 8, 4


class BatchPicture:
    """Copies a few images on their device, so that the step does not wait, and draws them later."""

    def __init__(self, path: Path, stage: str) -> None:
        self._path, self._stage = path, stage
        self._taken: tuple[Tensor, Tensor, Mix | None] | None = None

    def take(self, batch: Any) -> None:
        """Keep the batch, unless it holds feature vectors or a user's hook has given it another form."""
        match batch:
            case [Tensor(ndim=4) as images, Tensor() as targets] if images.shape[1] in (1, 3):
                self._taken = images[:_IMAGES].detach().clone(), targets.detach().clone(), mix_of(targets)

    def draw(self, classes: Sequence[str]) -> None:
        """Write the picture of the batch that was kept, if any."""
        if self._taken is None:
            return
        (images, targets, mix), self._taken = self._taken, None
        sources = [(targets, 1.0)]
        if mix and (share := float(mix.share)) < 1:
            sources = [(mix.major, share), (mix.minor, 1 - share)]
        tiles = []
        for number, pixels in enumerate((images.float().cpu().clamp(0, 1) * 255).round().byte()):
            caption = [
                f"{share:.0%}: " * (share < 1) + _label(source[number].cpu().numpy(), classes)
                for source, share in sources
            ]
            tiles.append(Tile(pixels.permute(1, 2, 0).squeeze(2).numpy(), caption))
        height, width = images.shape[2:]
        title = f"{self._stage}: the first batch as the network gets it, at {width} x {height} pixels"
        rows = [tiles[start : start + _COLUMNS] for start in range(0, len(tiles), _COLUMNS)]
        save_picture(contact_sheet(title, rows), self._path)


def _label(target: np.ndarray, classes: Sequence[str]) -> str:
    """Return the name of a class or, for several labels, the names of the positive ones."""
    names = dict(enumerate(classes))
    numbers = np.flatnonzero(target > 0).tolist() if target.ndim else [target.item()]
    return ", ".join(str(names.get(number, number)) for number in numbers) or "no positive label"
