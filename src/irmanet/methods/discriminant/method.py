"""``model=discriminant``: a whitening and class prototypes on a frozen backbone, both in closed form."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from irmanet.core.tensor_files import tensors_digest
from irmanet.methods.discriminant.fitting import DiscriminantSettings, Examples, WithField
from irmanet.methods.frozen_features import Overviews, frozen_features
from irmanet.methods.method import Fitted, Method, TrainingTask
from irmanet.methods.network import BACKBONE_SEED, Network
from irmanet.models.backbone import Backbone
from irmanet.models.discriminant.embedding import Views
from irmanet.models.discriminant.prototypes import Whitening
from irmanet.models.inference import infer
from irmanet.models.inputs.prepare import InputSettings, SquareImages
from irmanet.training.settings import Length
from irmanet.training.stages import StageRunner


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
