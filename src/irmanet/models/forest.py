"""A random forest as flat tensors, so that it is small, batched and saved without pickle."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from irmanet.core.tensor_files import Tensors
from irmanet.models.inference import Traits

if TYPE_CHECKING:
    from sklearn.ensemble import RandomForestClassifier


class Projection(nn.Module):
    """Principal components: subtracts the mean and projects."""

    mean: Tensor
    basis: Tensor

    def __init__(self, width: int, components: int) -> None:
        super().__init__()
        self.arguments = {"width": width, "components": components}
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("basis", torch.zeros(width, components))

    def forward(self, histograms: Tensor) -> Tensor:
        # In float32 the rounding depends on the batch, which could send an image down another branch.
        return ((histograms - self.mean).double() @ self.basis.double()).float()


class Forest(nn.Module):
    """Each tree votes for one class, and a class's probability is its share of the votes.

    Nodes are stored depth first, tree after tree, so a node's left child is the next node.

    Attributes:
        sizes: The number of nodes in each tree.
        feature: What a node tests, or -1 in a leaf.
        threshold: Greater values go right.
        right: How far on the right child is or, in a leaf, the class.
    """

    sizes: Tensor
    feature: Tensor
    threshold: Tensor
    right: Tensor
    traits = Traits(no_export="a forest", no_gradients="forest has")

    def __init__(self, trees: int, nodes: int, classes: int) -> None:
        super().__init__()
        self.arguments = {"trees": trees, "nodes": nodes, "classes": classes}
        self.classes = classes
        self.register_buffer("sizes", torch.zeros(trees, dtype=torch.int64))
        self.register_buffer("feature", torch.zeros(nodes, dtype=torch.int16))
        self.register_buffer("threshold", torch.zeros(nodes))
        self.register_buffer("right", torch.zeros(nodes, dtype=torch.int32))

    @classmethod
    def of(cls, groves: Sequence[Tensors], classes: int) -> "Forest":
        """Join what ``grow`` returned."""
        tensors = {name: torch.cat([grove[name] for grove in groves]) for name in groves[0]}
        forest = cls(len(tensors["sizes"]), len(tensors["feature"]), classes)
        forest.load_state_dict(tensors)
        return forest

    def forward(self, embeddings: Tensor) -> Tensor:
        nodes = (self.sizes.cumsum(0) - self.sizes).expand(len(embeddings), -1)
        while (inner := (feature := self.feature[nodes]) >= 0).any():
            goes_right = embeddings.gather(1, feature.clamp(min=0).long()) > self.threshold[nodes]
            # Every step moves forward, so even a damaged file cannot make this loop for ever.
            nodes = nodes + inner * torch.where(goes_right, self.right[nodes], 1).clamp(min=1)
        votes = embeddings.new_zeros(len(embeddings), self.classes)
        votes.scatter_add_(1, self.right[nodes].long(), embeddings.new_ones(nodes.shape))
        return votes / len(self.sizes)


def grow(embeddings: np.ndarray, targets: np.ndarray, trees: int, seed: int) -> Tensors:
    """Grow a few full-depth trees, and flatten them without the nodes' class counts that make them large."""
    from sklearn.ensemble import RandomForestClassifier  # Takes a second to load, and only training needs it.

    grown = RandomForestClassifier(trees, random_state=seed, n_jobs=torch.get_num_threads())
    return flatten(grown.fit(embeddings, targets))


def flatten(grown: "RandomForestClassifier") -> Tensors:
    """The tensors of a ``Forest`` that votes as these trees do."""
    trees = [estimator.tree_ for estimator in grown.estimators_]
    leaf = np.concatenate([tree.children_left < 0 for tree in trees])
    majority = np.concatenate([grown.classes_[tree.value[:, 0].argmax(1)] for tree in trees])
    jump = np.concatenate([tree.children_right - np.arange(tree.node_count) for tree in trees])
    exact = np.concatenate([tree.threshold for tree in trees])
    # Rounded down, a float32 threshold parts float32 values just as the float64 one does.
    nearest = exact.astype(np.float32)
    threshold = np.where(nearest > exact, np.nextafter(nearest, np.float32("-inf")), nearest)
    feature = np.where(leaf, -1, np.concatenate([tree.feature for tree in trees]))
    return {
        "sizes": torch.tensor([tree.node_count for tree in trees]),
        "feature": torch.tensor(feature, dtype=torch.int16),
        "threshold": torch.tensor(threshold),
        "right": torch.tensor(np.where(leaf, majority, jump), dtype=torch.int32),
    }
