"""Small networks on embeddings."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from irmanet.models.calibration import sigmoid

Activation = Literal["relu", "sigmoid", "tanh"]
_ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}


class Head(nn.Module):
    """The last part of an Annotator, where it is a network: from embeddings to class probabilities.

    Args:
        multilabel: Whether each class has a probability of its own, instead of all adding up to one.
    """

    layers: nn.Sequential

    def __init__(self, multilabel: bool, **arguments: object) -> None:
        super().__init__()
        self.arguments = arguments | ({"multilabel": True} if multilabel else {})
        self._multilabel = multilabel

    def forward(self, embeddings: Tensor) -> Tensor:
        logits = self.layers(embeddings)
        return sigmoid(logits) if self._multilabel else logits.softmax(-1)

    def set_bias(self, bias: Tensor) -> None:
        *_, last = self.layers.modules()
        last.get_parameter("bias").data.copy_(bias)


class LinearHead(Head):
    """One layer. Batch normalisation before it lets one learning rate suit the features of any backbone."""

    def __init__(
        self, width: int, classes: int, dropout: float, batch_norm: bool, multilabel: bool = False
    ) -> None:
        super().__init__(multilabel, width=width, classes=classes, dropout=dropout, batch_norm=batch_norm)
        norm = nn.BatchNorm1d(width) if batch_norm else nn.Identity()
        linear = nn.Linear(width, classes)
        # With more features than images, training never reaches most of a random start, which stays as noise.
        for parameter in linear.parameters():
            nn.init.zeros_(parameter)
        self.layers = nn.Sequential(norm, nn.Dropout(dropout), linear)

    @classmethod
    def of(cls, weights: Tensor) -> "LinearHead":
        """With one given row of weights for each class."""
        head = cls(weights.shape[1], len(weights), dropout=0.0, batch_norm=False)
        head.get_parameter("layers.2.weight").data.copy_(weights)
        return head


class EncodedHead(Head):
    """An autoencoder's encoder, and an MLP on its deepest layer.

    Args:
        encoder: The width of the input and of each hidden layer.
        hidden: The widths of the MLP's hidden layers.
    """

    def __init__(
        self,
        encoder: list[int],
        hidden: list[int],
        classes: int,
        activation: Activation,
        dropout: float,
        multilabel: bool = False,
    ) -> None:
        super().__init__(
            multilabel,
            encoder=encoder,
            hidden=hidden,
            classes=classes,
            activation=activation,
            dropout=dropout,
        )
        # The encoder draws its weights first, so that they do not depend on the number of classes.
        self.layers = nn.Sequential(
            dense_layers(encoder, activation, dropout, linear_output=False),
            dense_layers([encoder[-1], *hidden, classes], activation, dropout, linear_output=True),
        )

    @property
    def encoder(self) -> nn.Module:
        return self.layers[0]

    @property
    def mlp(self) -> nn.Module:
        return self.layers[1]


class Standardise(nn.Module):
    """Shifts and scales each value by training statistics. Until ``fit`` it changes nothing."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.arguments = {"width": width}
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def fit(self, vectors: Tensor) -> None:
        std, self.mean = torch.std_mean(vectors, dim=0, correction=0)
        # A ray that misses nearly every training image has nearly no spread, and would outweigh all
        # others for the first image that it hits.
        self.std = torch.where(std > 0, std.clamp(min=0.01 * std.mean()), 1.0)

    def forward(self, vectors: Tensor) -> Tensor:
        return (vectors - self.mean) / self.std


def dense_layers(
    widths: Sequence[int], activation: Activation, dropout: float, *, linear_output: bool
) -> nn.Sequential:
    """Linear layers between these widths, each followed by the activation and dropout."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), _ACTIVATIONS[activation](), nn.Dropout(dropout)]
    return nn.Sequential(*(layers[:-2] if linear_output else layers))
