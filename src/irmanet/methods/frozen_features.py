"""A frozen backbone's features, of whole images and of exposed fields.

Stages share them between schemes and folds. Field features are also cached image by image, which shares
them between data sets, and with ``audit`` and ``suggest``.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from irmanet.core.fingerprints import derive_seed, fingerprint
from irmanet.core.tensor_files import Tensors, tensors_digest
from irmanet.core.terminal import progress
from irmanet.data.image_store import Entry, ImageStore
from irmanet.models.backbone import Backbone
from irmanet.models.inference import infer
from irmanet.models.inputs.cache import ImageInputs, InputCache
from irmanet.models.inputs.field import ViewsAndField, variants
from irmanet.ops import true_float32
from irmanet.training.stages import Stage, StageRunner

_IMAGES_A_STAGE = 1024  # A few minutes on a CPU, which is the most that a kill should lose.
_VARIANTS_AT_ONCE = 32

_VERSION = 1  # Part of the field features' keys: raise it when they would come out differently.
_CPU_BATCH, _GPU_BATCH = 5, 64  # On a CPU, a small batch's feature maps stay in the processor's cache.
_REQUESTS_AT_ONCE = 320  # A multiple of both, so that few batches are padded.


def frozen_features(
    runner: StageRunner, backbone: Backbone, images: np.ndarray, key: object, mirror: np.ndarray | None = None
) -> Tensor:
    """Compute the features of all images or, if given, of the mirror images at the positions ``mirror``.

    Args:
        key: What identifies the backbone and the images.
    """

    def compute(part: np.ndarray, task: str) -> Tensor:
        if mirror is None:  # A slice is no copy, which for large images would take gigabytes.
            return infer(backbone, images[part[0] : part[-1] + 1], runner.device, task)
        return infer(backbone, np.ascontiguousarray(images[part][..., ::-1]), runner.device, task)

    positions = np.arange(len(images)) if mirror is None else mirror
    return _in_stages(runner, backbone.width, positions, compute, key, mirror is None)


def _in_stages(
    runner: StageRunner,
    width: int,
    positions: np.ndarray,
    compute: Callable[[np.ndarray, str], Tensor],
    *key: object,
) -> Tensor:
    """Run ``compute`` on parts of the positions, each as a shared stage. ``key`` identifies the features."""

    def work(part: np.ndarray, task: str) -> Tensors:
        return {"vectors": compute(part, task)}

    features = torch.empty(len(positions), width)
    for start in range(0, len(positions), _IMAGES_A_STAGE):
        part = positions[start : start + _IMAGES_A_STAGE]
        stage = Stage("features", [*key, part.tolist()], shared=True)
        task = f"frozen features {start + 1}-{start + len(part)} of {len(positions)}"
        features[start : start + len(part)] = runner.compute(stage, partial(work, part, task))["vectors"]
    return features


def backbone_key(backbone: Backbone) -> list[object]:
    return [backbone.arguments, tensors_digest(backbone.state_dict())]


class FieldView(NamedTuple):
    """How the backbone is shown an image's exposed field.

    Attributes:
        content: The digest of the image's working copy.
        size: The field's side in pixels.
        alteration: A rotation or inversion, by its number in ``ALTERATIONS``.
    """

    content: str
    size: int
    alteration: int = 0
    mirror: bool = False


class FieldFeatures:
    """Computes field features, and keeps each in the image store under all that shaped it.

    Args:
        key: The result of ``backbone_key``.
    """

    def __init__(self, store: ImageStore, backbone: Backbone, key: object, device: torch.device) -> None:
        self.backbone, self.key, self._store, self._device = backbone, key, store, device
        self.prepare = ViewsAndField([], [], backbone.size, negatives=True)
        self._inputs = ImageInputs(store, self.prepare, device)
        self._folder = f"features-{fingerprint(_VERSION, self._inputs.key, key)}"

    def of(self, views: Sequence[FieldView], task: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return a row of features for each view. They are computed and cached in float32."""
        features = torch.empty(len(views), self.backbone.field_width, dtype=dtype)
        with progress(task, len(views)) as bar:
            for start in range(0, len(views), _REQUESTS_AT_ONCE):
                part = views[start : start + _REQUESTS_AT_ONCE]
                rows = bytearray().join(self._store.cached(part, self._entry, self._compute))
                features[start:][: len(part)] = torch.frombuffer(rows, dtype=torch.float32).view(
                    len(part), -1
                )
                bar.update(len(part))
        return features

    def fields(self, contents: Sequence[str]) -> Tensor:
        """Return ``(B, 2, S, S)`` bytes: each image's field, and the field of the inverted image."""
        return self._inputs.of(contents).unflatten(1, (2, self.prepare.size, self.prepare.size))

    def embed(self, fields: Sequence[Tensor], size: int) -> Iterator[Tensor]:
        """Yield the features of each ``(1, S, S)`` field, without caching them.

        Kernels may round differently for another batch size, so the last batch is padded. An image's
        features then do not depend on what was cached already.
        """
        self.backbone.to(self._device).eval()
        count = _CPU_BATCH if self._device.type == "cpu" else _GPU_BATCH
        for start in range(0, len(fields), count):
            batch = fields[start : start + count]
            padded = torch.stack([*batch, *[torch.zeros_like(batch[0])] * (count - len(batch))])
            with torch.no_grad(), true_float32():
                rows = self.backbone.field_features(padded.to(self._device), size).cpu()
            yield from rows[: len(batch)]

    def _entry(self, view: FieldView) -> Entry:
        return self._folder, f"{view.content}-{view.size}-{view.alteration}{'-mirrored' * view.mirror}"

    def _compute(self, views: Sequence[FieldView]) -> Iterator[bytes]:
        contents = list(dict.fromkeys(view.content for view in views))
        fields = dict(zip(contents, self.fields(contents), strict=True))
        by_size = defaultdict(list)
        for view in views:
            inverted, rotations = divmod(view.alteration, 4)
            field = fields[view.content][inverted, None].rot90(rotations, (1, 2))
            by_size[view.size].append(field.flip(-1) if view.mirror else field)
        rows = {size: self.embed(altered, size) for size, altered in by_size.items()}
        return (next(rows[view.size]).numpy().tobytes() for view in views)


