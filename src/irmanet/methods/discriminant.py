"""A metric and class prototypes on a frozen backbone. Both have a closed form, so folds are nearly free."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from irmanet.inputs.prepare import InputSettings, SquareImages
from irmanet.irma.relatives import lineages
from irmanet.methods.frozen_features import frozen_features
from irmanet.methods.method import Fitted, Length, Method, TrainingTask
from irmanet.methods.network import BACKBONE_SEED, Network
from irmanet.methods.stages import Runner
from irmanet.models.backbone import Backbone
from irmanet.models.discriminant import Views, prototypes
from irmanet.models.heads import Head, LinearHead
from irmanet.models.inference import infer
from irmanet.models.label_sets import LabelSetHead
from irmanet.tensor_files import tensors_digest

# From a cosine to a logit, near what calibration then makes of it.
_COSINE_TO_LOGIT, _COSINE_TO_SET_LOGIT = 40.0, 20.0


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


class Discriminant(Method):
    model: DiscriminantSettings
    input: InputSettings

    @property
    def mirrors(self) -> bool:
        return self.model.mirror

    def idle_keys(self, length: Length) -> Sequence[str]:
        switches = {"model.shrinkage": self.model.rank, "model.doubt": self.model.hierarchy}
        switches["model.taps"] = self.model.own is None or self.model.taps is None
        return [
            *self.input.idle_keys(),
            *self.model.idle_keys(),
            *(key for key, used in switches.items() if not used),
        ]

    @property
    def network(self) -> Network:
        return self.model

    def check_network(self) -> None:
        self.model.check(self._size, self.model.taps)

    def fit(self, task: TrainingTask, runner: Runner) -> Fitted:
        model = self.model
        task.seed_weights(BACKBONE_SEED)
        backbone = model.build(self._size, model.grid, taps=model.taps)
        features = self._features(task, runner, backbone)
        # Those of the validation images too, so that all folds share one set.
        mirrored = self._features(task, runner, backbone, task.mirrorable)
        train, trained_on = task.labelled(task.train), np.isin(task.mirrorable, task.train)
        examples = torch.cat([features[train], mirrored[np.flatnonzero(trained_on)]])
        if task.scheme.is_multilabel:
            sets, classes = torch.from_numpy(task.targets[train]).unique(dim=0, return_inverse=True)
        else:
            classes = torch.tensor([*task.targets[train], *task.mirror_targets[task.mirrorable[trained_on]]])

        rank = min(model.rank, *examples.shape)
        architecture = backbone.architecture
        embed = Views(architecture, self._size, model.grid, backbone.taps, len(self.input.layers), rank)
        embed.use(backbone)
        task.seed_weights("metric")
        means = embed.metric.fit(examples, classes, model.shrinkage)
        head: Head
        if task.scheme.is_multilabel:
            head = LabelSetHead.of(means, classes.bincount(), sets, _COSINE_TO_SET_LOGIT)
        else:
            nodes = torch.from_numpy(lineages(task.scheme, task.classes))
            directions = prototypes(means, classes.bincount(), nodes, model.hierarchy, model.doubt)
            head = LinearHead.of(_COSINE_TO_LOGIT * directions)
        prepare = SquareImages(self.input.channels(), self.input.paddings, self._size)
        embeddings = infer(embed.metric, features.numpy(), runner.device, "embedding")
        # No count enters the head, but a common class's mean is less noisy, which acts like the class prior.
        return Fitted(task.annotator(prepare, embed, head), embeddings)

    def _features(
        self, task: TrainingTask, runner: Runner, backbone: Backbone, mirror: np.ndarray | None = None
    ) -> Tensor:
        """View by view, so that inputs with a view in common share its features."""
        backbone_key, views = [backbone.arguments, tensors_digest(backbone.state_dict())], []
        for layer, padding in zip(self.input.channels(), self.input.paddings, strict=True):
            view = SquareImages([layer], [padding], self._size)
            key = [task.cache.key(view), *backbone_key]
            views.append(frozen_features(runner, backbone, task.cache.rows(view), key, mirror))
        return torch.cat(views, dim=1)

    @property
    def _size(self) -> int:
        return self.input.size or self.model.native_size()
