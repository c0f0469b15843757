"""The annotation paper's baseline: a bag of keypoints, principal components and a random forest."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt

from irmanet.core.fingerprints import derive_seed
from irmanet.core.settings import Settings
from irmanet.core.tensor_files import Tensors
from irmanet.core.terminal import progress
from irmanet.data.dataset import DataSet
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.methods.method import Fitted, Method, TrainingTask
from irmanet.models.forest import Forest, Projection, grow
from irmanet.models.inference import infer
from irmanet.models.inputs.keypoints import BagOfKeypoints
from irmanet.models.inputs.prepare import InputSettings
from irmanet.ops.descriptors import DESCRIPTOR_WIDTH
from irmanet.training.settings import Length
from irmanet.training.stages import Stage, StageRunner

_SAMPLED_IMAGES = 100
_ITERATIONS = 20
_GROVE_BYTES = 2**29


class ForestSettings(Settings):
    """conf/model/forest.yaml explains each setting."""

    method: Literal["forest"]
    height: int = Field(ge=32)
    bin_sizes: tuple[PositiveInt, ...] = Field(min_length=1)
    step: PositiveInt
    words: int = Field(ge=2)
    descriptors: PositiveInt
    search_dimensions: PositiveInt | None
    grid: int = Field(ge=1, le=8)
    components: int = Field(ge=1, le=10_000)
    trees: PositiveInt


class KeypointForest(Method):
    model: ForestSettings
    input: InputSettings

    def unused_keys(self, length: Length) -> Sequence[str]:
        return ["input.size", *self.input.unused_keys()]

    def check(self, dataset: DataSet, length: Length, memory: int | None) -> None:
        self.input.require_one_picture()
        if self.input.field:
            raise IrmanetError("input.field: model=forest takes whole images. Choose another input or model.")
        if self.model.descriptors < self.model.words:
            raise IrmanetError(f"model.descriptors={self.model.descriptors} is fewer than model.words.")

    def check_labels(self, scheme: Scheme, classes: int) -> None:
        if scheme.is_multilabel:
            raise IrmanetError(
                "model=forest learns one class an image. With scheme=multilabel, take another model, "
                "such as that of experiment=best."
            )

    def fit(self, task: TrainingTask, runner: StageRunner) -> Fitted:
        model = self.model
        width = DESCRIPTOR_WIDTH * len(self.input.layers)
        bag = BagOfKeypoints(
            self.input.channels(),
            self.input.paddings[0],
            model.height,
            model.bin_sizes,
            model.step,
            model.words,
            min(width, model.search_dimensions or width),
            model.grid,
        )
        # No label shapes the vocabulary, the histograms or their components, so all schemes share them.
        unlabelled = [task.split_key, task.seed]
        stage = Stage("vocabulary", [task.cache.key(bag), unlabelled, model.descriptors], shared=True)
        bag.load_state_dict(runner.compute(stage, lambda: self._vocabulary(task, bag)))
        histograms = task.cache.rows(bag)

        stage = Stage("components", [task.cache.key(bag), unlabelled, model.components], shared=True)
        components = runner.compute(stage, lambda: self._components(histograms[task.train], task.seed))
        projection = Projection(*components["basis"].shape)
        projection.load_state_dict(components)
        embeddings = infer(projection, histograms, runner.device, "projecting")

        forest = self._forest(task, runner, embeddings.numpy(), stage)
        return Fitted(task.annotator(bag, projection, forest), embeddings)

    def _vocabulary(self, task: TrainingTask, bag: BagOfKeypoints) -> Tensors:
        seed = derive_seed(task.seed, "vocabulary")
        rng = np.random.default_rng(seed)
        images = rng.permutation(task.train)[:_SAMPLED_IMAGES].tolist()
        samples, per_image = [], math.ceil(self.model.descriptors / len(images))
        for stacks in task.cache.stacks(bag.layers, images, "sampling descriptors"):
            for stack in stacks:
                descriptors = bag.describe(stack).flatten(1, 3)
                chosen = rng.permutation(descriptors.shape[1])[:per_image]
                samples.append(descriptors[:, chosen].transpose(0, 1).flatten(1).cpu().numpy())
        sample = np.concatenate(samples)
        if len(sample) < max(self.model.words, bag.basis.shape[1]):
            raise IrmanetError(f"The images give only {len(sample)} descriptors. Lower model.words.")
        from sklearn.cluster import KMeans  # Takes a second to load, which other methods need not wait for.
        from sklearn.decomposition import PCA

        basis = PCA(bag.basis.shape[1], svd_solver="covariance_eigh").fit(sample).components_.T
        clusters = KMeans(self.model.words, init="random", n_init=1, max_iter=_ITERATIONS, random_state=seed)
        words = clusters.fit(sample @ basis).cluster_centers_
        return {"basis": torch.tensor(basis.copy()), "vocabulary": torch.tensor(words)}

    def _components(self, histograms: np.ndarray, seed: int) -> Tensors:
        from sklearn.decomposition import PCA

        count = min(self.model.components, *histograms.shape)
        pca = PCA(count, svd_solver="randomized", random_state=derive_seed(seed, "components"))
        pca.fit(histograms)
        return {"mean": torch.tensor(pca.mean_), "basis": torch.tensor(pca.components_.T.copy())}

    def _forest(
        self, task: TrainingTask, runner: StageRunner, embeddings: np.ndarray, components: Stage
    ) -> Forest:
        train, trees = task.labelled(task.train), self.model.trees
        at_once = trees_at_once(len(train), len(task.classes))
        rows, classes, groves = embeddings[train], task.targets[train], []
        with progress("growing trees", trees, unit="tree") as bar:
            for first in range(0, trees, at_once):
                count, seed = min(at_once, trees - first), derive_seed(task.seed, "trees", first)
                stage = Stage("trees", [components.fingerprint, task.labels_key, count, seed])
                groves.append(runner.compute(stage, partial(grow, rows, classes, count, seed)))
                bar.update(count)
        return Forest.of(groves, len(task.classes))


def trees_at_once(rows: int, classes: int) -> int:
    """Return how many trees to grow at once, to bound memory.

    scikit-learn keeps a float64 for every class at every node, and a tree has up to two nodes a row.
    """
    return int(np.clip(_GROVE_BYTES // (8 * classes * 2 * rows), 1, 250))
