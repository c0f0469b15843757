"""A metric and class prototypes on a frozen backbone. Both have a closed form, so folds are nearly free."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from irmanet.inputs.field import ViewsAndField
from irmanet.inputs.prepare import InputSettings, Prepare, SquareImages
from irmanet.methods.discriminant_examples import Examples
from irmanet.methods.frozen_features import frozen_features
from irmanet.methods.method import Fitted, Length, Method, TrainingTask
from irmanet.methods.network import BACKBONE_SEED, Network
from irmanet.methods.overviews import Overviews
from irmanet.methods.stages import Runner
from irmanet.models.backbone import Backbone
from irmanet.models.discriminant.metric import Metric
from irmanet.models.discriminant.upright import ALTERATIONS, LEAST_COSINE, Upright
from irmanet.models.discriminant.views import Views
from irmanet.models.discriminant.whole_and_field import WholeAndField
from irmanet.models.inference import infer
from irmanet.models.novelty import Novelty
from irmanet.ops import true_float32
from irmanet.tensor_files import tensors_digest

_MOST_ALTERED = 1024  # Images from which turns and negatives are learnt. Each costs seven more overviews.
_MOST_TO_GAUGE = 2048  # Images from which the familiar cosine is estimated.
_ROWS_AT_ONCE = 256
# Other hospitals' radiographs lie a little further out than held-out ones, and photographs much further.
_HEADROOM = 1.2
# The field's cosines are the lower ones. Unscaled, they would give way to the class prior.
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


class Discriminant(Method):
    model: DiscriminantSettings
    input: InputSettings

    def mirrors(self, length: Length) -> bool:
        return self.model.mirror

    def idle_keys(self, length: Length) -> Sequence[str]:
        switches = {"model.shrinkage": self.model.rank, "model.doubt": self.model.hierarchy}
        switches["model.taps"] = self.model.own is None or self.model.taps is None
        switches |= dict.fromkeys(("model.variants", "model.upright"), self.model.field or 0)
        return [
            *self.input.idle_keys(),
            *self.model.idle_keys(),
            *(key for key, used in switches.items() if not used),
        ]

    @property
    def network(self) -> Network:
        return self.model

    def check_network(self) -> None:
        model = self.model
        model.check(self._size, model.taps, model.field and min(model.field, model.upright or model.field))

    def fit(self, task: TrainingTask, runner: Runner) -> Fitted:
        # No count enters the head, but a common class's mean is less noisy, which acts like the class prior.
        model, examples = self.model, Examples(task, self.model.hierarchy, self.model.doubt)
        task.seed_weights(BACKBONE_SEED)
        backbone = model.build(self._size, model.grid, taps=model.taps, overviews=bool(model.field))
        key = [backbone.arguments, tensors_digest(backbone.state_dict())]
        features = self._features(task, runner, backbone, key)
        # Those of the validation images too, so that all folds share one set.
        mirrored = self._features(task, runner, backbone, key, task.mirrorable)
        if model.field:
            return self._fit_with_field(
                examples, Overviews(task.cache, runner, backbone, key), features, mirrored
            )
        task.seed_weights("metric")
        metric, means = self._metric(examples.among(features, mirrored), examples.classes)
        views = len(self.input.layers)
        embed = Views(backbone.architecture, self._size, model.grid, backbone.taps, views, len(metric.basis))
        embed.use(backbone)
        embed.metric = metric
        prepare = SquareImages(self.input.channels(), self.input.paddings, self._size)
        embeddings = infer(metric, features.numpy(), runner.device, "embedding")
        return Fitted(task.annotator(prepare, embed, examples.head(examples.prototypes(means))), embeddings)

    def _fit_with_field(
        self, examples: Examples, overviews: Overviews, features: Tensor, mirrored: Tensor
    ) -> Fitted:
        task, backbone, size = examples.task, overviews.backbone, self.model.field or 0
        everything = np.arange(len(features))
        fields = overviews.plain(size, everything)
        of_fields, classes = self._field_examples(examples, overviews, fields)
        small = overviews.plain(self.model.upright, everything) if self.model.upright else None
        upright = None if small is None else self._upright(examples, overviews, small)
        task.seed_weights("metric")
        of_views = examples.among(features, mirrored)
        familiar_cosine = self._familiar_cosine(examples, of_views)
        whole, whole_means = self._metric(of_views, examples.classes)
        field, field_means = self._metric(of_fields, classes)
        of_whole, of_field = examples.prototypes(whole_means), examples.prototypes(field_means)
        embed = WholeAndField(
            backbone.arguments,
            len(self.input.layers),
            [size, self.model.upright or size],
            [len(whole.basis), len(field.basis)],
            len(of_whole),
            upright and upright.arguments,
            pretrained=backbone,
        )
        embed.whole, embed.field, embed.upright = whole, field, upright
        embed.prototypes, embed.familiar_cosine = torch.cat([of_whole, of_field], dim=1), familiar_cosine
        prepare = ViewsAndField(self.input.channels(), self.input.paddings, self._size, upright is not None)
        embeddings = _embeddings(task, overviews.runner.device, prepare, embed, features, fields, small)
        head = examples.head(
            F.pad(torch.cat([of_whole, _FIELD_SCALE * of_field], dim=1), (0, backbone.final_width))
        )
        novelty = Novelty.of_endings(of_fields[:, -backbone.final_width :], embeddings.shape[1], _HEADROOM)
        return Fitted(task.annotator(prepare, embed, head), embeddings, novelty=novelty)

    def _field_examples(
        self, examples: Examples, overviews: Overviews, fields: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The examples' overviews and then their variants', with their classes."""
        task, size = examples.task, self.model.field or 0
        rows = [examples.among(fields, overviews.plain(size, task.mirrorable, mirror=True))]
        classes, own = [examples.classes], examples.classes[: len(examples.train)]
        twins = torch.from_numpy(task.mirror_targets[examples.train])
        known = np.union1d(task.train, task.val)
        for number in range(self.model.variants):
            mirror = task.mirrorable if number % 2 else task.mirrorable[:0]
            rows.append(overviews.varied(size, known, mirror, number)[np.searchsorted(known, examples.train)])
            classes.append(twins.where(torch.from_numpy(np.isin(examples.train, mirror)), own))
        return torch.cat(rows), torch.cat(classes)

    def _upright(self, examples: Examples, overviews: Overviews, small: Tensor) -> Upright | None:
        task, size = examples.task, self.model.upright or 0
        sample = _evenly(np.union1d(task.train, task.val), _MOST_ALTERED)
        altered = [overviews.altered(size, sample, number) for number in range(1, len(ALTERATIONS))]
        _, in_sample, in_train = np.intersect1d(sample, examples.train, return_indices=True)
        task.seed_weights("upright")
        return Upright.of(torch.stack([small[sample], *altered], 1)[in_sample], examples.classes[in_train])

    def _familiar_cosine(self, examples: Examples, of_views: Tensor) -> Tensor:
        """What nine in ten images reach that the metric was not fitted to. The others would flatter it."""
        sample = _evenly(examples.train, _MOST_TO_GAUGE)
        held_out = np.flatnonzero(np.isin(examples.train, sample[1::5]))
        others = np.flatnonzero(np.isin(examples.positions, np.setdiff1d(sample, sample[1::5])))
        metric, means = self._metric(
            of_views[others], examples.classes[others].unique(return_inverse=True)[1]
        )
        return (
            (metric(of_views[held_out]) @ F.normalize(means).T).amax(1).quantile(0.1).clamp(min=LEAST_COSINE)
        )

    def _metric(self, features: Tensor, classes: Tensor) -> tuple[Metric, Tensor]:
        return Metric.of(features, classes, self.model.rank, self.model.shrinkage)

    def _features(
        self,
        task: TrainingTask,
        runner: Runner,
        backbone: Backbone,
        key: list[object],
        mirror: np.ndarray | None = None,
    ) -> Tensor:
        """View by view, so that inputs with a view in common share its features."""
        views = []
        for layer, padding in zip(self.input.channels(), self.input.paddings, strict=True):
            view = SquareImages([layer], [padding], self._size)
            rows, own_key = task.cache.rows(view), [task.cache.key(view), *key]
            views.append(frozen_features(runner, backbone, rows, own_key, mirror))
        return torch.cat(views, dim=1)

    @property
    def _size(self) -> int:
        return self.input.size or self.model.native_size()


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
    """Every record's, from its features. Only held-out images that seem altered meet the backbone again.

    The training images are what upright means, and so stay as they are.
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
