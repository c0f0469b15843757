"""``model=discriminant``: a whitening and class prototypes on a frozen backbone, both in closed form."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from irmanet.core.tensor_files import tensors_digest
from irmanet.irma.schemes import lineages
from irmanet.methods.frozen_features import Overviews, frozen_features
from irmanet.methods.method import Fitted, Method, TrainingTask
from irmanet.methods.network import BACKBONE_SEED, Network
from irmanet.models.backbone import Backbone
from irmanet.models.discriminant.embedding import Views, WholeAndField
from irmanet.models.discriminant.prototypes import (
    LabelSetHead,
    Whitening,
    commonest_sets,
    prototypes,
    set_prototypes,
)
from irmanet.models.discriminant.upright import ALTERATIONS, COSINE_FLOOR, Upright
from irmanet.models.flags import Novelty
from irmanet.models.heads import Head, LinearHead
from irmanet.models.inference import infer
from irmanet.models.inputs.field import ViewsAndField
from irmanet.models.inputs.prepare import InputSettings, Prepare, SquareImages
from irmanet.ops import true_float32
from irmanet.training.settings import Length
from irmanet.training.stages import StageRunner

# Scales from cosines to logits, close to what calibration then fits.
_COSINE_TO_LOGIT, _COSINE_TO_SET_LOGIT = 40.0, 20.0

_MOST_ALTERED = 1024  # Images to learn rotation and inversion from. Each costs seven more forward passes.
_MOST_TO_GAUGE = 2048  # Images from which the familiar cosine is estimated.
_MOST_WHOLE_WEIGHT = 12.0
_ENOUGH_FOR_DETAIL = 500  # With fewer images, the coarser field features are learnt more reliably.
_ROWS_AT_ONCE = 256
# Other hospitals' radiographs lie a little further out than held-out ones, and photographs much further.
_HEADROOM = 1.2
# The field's cosines are lower than the whole views'. Unscaled, the class prior would outweigh them.
_FIELD_SCALE = 1.5


class DiscriminantSettings(Network):
    """conf/model/discriminant.yaml explains each setting."""

    method: Literal["discriminant"]
    taps: tuple[NonNegativeInt, ...] | None = Field(min_length=1)
    grid: int = Field(ge=1, le=8)
    mirror: bool
    rank: NonNegativeInt
    shrinkage: PositiveFloat
    hierarchy: NonNegativeFloat
    doubt: PositiveFloat
    field: int | None = Field(ge=32)
    variants: int = Field(ge=0, le=16)
    upright: int | None = Field(ge=32)


@dataclass(frozen=True)
class Examples:
    """A fold's labelled training images, followed by their mirror images where those have a label.

    With several labels, each set of labels is a class. ``hierarchy`` and ``doubt`` go to ``prototypes``.
    """

    task: TrainingTask
    hierarchy: float
    doubt: float

    @cached_property
    def train(self) -> np.ndarray:
        return self.task.labelled(self.task.train)

    @cached_property
    def positions(self) -> np.ndarray:
        """The record that each example comes from."""
        return np.concatenate([self.train, self.task.mirrorable[self._mirrored]])

    @cached_property
    def classes(self) -> Tensor:
        if self.task.scheme.is_multilabel:
            return self._sets[1]
        twins = self.task.mirror_targets[self.positions[len(self.train) :]]
        return torch.tensor([*self.task.targets[self.train], *twins])

    def among(self, of_all: Tensor, of_mirrorable: Tensor) -> Tensor:
        """Select the examples' features from the features of all records and of all mirror images."""
        return torch.cat([of_all[self.train], of_mirrorable[self._mirrored]])

    def prototypes(self, means: Tensor) -> Tensor:
        """Turn the class means into a unit-length prototype for each row of the head."""
        counts = self.classes.bincount()
        if self.task.scheme.is_multilabel:
            return set_prototypes(means, counts, self._sets[0])[self._kept_sets]
        nodes = torch.from_numpy(lineages(self.task.scheme, self.task.classes))
        return prototypes(means, counts, nodes, self.hierarchy, self.doubt)

    def head(self, directions: Tensor) -> Head:
        if self.task.scheme.is_multilabel:
            return LabelSetHead.of(_COSINE_TO_SET_LOGIT * directions, self._sets[0][self._kept_sets])
        return LinearHead.of(_COSINE_TO_LOGIT * directions)

    @cached_property
    def _mirrored(self) -> np.ndarray:
        return np.flatnonzero(np.isin(self.task.mirrorable, self.task.train))

    @cached_property
    def _sets(self) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self.task.targets[self.train]).unique(dim=0, return_inverse=True)

    @cached_property
    def _kept_sets(self) -> Tensor:
        return commonest_sets(self._sets[0], self.classes.bincount())


