"""Small networks on embeddings, and the calibration of their probabilities."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np
import scipy  # It loads a submodule on first use, so predicting does not wait for the optimiser.
import torch
from torch import Tensor, nn

from irmanet.ops.constants import Floor

# A forest gives most classes no vote at all.
_LEAST_PROBABILITY = 1e-12
# The prior's standard deviation for the log temperature and for the logit adjustment's tau. Without it, a few
# validation images that are all predicted right would drive the temperature to zero.
_SPREAD = 0.25
_MOST_PROBABILITY = 1 - 2**-23  # Float32 has no logit beyond it.
# The prior's standard deviations of a label's (log slope, bias): shared by all labels, and for each label.
_COMMON_SPREADS, _LABEL_SPREADS = (0.5, 1.0), (0.25, 1.5)
# Labels that come from one softmax err together, and moving them apart would change which is likeliest.
_TIED_SPREADS = (0.1, 0.2)

Activation = Literal["relu", "sigmoid", "tanh"]
_ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}


class Calibration(nn.Module):
    """Divides log probabilities by a temperature and adds a bias. Until ``fit`` it changes nothing."""

    temperature: Tensor
    bias: Tensor
    probability_floor = Floor(value=_LEAST_PROBABILITY)

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("bias", torch.zeros(classes))

    def forward(self, probabilities: Tensor) -> Tensor:
        logs = probabilities.clamp(min=self.probability_floor.value).log()
        return (logs / self.temperature + self.bias).softmax(-1)

    def fit_temperature(self, probabilities: Tensor, targets: np.ndarray) -> None:
        """Fit the temperature by likelihood on held-out images. The likeliest class stays the same."""
        logs = _logs(probabilities)
        temperature, _ = _fit(logs, targets, np.ones(len(targets)), np.zeros(logs.shape[1]), 0.0)
        self._set(temperature, 0.0)

    def fit_to_numbers(self, probabilities: Tensor, centres: np.ndarray, numbers: np.ndarray) -> None:
        """Fit the temperature at which the mean of a regression's bins is nearest to held-out numbers.

        By likelihood the bins would stay too flat, which pulls every prediction towards the middle.
        """
        logs, least = _logs(probabilities), 1e-12 * np.var(centres)

        def loss(log_temperature: float) -> float:
            means = scipy.special.softmax(logs * np.exp(-log_temperature), axis=1) @ centres
            return len(numbers) * np.log(np.mean((means - numbers) ** 2) + least) + log_temperature**2

        best = scipy.optimize.minimize_scalar(loss, bounds=(-3, 3)).x if len(numbers) else 0.0
        self._set(float(np.exp(best)), 0.0)

    def fit_to_prior(
        self, probabilities: Tensor, targets: np.ndarray, counts: np.ndarray, prior: np.ndarray, tau: float
    ) -> None:
        """Fit the temperature and a logit adjustment on held-out images, weighted to the class ``prior``.

        Args:
            counts: Each class's training images. The adjustment is ``tau`` times their logarithm.
            prior: How common each class will be, in any unit.
            tau: The theoretical value, which the fit starts from and which stays without held-out images.
        """
        temperature, frequencies = 1.0, np.log(counts)
        # Rare classes are never held out. Left in, they would seem never to occur.
        present, among_present, held_out = np.unique(targets, return_inverse=True, return_counts=True)
        if len(present) > 1:
            weights = (prior[present] / held_out)[among_present]
            logs = _logs(probabilities)[:, present]
            temperature, tau = _fit(logs, among_present, weights, frequencies[present], tau)
        self._set(temperature, tau * frequencies)

    def _set(self, temperature: float, bias: float | np.ndarray) -> None:
        self.temperature.fill_(temperature)
        self.bias.copy_(torch.as_tensor(bias))


class LabelCalibration(Calibration):
    """Platt scaling, with a temperature and a bias for each label's logit."""

    def __init__(self, classes: int) -> None:
        super().__init__(classes)
        self.temperature = torch.ones(classes)

    def forward(self, probabilities: Tensor) -> Tensor:
        return sigmoid(logits_of(probabilities, self.probability_floor.value) / self.temperature + self.bias)

    def fit(self, probabilities: Tensor, targets: np.ndarray, bias: np.ndarray, tied: bool = False) -> None:
        """Fit by likelihood on held-out images. A prior keeps a rare label near the fit of all labels.

        Args:
            probabilities: 0 where the model that gave them lacked the label.
            targets: 1, 0, or negative where a label is unknown.
            bias: The theoretical value, which the fit starts from and which stays without held-out images.
            tied: Whether all labels' probabilities come from one softmax.
        """
        logits = logits_of(probabilities.double()).numpy()
        known = (targets >= 0) & (probabilities.numpy() > 0)
        spreads = np.column_stack([_COMMON_SPREADS, *[_TIED_SPREADS if tied else _LABEL_SPREADS] * len(bias)])

        def line(deltas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            scaled = deltas.reshape(spreads.shape) * spreads
            log_slopes, offsets = scaled[:, :1] + scaled[:, 1:]
            return np.exp(log_slopes), offsets

        def loss(deltas: np.ndarray) -> tuple[float, np.ndarray]:
            slopes, offsets = line(deltas)
            sloped = slopes * (logits + bias)
            errors = known * (scipy.special.expit(sloped + offsets) - targets)
            per_label = np.stack([(errors * sloped).sum(0), errors.sum(0)])
            gradient = (np.column_stack([per_label.sum(1), per_label]) * spreads).ravel()
            losses = np.logaddexp(0, sloped + offsets) - targets * (sloped + offsets)
            return losses[known].sum() + np.square(deltas).sum() / 2, gradient + deltas

        slopes, offsets = line(
            scipy.optimize.minimize(loss, np.zeros(spreads.size), method="L-BFGS-B", jac=True).x
        )
        self.temperature.copy_(torch.from_numpy(1 / slopes))
        self.bias.copy_(torch.from_numpy(slopes * bias + offsets))


def logits_of(probabilities: Tensor, floor: float = _LEAST_PROBABILITY) -> Tensor:
    clamped = probabilities.clamp(floor, _MOST_PROBABILITY)
    return clamped.log() - (1 - clamped).log()


def sigmoid(logits: Tensor) -> Tensor:
    """Compute a sigmoid as a softmax: ONNX Runtime's sigmoid loses small values that ``logits_of`` needs."""
    return torch.stack([logits, torch.zeros_like(logits)], -1).softmax(-1)[..., 0]


def _logs(probabilities: Tensor) -> np.ndarray:
    return probabilities.double().clamp(min=_LEAST_PROBABILITY).log().numpy()


def _fit(
    logs: np.ndarray, targets: np.ndarray, weights: np.ndarray, frequencies: np.ndarray, tau: float
) -> tuple[float, float]:
    """Return the most probable temperature and tau, under priors around 1 and around the given ``tau``."""
    if not len(targets):
        return 1.0, tau
    weights = weights * weights.sum() / np.square(weights).sum()  # Unequal weights are worth fewer images.

    def loss(deltas: np.ndarray) -> float:
        adjusted = scipy.special.log_softmax(
            logs * np.exp(-deltas[0]) + (tau + deltas[1]) * frequencies, axis=1
        )
        return np.square(deltas / _SPREAD).sum() / 2 - weights @ adjusted[np.arange(len(targets)), targets]

    deltas = scipy.optimize.minimize(loss, np.zeros(2), method="L-BFGS-B", jac="3-point", tol=1e-12).x
    return float(np.exp(deltas[0])), float(tau + deltas[1])


class Head(nn.Module):
    """The base of an Annotator's neural heads, which map embeddings to class probabilities.

    Args:
        multilabel: Whether to apply a sigmoid to each class, instead of a softmax over all.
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
    """A linear layer. Batch normalisation before it lets one learning rate suit any backbone's features."""

    def __init__(
        self, width: int, classes: int, dropout: float, batch_norm: bool, multilabel: bool = False
    ) -> None:
        super().__init__(multilabel, width=width, classes=classes, dropout=dropout, batch_norm=batch_norm)
        norm = nn.BatchNorm1d(width) if batch_norm else nn.Identity()
        linear = nn.Linear(width, classes)
        # With more features than images, most of a random initialisation is never trained and stays as noise.
        for parameter in linear.parameters():
            nn.init.zeros_(parameter)
        self.layers = nn.Sequential(norm, nn.Dropout(dropout), linear)

    @classmethod
    def of(cls, weights: Tensor) -> "LinearHead":
        """Build a head from ``weights``, which has one row for each class."""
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
        sizes = {"encoder": encoder, "hidden": hidden, "classes": classes}
        super().__init__(multilabel, **sizes, activation=activation, dropout=dropout)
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
