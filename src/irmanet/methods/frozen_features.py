"""A frozen backbone's features, of whole images and of exposed fields. All schemes and folds share them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from irmanet.core.fingerprints import derive_seed
from irmanet.core.tensor_files import Tensors
from irmanet.models.backbone import Backbone
from irmanet.models.inference import infer
from irmanet.models.inputs.cache import InputCache
from irmanet.models.inputs.field import ViewsAndField, variants
from irmanet.training.stages import Stage, StageRunner

_IMAGES_A_STAGE = 1024  # A few minutes on a CPU, which is the most that a kill should lose.

_VARIANTS_AT_ONCE = 32


def frozen_features(
    runner: StageRunner, backbone: Backbone, images: np.ndarray, key: object, mirror: np.ndarray | None = None
) -> Tensor:
    """Compute the features of all images or, if given, of the mirror images at the positions ``mirror``.

    Args:
        key: What identifies the backbone and the images.
    """
    if mirror is None:
        return features_at(
            runner, backbone, backbone.width, np.arange(len(images)), images.__getitem__, key, True
        )
    return features_at(runner, backbone, backbone.width, mirror, lambda at: images[at][..., ::-1], key, False)


def features_at(
    runner: StageRunner,
    network: nn.Module,
    width: int,
    positions: np.ndarray,
    images_at: Callable[[np.ndarray], np.ndarray],
    *key: object,
) -> Tensor:
    """Compute the features of ``images_at(positions)``, in cached stages. ``key`` identifies the images."""

    def work(part: np.ndarray, task: str) -> Tensors:
        return {"vectors": infer(network, np.ascontiguousarray(images_at(part)), runner.device, task)}

    features = torch.empty(len(positions), width)
    for start in range(0, len(positions), _IMAGES_A_STAGE):
        part = positions[start : start + _IMAGES_A_STAGE]
        stage = Stage("features", [*key, part.tolist()], shared=True)
        task = f"frozen features {start + 1}-{start + len(part)} of {len(positions)}"
        features[start : start + len(part)] = runner.compute(stage, partial(work, part, task))["vectors"]
    return features


@dataclass(frozen=True)
class Overviews:
    """Field features of the records at ``positions``, in stages that all folds, schemes and seeds share.

    Attributes:
        key: What identifies the backbone.
    """

    cache: InputCache
    runner: StageRunner
    backbone: Backbone
    key: object

    def plain(self, size: int, positions: np.ndarray, mirror: bool = False) -> Tensor:
        return self._of(size, positions, lambda at: self._fields(at, mirror), ["plain", mirror])

    def varied(self, size: int, positions: np.ndarray, mirror: np.ndarray, number: int) -> Tensor:
        """Embed each field's ``number``-th random variant, mirrored if its position is in ``mirror``."""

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