@dataclass(frozen=True)
class WithField:
    model: DiscriminantSettings
    input: InputSettings
    examples: Examples
    overviews: Overviews

    def fit(self, features: Tensor, mirrored: Tensor) -> Fitted:
        """Fit the model, given the whole-view features of all records and of the task's mirror images."""
        examples, overviews = self.examples, self.overviews
        task, backbone, size = examples.task, overviews.backbone, self.model.field or 0
        everything = np.arange(len(features))
        fields = overviews.plain(size, everything)
        of_fields, classes = self._field_examples(fields)
        small = overviews.plain(self.model.upright, everything) if self.model.upright else None
        upright = None if small is None else self._upright(small)
        task.seed_weights("metric")
        of_views = examples.among(features, mirrored)
        familiar_cosine = self._familiar_cosine(of_views)
        whole, whole_means = self._metric(of_views, examples.classes)
        field, field_means = self._metric(of_fields, classes)
        of_whole, of_field = examples.prototypes(whole_means), examples.prototypes(field_means)
        embed = WholeAndField(
            backbone.arguments,
            len(self.input.layers),
            [size, self.model.upright or size],
            [len(whole.basis), len(field.basis)],
            len(of_whole),
            upright.arguments if upright else None,
            _MOST_WHOLE_WEIGHT * min(1, len(examples.train) / _ENOUGH_FOR_DETAIL),
            pretrained=backbone,
        )
        embed.whole, embed.field, embed.upright = whole, field, upright
        embed.prototypes, embed.familiar_cosine = torch.cat([of_whole, of_field], dim=1), familiar_cosine
        prepare = ViewsAndField(
            self.input.channels(), self.input.paddings, backbone.size, upright is not None
        )
        embeddings = _embeddings(task, overviews.runner.device, prepare, embed, features, fields, small)
        head = examples.head(
            F.pad(torch.cat([of_whole, _FIELD_SCALE * of_field], dim=1), (0, backbone.final_width))
        )
        novelty = Novelty.of_endings(of_fields[:, -backbone.final_width :], embeddings.shape[1], _HEADROOM)
        return Fitted(task.annotator(prepare, embed, head), embeddings, novelty=novelty)

    def _field_examples(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        """Return the field features of the examples and then of their random variants, with their classes."""
        examples, overviews = self.examples, self.overviews
        task, size = examples.task, self.model.field or 0
        rows = [examples.among(fields, overviews.plain(size, task.mirrorable, mirror=True))]
        classes, unmirrored = [examples.classes], examples.classes[: len(examples.train)]
        twins = torch.from_numpy(task.mirror_targets[examples.train])
        known = self._known
        for number in range(self.model.variants):
            mirror = task.mirrorable if number % 2 else task.mirrorable[:0]
            rows.append(overviews.varied(size, known, mirror, number)[np.searchsorted(known, examples.train)])
            classes.append(twins.where(torch.from_numpy(np.isin(examples.train, mirror)), unmirrored))
        return torch.cat(rows), torch.cat(classes)

    def _upright(self, small: Tensor) -> Upright | None:
        examples, overviews = self.examples, self.overviews
        task, size = examples.task, self.model.upright or 0
        sample = _evenly(self._known, _MOST_ALTERED)
        altered = [overviews.altered(size, sample, number) for number in range(1, len(ALTERATIONS))]
        _, in_sample, in_train = np.intersect1d(sample, examples.train, return_indices=True)
        task.seed_weights("upright")
        return Upright.of(torch.stack([small[sample], *altered], 1)[in_sample], examples.classes[in_train])

    def _familiar_cosine(self, of_views: Tensor) -> Tensor:
        """Return the 10th percentile of held-out images' cosine similarity to their nearest prototype.

        The images that the whitening was fitted to would give too high a value.
        """
        examples = self.examples
        sample = _evenly(examples.train, _MOST_TO_GAUGE)
        held_out = np.flatnonzero(np.isin(examples.train, sample[1::5]))
        others = np.flatnonzero(np.isin(examples.positions, np.setdiff1d(sample, sample[1::5])))
        _, classes = examples.classes[others].unique(return_inverse=True)
        metric, means = self._metric(of_views[others], classes)
        cosines = (metric(of_views[held_out]) @ F.normalize(means).T).amax(1)
        return cosines.quantile(0.1).clamp(min=COSINE_FLOOR.value)

    def _metric(self, features: Tensor, classes: Tensor) -> tuple[Whitening, Tensor]:
        return Whitening.of(features, classes, self.model.rank, self.model.shrinkage)

    @property
    def _known(self) -> np.ndarray:
        """All labelled records but the test images, so that every fold shares their field features."""
        task = self.examples.task
        return task.labelled(np.arange(len(task.targets)))


@torch.no_grad()
@true_float32()
def _embeddings(
    task: TrainingTask,
    device: torch.device,
    prepare: Prepare,
    embed: WholeAndField,
    features: Tensor,
    fields: Tensor,
    small: Tensor | None,
) -> Tensor:
    """Embed every record from its features, correcting held-out images that seem rotated or inverted.

    Only those images pass through the backbone again. Training images define upright, so they stay unchanged.
    """
    embed.to(device).eval()
    pairs = zip(features.split(_ROWS_AT_ONCE), fields.split(_ROWS_AT_ONCE), strict=True)
    embeddings = torch.cat([embed.join(torch.cat(pair, dim=1).to(device))[0].cpu() for pair in pairs])
    if embed.upright and small is not None:
        leads = torch.cat([embed.upright(rows.to(device))[1].cpu() for rows in small.split(_ROWS_AT_ONCE)])
        tried = np.intersect1d(np.flatnonzero(embed.worth_trying(leads)), task.scored).tolist()
        if tried:
            batches = task.cache.stacks(prepare.layers, tried, "undoing turns")
            embeddings[tried] = torch.cat([embed(prepare.assemble(stacks)).cpu() for stacks in batches])
    return embeddings


def _evenly(positions: np.ndarray, most: int) -> np.ndarray:
    return positions[np.linspace(0, len(positions) - 1, min(most, len(positions))).round().astype(int)]


class Discriminant(Method):
    model: DiscriminantSettings
    input: InputSettings

    def mirrors(self, length: Length) -> bool:
        return self.model.mirror

    def unused_keys(self, length: Length) -> Sequence[str]:
        switches = {"model.shrinkage": self.model.rank, "model.doubt": self.model.hierarchy}
        switches["model.taps"] = self.model.own is None or self.model.taps is None
        switches |= dict.fromkeys(("model.variants", "model.upright"), self.model.field or 0)
        return [
            *self.input.unused_keys(),
            *self.model.unused_keys(),
            *(key for key, used in switches.items() if not used),
        ]

    @property
    def network(self) -> Network:
        return self.model

    def check_network(self) -> None:
        model = self.model
        model.check(self._size, model.taps, model.field and min(model.field, model.upright or model.field))

    def fit(self, task: TrainingTask, runner: StageRunner) -> Fitted:
        # The head uses no class counts, but a common class's mean is less noisy, which acts like a prior.
        model, examples = self.model, Examples(task, self.model.hierarchy, self.model.doubt)
        task.seed_weights(BACKBONE_SEED)
        backbone = model.build(self._size, model.grid, taps=model.taps, overviews=bool(model.field))
        key = [backbone.arguments, tensors_digest(backbone.state_dict())]
        features = self._features(task, runner, backbone, key)
        # Mirror the validation images too, so that all folds share one set of features.
        mirrored = self._features(task, runner, backbone, key, task.mirrorable)
        if model.field:
            overviews = Overviews(task.cache, runner, backbone, key)
            return WithField(model, self.input, examples, overviews).fit(features, mirrored)
        task.seed_weights("metric")
        metric, means = Whitening.of(
            examples.among(features, mirrored), examples.classes, model.rank, model.shrinkage
        )
        views = len(self.input.layers)
        embed = Views(backbone.architecture, self._size, model.grid, backbone.taps, views, len(metric.basis))
        embed.use(backbone)
        embed.metric = metric
        prepare = SquareImages(self.input.channels(), self.input.paddings, self._size)
        embeddings = infer(metric, features.numpy(), runner.device, "embedding")
        return Fitted(task.annotator(prepare, embed, examples.head(examples.prototypes(means))), embeddings)

    def _features(
        self,
        task: TrainingTask,
        runner: StageRunner,
        backbone: Backbone,
        key: Sequence[object],
        mirror: np.ndarray | None = None,
    ) -> Tensor:
        """Compute the features view by view, so that inputs with a view in common share its features."""
        views = []
        for layer, padding in zip(self.input.channels(), self.input.paddings, strict=True):
            view = SquareImages([layer], [padding], self._size)
            rows, view_key = task.cache.rows(view), [task.cache.key(view), *key]
            views.append(frozen_features(runner, backbone, rows, view_key, mirror))
        return torch.cat(views, dim=1)

    @property
    def _size(self) -> int:
        return self.input.size or self.model.native_size()
