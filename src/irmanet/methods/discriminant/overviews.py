"""A frozen backbone's overviews of the exposed fields: as they are, mirrored, varied and altered."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from irmanet.fingerprints import derive_seed
from irmanet.inputs.cache import InputCache
from irmanet.inputs.field import ViewsAndField
from irmanet.inputs.variants import variants
from irmanet.methods.frozen_features import features_at
from irmanet.methods.stages import Runner
from irmanet.models.backbone import Backbone

_VARIANTS_AT_ONCE = 32


@dataclass(frozen=True)
class Overviews:
    """Each is of the records at ``positions``, and is a stage that all folds, schemes and seeds share.

    Attributes:
        key: What identifies the backbone.
    """

    cache: InputCache
    runner: Runner
    backbone: Backbone
    key: object

    def plain(self, size: int, positions: np.ndarray, mirror: bool = False) -> Tensor:
        return self._of(size, positions, lambda at: self._fields(at, mirror), ["plain", mirror])

    def varied(self, size: int, positions: np.ndarray, mirror: np.ndarray, number: int) -> Tensor:
        """The ``number``-th random variant of each. Those at the positions in ``mirror`` are mirrored."""

        def images_at(part: np.ndarray) -> np.ndarray:
            fields, flipped = torch.tensor(self._fields(part)), torch.from_numpy(np.isin(part, mirror))
            fields[flipped] = fields[flipped].flip(-1)
            random = torch.Generator().manual_seed(derive_seed("variants", number, int(part[0])))
            return torch.cat([variants(batch, random) for batch in fields.split(_VARIANTS_AT_ONCE)]).numpy()

        return self._of(size, positions, images_at, ["varied", number, mirror.tolist()])

    def altered(self, size: int, positions: np.ndarray, alteration: int) -> Tensor:
        negative, turns = divmod(alteration, 4)

        def images_at(part: np.ndarray) -> np.ndarray:
            return np.rot90(self._rows[part][:, [negative]], turns, axes=(2, 3))

        return self._of(size, positions, images_at, ["altered", alteration])

    def _of(
        self, size: int, positions: np.ndarray, images_at: Callable[[np.ndarray], np.ndarray], change: object
    ) -> Tensor:
        network, width = _Overview(self.backbone, size), self.backbone.overview_width
        key = self.cache.key(self._prepare), self.key, size, change
        return features_at(self.runner, network, width, positions, images_at, *key)

    def _fields(self, positions: np.ndarray, mirror: bool = False) -> np.ndarray:
        return self._rows[positions][:, :1, :, :: -1 if mirror else 1]

    @property
    def _prepare(self) -> ViewsAndField:
        return ViewsAndField([], [], self.backbone.size, negatives=True)

    @cached_property
    def _rows(self) -> np.ndarray:
        return self.cache.rows(self._prepare)


class _Overview(nn.Module):
    def __init__(self, backbone: Backbone, size: int) -> None:
        super().__init__()
        self.backbone, self._size = backbone, size

    def forward(self, fields: Tensor) -> Tensor:
        return self.backbone.overview(fields, self._size)
