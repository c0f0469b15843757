"""``model=discriminant``, the method of ``experiment=best``: prototypes of a frozen backbone's features.

Everything is fitted in closed form. The model's parts are in ``irmanet.models.discriminant``.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from irmanet.core.fingerprints import derive_seed
from irmanet.core.seeding import seed_generators
from irmanet.core.terminal import log
from irmanet.data.image_store import ImageStore
from irmanet.irma.schemes import lineages
from irmanet.methods.frozen_features import ImageFeatures, View
from irmanet.methods.method import Fitted, Method, TrainingTask
from irmanet.methods.network import BACKBONE_SEED, Network
from irmanet.models.discriminant.adaptation import CHANGED, IMAGES, KEPT, MOST_CHANGED, Labelled, self_train
from irmanet.models.discriminant.embedding import Summary, WhitenedFeatures
from irmanet.models.discriminant.prototypes import (
    COSINE_TO_LOGIT,
    COSINE_TO_SET_LOGIT,
    LabelSetHead,
    NearestPrototype,
    commonest_sets,
    prototypes,
    set_prototypes,
)
from irmanet.models.discriminant.upright import ALTERATIONS, Upright, corrections_of
from irmanet.models.heads import Head, LinearHead
from irmanet.models.inputs.field import square_input
from irmanet.models.inputs.prepare import InputSettings
from irmanet.models.novelty import Neighbours, groups_of
from irmanet.ops import true_float32
from irmanet.training.settings import Length
from irmanet.training.stages import StageRunner

# Images to learn rotation and inversion from, at seven more passes each. Half as many leave most of IRMA's
# codes a single image, and so the whitening nothing to learn from. More gain nothing.
_MOST_ALTERED = 256
# `WhitenedFeatures` explains these, and a model stores them.
_TUNED = {"least_margin": 1.3, "summary_weight": 0.1, "map_weight": 2.0}
_MAP_FOR_NEIGHBOURS = 0.4  # The final embedding tells body regions apart better than the mean map.
# Other hospitals' radiographs lie a little further out than held-out ones, and photographs much further.
_HEADROOM = 1.2
_ROWS_AT_ONCE = 256


class DiscriminantSettings(Network):
    """conf/model/discriminant.yaml explains each setting."""

    method: Literal["discriminant"]
    taps: tuple[NonNegativeInt, ...] | None = Field(min_length=1)
    grid: int = Field(ge=1, le=8)
    mirror: bool
    variants: int = Field(ge=0, le=16)
    rank: NonNegativeInt
    shrinkage: PositiveFloat
    hierarchy: NonNegativeFloat
    doubt: PositiveFloat
    upright: bool | None


@dataclass(frozen=True)
class _Fold:
    """Fits the model to a fold's training images. With several labels, each set of labels is a class."""

    task: TrainingTask
    model: DiscriminantSettings
    features: ImageFeatures
    runner: StageRunner

    def fit(self) -> Fitted:
        task, features, backbone = self.task, self.features, self.features.backbone
        plain = features.in_stages(self.runner, self._views, "images")
        examples, upright = self._examples(plain), self._upright(plain)
        task.seed_weights("metric")
        embed, metrics = self._adapted(self._embed(self._classifier(examples), upright), examples)
        embeddings, summary = self._embeddings(embed, plain), torch.ones(Summary.of(backbone).width)
        annotator = task.annotator(
            features.prepare, embed, self._head(F.pad(embed.classifier.prototypes.cpu(), (0, len(summary))))
        )
        summary[: -backbone.final_width] = _MAP_FOR_NEIGHBOURS
        labels = task.targets, task.scheme, task.classes
        novelty = Neighbours.fitted(embeddings, self._train, *labels, len(summary), _HEADROOM, summary)
        return Fitted(annotator, embeddings, novelty=novelty, metrics=metrics)

    def _embed(self, classifier: NearestPrototype, upright: Upright | None) -> WhitenedFeatures:
        features = self.features
        embed = WhitenedFeatures(
            features.backbone.arguments,
            len(features.prepare.layers),
            len(classifier.metric.basis),
            len(classifier.prototypes),
            upright.arguments if upright else None,
            features.padded,
            **_TUNED,
            pretrained=features.backbone,
        )
        embed.classifier, embed.upright = classifier, upright
        return embed.eval()

    def _examples(self, plain: Tensor) -> Labelled:
        """Return the training images, their mirror images, and variants of both.

        An image's variants together count as one image, or they would blur similar classes.
        """
        task, train = self.task, self._train
        # The validation images are embedded too, so that all folds share one set of features.
        known = task.labelled(np.arange(len(task.targets)))
        mirrored, twins = np.isin(train, task.mirrorable), torch.from_numpy(task.mirror_targets[train])

        def embedded(positions: np.ndarray, mirror: bool, variant: int, name: str) -> Tensor:
            flips = (mirror & np.isin(positions, task.mirrorable)).tolist()
            pairs = zip(positions, flips, strict=True)
            views = [self._views[at]._replace(mirror=flip, variant=variant) for at, flip in pairs]
            return self.features.in_stages(self.runner, views, name)[
                np.flatnonzero(np.isin(positions, train))
            ]

        mirror_images = embedded(task.mirrorable, True, 0, "mirror images")
        parts = [
            Labelled.of(plain[train], self._classes),
            Labelled.of(mirror_images, twins[np.flatnonzero(mirrored)]),
        ]
        for number in range(1, self.model.variants + 1):
            mirror = number % 2 == 0
            rows = embedded(known, mirror, number, f"variant {number}")
            classes = twins.where(torch.from_numpy(mirror & mirrored), self._classes)
            parts.append(Labelled.of(rows, classes, 1 / self.model.variants))
        return Labelled.cat(*parts)

    def _classifier(self, examples: Labelled) -> NearestPrototype:
        """Fit the whitening, and a prototype for each row of the head."""
        model, (features, classes, weights), device = self.model, examples, self.runner.device
        fitted = NearestPrototype.fit(
            features, classes, model.rank, model.shrinkage, self._prototypes, device=device, weights=weights
        )
        return NearestPrototype(fitted.metric, fitted.prototypes[self._answers])

    def _adapted(
        self, embed: WhitenedFeatures, examples: Labelled
    ) -> tuple[WhitenedFeatures, dict[str, float]]:
        """Self-train on any unlabelled images. Return the model to keep, and metrics that say which."""
        task, features = self.task, self.features
        if not task.unlabelled:
            return embed, {}
        contents = task.cache.store.contents_at(task.unlabelled, features.prepare.resolution)
        views = [View(content, features.backbone.size) for content in contents]
        archive = self._corrected(embed, features.in_stages(self.runner, views, "unlabelled images"), views)
        adapted = self_train(
            embed.classifier.cpu(), self._classifier, examples, archive, self._answers, self._groups
        )
        if not self.runner.prefix or not adapted.is_sound:
            kind = "label" if len(self._groups.unique()) == len(self._groups) else "body region"
            doubt = f"stays unadapted, since more than {MOST_CHANGED:.0%} is a sign of harm"
            log(
                f"{self.runner.prefix.replace('/', ': ')}Self-training changes the {kind} of "
                f"{adapted.changed:.0%} of the {len(archive)} unlabelled images. "
                f"The model {'is adapted' if adapted.is_sound else doubt}."
            )
        metrics = {IMAGES: len(archive), CHANGED: adapted.changed, KEPT: float(adapted.is_sound)}
        return self._embed(adapted.classifier, embed.upright) if adapted.is_sound else embed, metrics

    def _prototypes(self, means: Tensor) -> Tensor:
        task, model = self.task, self.model
        if task.scheme.is_multilabel:
            return set_prototypes(means, self._classes.bincount(), self._sets[0])
        twins = task.mirror_targets[np.intersect1d(self._train, task.mirrorable)]
        counts = torch.cat([self._classes, torch.from_numpy(twins)]).bincount()
        nodes = torch.from_numpy(lineages(task.scheme, task.classes))
        return prototypes(means, counts, nodes, model.hierarchy, noise_variance=model.doubt)

    def _head(self, directions: Tensor) -> Head:
        if self.task.scheme.is_multilabel:
            return LabelSetHead.of(COSINE_TO_SET_LOGIT * directions, self._sets[0][self._answers])
        return LinearHead.of(COSINE_TO_LOGIT * directions)

    def _upright(self, plain: Tensor) -> Upright | None:
        """Fit the second head, to every alteration of a few images of each class."""
        if not self.model.upright:
            return None
        chosen = _of_each_class(self._classes, _MOST_ALTERED)
        positions, numbers = self._train[chosen], range(len(ALTERATIONS))
        views = [self._views[at]._replace(alteration=number) for at in positions for number in numbers]
        width = self.features.backbone.field_width
        altered = self.features.of(views, "rotated and inverted images", last=width).view(
            -1, len(numbers), width
        )
        _, patients = np.unique([self.task.patients[at] for at in self._train], return_inverse=True)
        others = plain[self._train[~np.isin(patients, patients[chosen])], -width:]
        self.task.seed_weights("upright")
        sample = altered, self._classes[chosen], torch.from_numpy(patients[chosen])
        return Upright.of(*sample, others, self.runner.device)

    @torch.no_grad()
    @true_float32()
    def _embeddings(self, embed: WhitenedFeatures, plain: Tensor) -> Tensor:
        """Embed every record from its features, correcting held-out images that seem rotated or inverted.

        Training images define upright, so they stay unchanged.
        """
        device, scored = self.runner.device, self.task.scored
        embed.to(device)

        def embedded(features: Tensor) -> Tensor:
            parts = features.split(_ROWS_AT_ONCE)
            return torch.cat([embed.of_features(rows.to(device)).cpu() for rows in parts])

        embeddings = embedded(plain)
        embeddings[scored] = embedded(
            self._corrected(embed, plain[scored], [self._views[at] for at in scored])
        )
        return embeddings

    @torch.no_grad()
    @true_float32()
    def _corrected(self, embed: WhitenedFeatures, features: Tensor, views: Sequence[View]) -> Tensor:
        """Correct the features of these views as ``predict`` would, with the second passes cached."""
        device = self.runner.device
        embed.to(device)

        def second_pass(start: int, rows: Tensor, alterations: Tensor) -> Tensor:
            pairs = zip(rows.tolist(), corrections_of(alterations).tolist(), strict=True)
            corrected = [views[start + row]._replace(alteration=number) for row, number in pairs]
            return self.features.of(corrected, "correcting rotations").to(device)

        parts = [
            embed.corrected_features(rows.to(device), partial(second_pass, number * _ROWS_AT_ONCE))[0].cpu()
            for number, rows in enumerate(features.split(_ROWS_AT_ONCE))
        ]
        return torch.cat(parts)

    @cached_property
    def _views(self) -> list[View]:
        """Every record as it is."""
        contents = self.task.cache.contents(range(len(self.task.targets)), self.features.prepare.resolution)
        return [View(content, self.features.backbone.size) for content in contents]

    @cached_property
    def _train(self) -> np.ndarray:
        return np.sort(self.task.labelled(self.task.train))

    @cached_property
    def _classes(self) -> Tensor:
        if self.task.scheme.is_multilabel:
            return self._sets[1]
        return torch.from_numpy(self.task.targets[self._train])

    @cached_property
    def _sets(self) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self.task.targets[self._train]).unique(dim=0, return_inverse=True)

    @cached_property
    def _answers(self) -> Tensor:
        """The classes that an image can be given, which are the rows of the head."""
        if self.task.scheme.is_multilabel:
            return commonest_sets(self._sets[0], self._classes.bincount())
        return torch.arange(len(self.task.classes))

    @cached_property
    def _groups(self) -> Tensor:
        """Each answer's body region, if it has one. Any other answer is a group by itself."""
        task = self.task
        return (
            torch.arange(len(self._answers))
            if task.scheme.is_multilabel
            else groups_of(task.scheme, task.classes)
        )