@dataclass(frozen=True)
class FieldStages:
    """The field features of a data set's records, in stages that all folds, schemes and seeds share."""

    cache: InputCache
    runner: StageRunner
    features: FieldFeatures

    def of(self, size: int, positions: np.ndarray, alteration: int = 0, mirror: bool = False) -> Tensor:
        def compute(part: np.ndarray, task: str) -> Tensor:
            views = [FieldView(content, size, alteration, mirror) for content in self.cache.contents(part)]
            return self.features.of(views, task)

        change = ["altered", alteration] if alteration else ["plain", mirror]
        return self._stages(size, positions, compute, change)

    def varied(self, size: int, positions: np.ndarray, mirror: np.ndarray, number: int) -> Tensor:
        """Embed each field's ``number``-th random variant, mirrored if its position is in ``mirror``."""

        def compute(part: np.ndarray, task: str) -> Tensor:
            fields = self.features.fields(self.cache.contents(part))[:, :1].contiguous()
            flipped = torch.from_numpy(np.isin(part, mirror))
            fields[flipped] = fields[flipped].flip(-1)
            random = torch.Generator().manual_seed(derive_seed("variants", number, int(part[0])))
            varied = [field for batch in fields.split(_VARIANTS_AT_ONCE) for field in variants(batch, random)]
            features = torch.empty(len(part), self.features.backbone.field_width)
            with progress(task, len(part)) as bar:
                for at, row in enumerate(self.features.embed(varied, size)):
                    features[at] = row
                    bar.update()
            return features

        return self._stages(size, positions, compute, ["varied", number, mirror.tolist()])

    def _stages(
        self, size: int, positions: np.ndarray, compute: Callable[[np.ndarray, str], Tensor], change: object
    ) -> Tensor:
        key = self.cache.key(self.features.prepare), self.features.key, size, change
        return _in_stages(self.runner, self.features.backbone.field_width, positions, compute, *key)
