"""``model=discriminant``, the method of ``experiment=best``: prototypes of a frozen backbone's features.

Everything is fitted in closed form. The model's parts are in ``irmanet.models.discriminant``.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from irmanet.core.fingerprints import derive_seed
from irmanet.core.seeding import seed_generators
from irmanet.irma.schemes import lineages
from irmanet.methods.frozen_features import FieldFeatures, FieldStages, backbone_key, frozen_features
from irmanet.methods.method import Fitted, Method, TrainingTask
from irmanet.methods.network import BACKBONE_SEED, Network
from irmanet.models.backbone import Backbone
from irmanet.models.discriminant.embedding import Views, WholeAndField
from irmanet.models.discriminant.prototypes import (
    LabelSetHead,
    NearestPrototype,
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
_MOST_FOR_FAMILIARITY = 2048  # Images from which the familiar cosine is estimated.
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

    With several labels, each set of labels is a class.
    """

    task: TrainingTask
    model: DiscriminantSettings
    device: torch.device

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

    def classifier(self, features: Tensor, classes: Tensor) -> NearestPrototype:
        """Fit a whitening, and a prototype for each row of the head."""
        return NearestPrototype.fit(
            features, classes, self.model.rank, self.model.shrinkage, self._prototypes, device=self.device
        )

    def _prototypes(self, means: Tensor) -> Tensor:
        counts = self.classes.bincount()
        if self.task.scheme.is_multilabel:
            return set_prototypes(means, counts, self._sets[0])[self._kept_sets]
        nodes = torch.from_numpy(lineages(self.task.scheme, self.task.classes))
        return prototypes(means, counts, nodes, self.model.hierarchy, noise_variance=self.model.doubt)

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
    """Fits the model that joins the whole views with the exposed field."""

    model: DiscriminantSettings
    input: InputSettings
    examples: Examples
    stages: FieldStages

    def fit(self, features: Tensor, mirrored: Tensor) -> Fitted:
        """Fit the model, given the whole-view features of all records and of the task's mirror images."""
        examples, stages = self.examples, self.stages
        task, backbone, size = examples.task, stages.features.backbone, self.model.field or 0
        everything = np.arange(len(features))
        fields = stages.of(size, everything)
        of_fields, classes = self._field_examples(fields)
        small = stages.of(self.model.upright, everything) if self.model.upright else None
        upright = None if small is None else self._upright(small)
        task.seed_weights("metric")
        of_views = examples.among(features, mirrored)
        familiar_cosine = self._familiar_cosine(of_views)
        whole = examples.classifier(of_views, examples.classes)
        field = examples.classifier(of_fields, classes)
        of_whole, of_field = whole.prototypes, field.prototypes
        embed = WholeAndField(
            backbone.arguments,
            len(self.input.layers),
            [size, self.model.upright or size],
            [len(whole.metric.basis), len(field.metric.basis)],
            len(of_whole),
            upright.arguments if upright else None,
            _MOST_WHOLE_WEIGHT * min(1, len(examples.train) / _ENOUGH_FOR_DETAIL),
            pretrained=backbone,
        )
        embed.whole, embed.field, embed.upright = whole.metric, field.metric, upright
        embed.prototypes, embed.familiar_cosine = torch.cat([of_whole, of_field], dim=1), familiar_cosine
        prepare = ViewsAndField(
            self.input.channels(), self.input.paddings, backbone.size, upright is not None
        )
        embeddings = _embeddings(task, stages.runner.device, prepare, embed, features, fields, small)
        head = examples.head(
            F.pad(torch.cat([of_whole, _FIELD_SCALE * of_field], dim=1), (0, backbone.final_width))
        )
        novelty = Novelty.of_endings(of_fields[:, -backbone.final_width :], embeddings.shape[1], _HEADROOM)
        return Fitted(task.annotator(prepare, embed, head), embeddings, novelty=novelty)

    def _field_examples(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        """Return the field features of the examples and then of their random variants, with their classes."""
        examples, stages = self.examples, self.stages
        task, size = examples.task, self.model.field or 0
        rows = [examples.among(fields, stages.of(size, task.mirrorable, mirror=True))]
        classes, unmirrored = [examples.classes], examples.classes[: len(examples.train)]
        twins = torch.from_numpy(task.mirror_targets[examples.train])
        known = self._known
        for number in range(self.model.variants):
            mirror = task.mirrorable if number % 2 else task.mirrorable[:0]
            rows.append(stages.varied(size, known, mirror, number)[np.searchsorted(known, examples.train)])
            classes.append(twins.where(torch.from_numpy(np.isin(examples.train, mirror)), unmirrored))
        return torch.cat(rows), torch.cat(classes)

    def _upright(self, small: Tensor) -> Upright | None:
        examples, size = self.examples, self.model.upright or 0
        sample = _evenly(self._known, _MOST_ALTERED)
        altered = [self.stages.of(size, sample, number) for number in range(1, len(ALTERATIONS))]
        _, in_sample, in_train = np.intersect1d(sample, examples.train, return_indices=True)
        examples.task.seed_weights("upright")
        features = torch.stack([small[sample], *altered], 1)[in_sample]
        return Upright.of(features, examples.classes[in_train], examples.device)

    def _familiar_cosine(self, of_views: Tensor) -> Tensor:
        """Return the 10th percentile of held-out images' cosine similarity to their nearest prototype.

        The images that the whitening was fitted to would give too high a value.
        """
        examples = self.examples
        sample = _evenly(examples.train, _MOST_FOR_FAMILIARITY)
        held_out = np.flatnonzero(np.isin(examples.train, sample[1::5]))
        others = np.flatnonzero(np.isin(examples.positions, np.setdiff1d(sample, sample[1::5])))
        _, classes = examples.classes[others].unique(return_inverse=True)
        classifier = NearestPrototype.fit(
            of_views[others], classes, self.model.rank, self.model.shrinkage, device=examples.device
        )
        return classifier.cosines(of_views[held_out]).amax(1).quantile(0.1).clamp(min=COSINE_FLOOR.value)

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
        margins = torch.cat([embed.upright(rows.to(device))[1].cpu() for rows in small.split(_ROWS_AT_ONCE)])
        tried = np.intersect1d(np.flatnonzero(embed.worth_trying(margins)), task.scored).tolist()
        if tried:
            batches = task.cache.stacks(prepare.layers, tried, "correcting rotations")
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
        switches["model.taps"] = self.model.custom is None or self.model.taps is None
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

    def frozen_backbone(self, seed: int) -> Backbone:
        """Build the backbone. The job's ``seed`` draws any weights that are not pretrained."""
        seed_generators(derive_seed(seed, BACKBONE_SEED))
        model = self.model
        return model.build(self._size, model.grid, taps=model.taps, overviews=bool(model.field))

    def fit(self, task: TrainingTask, runner: StageRunner) -> Fitted:
        # The head uses no class counts, but a common class's mean is less noisy, which acts like a prior.
        model, backbone = self.model, self.frozen_backbone(task.seed)
        examples, key = Examples(task, model, runner.device), backbone_key(backbone)
        features = self._features(task, runner, backbone, key)
        # Mirror the validation images too, so that all folds share one set of features.
        mirrored = self._features(task, runner, backbone, key, task.mirrorable)
        if model.field:
            stages = FieldStages(
                task.cache, runner, FieldFeatures(task.cache.store, backbone, key, runner.device)
            )
            return WithField(model, self.input, examples, stages).fit(features, mirrored)
        task.seed_weights("metric")
        classifier = examples.classifier(examples.among(features, mirrored), examples.classes)
        shape = self._size, model.grid, backbone.taps, len(self.input.layers), len(classifier.metric.basis)
        embed = Views(backbone.architecture, *shape, pretrained=backbone)
        embed.metric = classifier.metric
        prepare = SquareImages(self.input.channels(), self.input.paddings, self._size)
        embeddings = infer(embed.metric, features.numpy(), runner.device, "embedding")
        return Fitted(task.annotator(prepare, embed, examples.head(classifier.prototypes)), embeddings)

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