def _of_each_class(classes: Tensor, most: int) -> np.ndarray:
    """Choose at most ``most`` rows: the first of each class, then the second of each, and so on."""
    ranks = torch.empty_like(classes)
    for number in classes.unique():
        ranks[classes == number] = torch.arange(int((classes == number).sum()))
    return ranks.argsort(stable=True)[:most].numpy()


class Discriminant(Method):
    model: DiscriminantSettings
    input: InputSettings

    adapts = True

    def mirrors(self, length: Length) -> bool:
        return self.model.mirror

    def unused_keys(self, length: Length) -> Sequence[str]:
        switches = {"model.shrinkage": self.model.rank, "model.doubt": self.model.hierarchy}
        switches["model.taps"] = self.model.custom is None or self.model.taps is None
        return [
            *self.input.unused_keys(),
            *self.model.unused_keys(),
            *(key for key, used in switches.items() if not used),
        ]

    @property
    def network(self) -> Network:
        return self.model

    @property
    def size(self) -> int:
        return self.input.size or self.model.native_size()

    def check_network(self) -> None:
        self.model.check(self.size, self.model.taps, self.size)

    def features(self, store: ImageStore, seed: int, device: torch.device) -> ImageFeatures:
        """Build the input and the backbone. The job's ``seed`` draws any weights that are not pretrained."""
        seed_generators(derive_seed(seed, BACKBONE_SEED))
        backbone = self.model.build(self.size, self.model.grid, taps=self.model.taps, overviews=True)
        return ImageFeatures(store, square_input(self.input, self.size), backbone, device)

    def fit(self, task: TrainingTask, runner: StageRunner) -> Fitted:
        # `prior_power` stays 1: a common class's mean is less noisy, which acts like the training prior.
        return _Fold(
            task, self.model, self.features(task.cache.store, task.seed, runner.device), runner
        ).fit()
