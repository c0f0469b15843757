"""A frozen backbone's features.

Stages share them between schemes and folds. Those of ``model=discriminant`` are also cached image by image,
which shares them between data sets, and with ``audit`` and ``suggest``.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from irmanet.core.fingerprints import derive_seed, fingerprint
from irmanet.core.tensor_files import Tensors, tensors_digest
from irmanet.core.terminal import progress
from irmanet.data.image_store import Entry, ImageStore
from irmanet.models.backbone import Backbone
from irmanet.models.discriminant.embedding import features_of, width_of
from irmanet.models.discriminant.upright import inverted
from irmanet.models.inference import infer
from irmanet.models.inputs.cache import ImageInputs
from irmanet.models.inputs.field import variants
from irmanet.models.inputs.prepare import SquareImages
from irmanet.ops import to_unit, true_float32
from irmanet.training.stages import Stage, StageRunner

_IMAGES_A_STAGE = 1024  # A few minutes on a CPU, which is the most that a kill should lose.

_VERSION = 3  # Part of the cached features' keys: raise it when they would come out differently.
_CPU_BATCH, _GPU_BATCH = 5, 64  # On a CPU, a small batch's feature maps stay in the processor's cache.
_REQUESTS_AT_ONCE = 320  # A multiple of both, so that few batches are padded.


def frozen_features(runner: StageRunner, backbone: Backbone, images: np.ndarray, key: object) -> Tensor:
    """Compute the features of all images. ``key`` identifies the backbone and the images."""

    def compute(part: np.ndarray, task: str) -> Tensor:
        # A slice is no copy, which for large images would take gigabytes.
        return infer(backbone, images[part[0] : part[-1] + 1], runner.device, task)

    return _in_stages(runner, backbone.width, len(images), compute, key, True)  # As in stored stages' keys.


def _in_stages(
    runner: StageRunner,
    width: int,
    count: int,
    compute: Callable[[np.ndarray, str], Tensor],
    *key: object,
) -> Tensor:
    """Run ``compute`` on ``count`` positions, in shared stages. ``key`` identifies the features."""

    def work(part: np.ndarray, task: str) -> Tensors:
        return {"vectors": compute(part, task)}

    features = torch.empty(count, width)
    for start in range(0, count, _IMAGES_A_STAGE):
        part = np.arange(start, min(count, start + _IMAGES_A_STAGE))
        stage = Stage("features", [*key, part.tolist()], shared=True)
        task = f"frozen features {start + 1}-{start + len(part)} of {count}"
        features[start : start + len(part)] = runner.compute(stage, partial(work, part, task))["vectors"]
    return features


class View(NamedTuple):
    """How the backbone is shown an image's input.

    Attributes:
        content: The digest of the image's working copy.
        size: The side in pixels.
        alteration: A rotation or inversion, by its number in ``ALTERATIONS``.
        variant: The number of a random variant, from 1.
    """

    content: str
    size: int
    alteration: int = 0
    mirror: bool = False
    variant: int = 0


class ImageFeatures:
    """Computes the features of ``model=discriminant``, and keeps each in the image store.

    Attributes:
        key: Identifies the input and the backbone.
    """

    def __init__(
        self, store: ImageStore, prepare: SquareImages, backbone: Backbone, device: torch.device
    ) -> None:
        self.prepare, self.backbone, self._store, self._device = prepare, backbone, store, device
        self._inputs = ImageInputs(store, prepare, device)
        self.key = fingerprint(
            _VERSION, self._inputs.key, backbone.arguments, tensors_digest(backbone.state_dict())
        )
        self.width, self.padded = len(prepare.layers) * width_of(backbone), "constant" in prepare.paddings

    def of(
        self, views: Sequence[View], task: str, dtype: torch.dtype = torch.float32, last: int | None = None
    ) -> Tensor:
        """Return each view's features, or only their ``last`` values. They are cached whole, in float32."""
        features = torch.empty(len(views), last or self.width, dtype=dtype)
        with progress(task, len(views)) as bar:
            for start in range(0, len(views), _REQUESTS_AT_ONCE):
                part = views[start : start + _REQUESTS_AT_ONCE]
                stored = bytearray().join(self._store.cached(part, self._entry, self._compute))
                rows = torch.frombuffer(stored, dtype=torch.float32).view(len(part), -1)
                features[start:][: len(part)] = rows[:, -features.shape[1] :]
                bar.update(len(part))
        return features

    def in_stages(self, runner: StageRunner, views: Sequence[View], task: str) -> Tensor:
        """Like ``of``, but also stored as shared stages, which each fold reads from a few files."""
        return _in_stages(
            runner,
            self.width,
            len(views),
            lambda part, stage: self.of([views[at] for at in part], f"{task}: {stage}"),
            self.key,
            fingerprint(views),
        )

    def _entry(self, view: View) -> Entry:
        return f"features-{self.key}", "-".join([view.content, *(str(int(value)) for value in view[1:])])

    def _compute(self, views: Sequence[View]) -> Iterator[bytes]:
        """Yield each view's features.

        Kernels may round differently for another batch size, so the last batch is padded. An image's
        features then do not depend on what was cached already.
        """
        self.backbone.to(self._device).eval()
        count = _CPU_BATCH if self._device.type == "cpu" else _GPU_BATCH
        contents, prepare = list(dict.fromkeys(view.content for view in views)), self.prepare
        levels = self._inputs.of(contents).view(torch.uint8 if prepare.resolution.bits == 8 else torch.uint16)
        inputs = dict(zip(contents, levels.unflatten(1, (-1, prepare.size, prepare.size)), strict=True))

        def embed(size: int) -> Iterator[Tensor]:
            shown = (self._shown(inputs[view.content], view) for view in views if view.size == size)
            while batch := list(islice(shown, count)):
                padded = torch.stack([*batch, *[torch.zeros_like(batch[0])] * (count - len(batch))])
                with torch.no_grad(), true_float32():
                    rows = features_of(self.backbone, padded.to(self._device), size).cpu()
                yield from rows[: len(batch)]

        by_size = {size: embed(size) for size in {view.size for view in views}}
        return (next(by_size[view.size]).numpy().tobytes() for view in views)

    def _shown(self, channels: Tensor, view: View) -> Tensor:
        images = to_unit(channels)[:, None]
        images = images.flip(-1) if view.mirror else images
        if view.variant:
            images = variants(images, torch.Generator().manual_seed(derive_seed(view.content, view.variant)))
        is_inverted, rotations = divmod(view.alteration, 4)
        return (inverted(images, self.padded) if is_inverted else images)[:, 0].rot90(rotations, (1, 2))
