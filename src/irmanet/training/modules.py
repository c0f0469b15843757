"""The LightningModules for feature vectors, which ``irmanet train`` and a user's own Trainer share."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MeanAbsoluteError, Metric

from irmanet.core.tensor_files import Tensors
from irmanet.errors import IrmanetError
from irmanet.models.annotator import Annotator
from irmanet.models.heads import Activation, EncodedHead, Head, LinearHead, Standardise, dense_layers
from irmanet.ops import true_float32
from irmanet.training.base import SplitName, TrainingModule, pair, require_option
from irmanet.training.datamodule import Batch, RadiographDataModule
from irmanet.training.labeller import Labeller, LossName, agree


class Autoencoder(TrainingModule):
    """Learns to reconstruct feature vectors, such as Radon projections, through narrower dense layers.

    ``forward`` takes ``(B, in_features)`` and gives the reconstruction. The curve is ``loss``, the mean
    squared error of the standardised features. In ``irmanet train``, the config sets every argument.

    Args:
        in_features: The length of a feature vector, which is ``datamodule.input_shape[0]``.
        hidden: The widths of the encoder's layers. The decoder mirrors them.
        activation: ``relu``, ``sigmoid`` or ``tanh``.
        dropout: The share of each hidden layer that is dropped in training.
        lr: The highest learning rate.
        weight_decay: For all weights but biases.
        optimiser: ``adamw``, ``sgd`` or ``rmsprop``.
        schedule: ``one_cycle``, ``cosine``, ``exponential`` or ``constant``. It spans the Trainer's
            ``max_epochs`` or ``max_steps``. Without an end to training, the rate is constant.

    Attributes:
        scale: Standardises the features. It is fitted to a ``RadiographDataModule``'s training images when
            training starts, if their kind of feature calls for it. With loaders of your own, call
            ``scale.fit(vectors)`` yourself, or leave the features as they are.
        encoder: The layers from standardised features to embeddings.
        decoder: The layers from embeddings to standardised features.
        embedding_width: The length of an embedding.
    """

    scale: Standardise
    encoder: nn.Sequential
    decoder: nn.Sequential

    def __init__(
        self,
        in_features: int,
        hidden: Sequence[int] = (1024,),
        *,
        activation: Activation = "relu",
        dropout: float = 0.2,
        lr: float = 3e-4,
        weight_decay: float = 0.0,
        optimiser: str = "adamw",
        schedule: str = "constant",
    ) -> None:
        super().__init__(lr, weight_decay, optimiser, schedule)
        self.widths = [self._argument("in_features", in_features), *self._argument("hidden", hidden)]
        self.embedding_width, self._activation = self.widths[-1], self._argument("activation", activation)
        if not self._in_stage:
            require_option("activation", activation, get_args(Activation))
            if not hidden:
                raise IrmanetError("An Autoencoder needs a hidden layer, as in hidden=[1024].")
            self.scale = Standardise(in_features)
            self.encoder = dense_layers(self.widths, activation, dropout, linear_output=False)
            self.decoder = dense_layers(self.widths[::-1], activation, dropout, linear_output=True)
        self._add_metrics()

    def embed(self, inputs: Tensor) -> Tensor:
        """From ``(B, in_features)`` to the deepest layer, ``(B, embedding_width)``."""
        return self.encoder(self.scale(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the reconstruction, in the shape and the units of ``inputs``."""
        return self.decoder(self.embed(inputs)) * self.scale.std + self.scale.mean

    def shared_step(self, inputs: Tensor, targets: Tensor) -> Tensors:
        """Compute one batch, in training, validation and testing alike. ``self.training`` tells which.

        To change what is optimised, call this from your override and replace ``loss`` in the result. Each
        scalar that you add is averaged over the epoch, and logged as ``train_NAME``, ``val_NAME`` or
        ``test_NAME``.

        Args:
            inputs: ``(B, in_features)``.
            targets: Not used. An unlabelled image has a negative target.

        Returns:
            ``embeddings``, the standardised ``features`` and their ``reconstruction``, and ``loss``.
        """
        features = self.scale(inputs)
        embeddings = self.encoder(features) if type(self).embed is Autoencoder.embed else self.embed(inputs)
        reconstruction = self.decoder(embeddings)
        step = {"embeddings": embeddings, "features": features, "reconstruction": reconstruction}
        return {"loss": F.mse_loss(reconstruction, features), **step}

    def configure_metrics(self, split: SplitName) -> dict[str, Metric]:
        """Return new torchmetrics by name: for testing, the mean absolute error ``mae``.

        Each is updated with the standardised reconstruction and features, and logged once an epoch as
        ``SPLIT_NAME``. The base class's constructor calls this, so read a subclass's arguments from
        ``self.hparams``.
        """
        return {"mae": MeanAbsoluteError()} if split == "test" else {}

    def _compared(self, step: Tensors, inputs: Tensor, targets: Tensor) -> Batch | None:
        if "reconstruction" not in step:
            return None
        return step["reconstruction"].detach().float(), self.scale(inputs)

    def predict_step(self, batch: Batch | Tensor, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Return the reconstruction, computed in float32."""
        with true_float32():
            return self(pair(batch)[0])

    def setup(self, stage: str) -> None:
        """Check a ``RadiographDataModule``, and before the first training fit ``scale`` to it."""
        self._fit_scale(self._own_data, stage)

    def _fit_scale(self, data: RadiographDataModule | None, stage: str) -> None:
        _standardise(self, self.scale, data, stage)

    def loss_and_guess(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        features = self.scale(inputs)
        # The guess is 0. However small the features are, an untrained decoder's outputs can reach 1.
        guess = features.square().mean().clamp(min=1)
        # Square roots grow in proportion to the outputs, as a cross-entropy does.
        return F.mse_loss(self.decoder(self.encoder(features)), features).sqrt(), guess.sqrt()

    def matches_its_parts(self, inputs: Tensor) -> bool:
        return agree(self.embed(inputs), self.encoder(self.scale(inputs)))

    def to_annotator(self, datamodule: RadiographDataModule) -> Annotator:
        """Raise an ``IrmanetError``: an Annotator gives classes, so an ``MLPHead`` must be trained first."""
        raise IrmanetError(
            "An Autoencoder alone gives no classes. Train MLPHead.from_autoencoder(autoencoder, "
            "num_classes), and call to_annotator on that."
        )


class MLPHead(Labeller):
    """Classifies feature vectors with a multilayer perceptron, on an autoencoder's encoder if it has one.

    ``forward`` takes ``(B, in_features)`` and gives logits. The curves are ``loss`` and ``accuracy``.
    ``from_autoencoder`` builds the Radon paper's classifier. In ``irmanet train``, the config sets every
    argument, and this class also trains a network's head on its cached features.

    Args:
        in_features: The length of a feature vector, which is ``datamodule.input_shape[0]``.
        num_classes: The number of classes, or of labels.
        hidden: The widths of the MLP's hidden layers. None gives a ``Classifier``'s linear head instead.
        encoder: The widths of the encoder's layers, which come between the standardised features and the
            MLP. None leaves out the standardising too.
        freeze_encoder: Whether to train only the MLP. The encoder then has no dropout.
        multilabel: Whether an image can have any number of labels, instead of one class.
        activation: ``relu``, ``sigmoid`` or ``tanh``.
        dropout: The share of each hidden layer that is dropped in training.
        batch_norm: Whether the linear head of ``hidden=None`` normalises its inputs.
        loss: ``cross_entropy`` or ``focal``, and with several labels their binary forms. A subclass can set
            ``self.loss`` to any module that maps logits and targets to a scalar or a value for each image.
        label_smoothing: The share of each target that is spread evenly over the classes.
        lr: The highest learning rate.
        weight_decay: For all weights but biases.
        optimiser: ``adamw``, ``sgd`` or ``rmsprop``.
        schedule: ``one_cycle``, ``cosine``, ``exponential`` or ``constant``. It spans the Trainer's
            ``max_epochs`` or ``max_steps``. Without an end to training, the rate is constant.

    Attributes:
        body: Standardises the features, as an ``Autoencoder``'s ``scale`` does.
        head: The encoder, if any, and the MLP.
        embedding_width: The length of an embedding, which is the MLP's input.
    """

    _distance = "euclidean"

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        hidden: Sequence[int] | None = (512,),
        *,
        encoder: Sequence[int] | None = (),
        freeze_encoder: bool = False,
        multilabel: bool = False,
        activation: Activation = "relu",
        dropout: float = 0.2,
        batch_norm: bool = True,
        loss: LossName = "cross_entropy",
        label_smoothing: float = 0.0,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        optimiser: str = "adamw",
        schedule: str = "constant",
    ) -> None:
        super().__init__(lr, weight_decay, optimiser, schedule)
        self._set_labels(num_classes, multilabel)
        encoder, hidden = self._argument("encoder", encoder), self._argument("hidden", hidden)
        self._encodes = encoder is not None and hidden is not None
        widths = [self._argument("in_features", in_features), *(encoder or ())]
        self.embedding_width = widths[-1]
        if not self._in_stage:
            require_option("activation", activation, get_args(Activation))
            self.body = Standardise(in_features) if self._encodes else nn.Identity()
            head: Callable[[], Head]
            if hidden is not None:
                head = partial(
                    EncodedHead, widths, list(hidden), num_classes, activation, dropout, multilabel
                )
            elif encoder:
                raise IrmanetError(
                    "hidden=None takes no encoder. For one linear layer on it, pass hidden=[]."
                )
            else:
                head = partial(LinearHead, in_features, num_classes, dropout, batch_norm, multilabel)
            self._add_head(head, loss, label_smoothing)
            if hidden is not None and not self._encodes:
                self.head, self._build_head = self.head[1], None
            if self._encodes and freeze_encoder:
                for layer in self.head[0].requires_grad_(False).modules():
                    if isinstance(layer, nn.Dropout):
                        layer.p = 0.0
        self._add_metrics()

    @classmethod
    def from_autoencoder(cls, autoencoder: Autoencoder, num_classes: int, **arguments: Any) -> Self:
        """Build an MLP on a copy of a trained autoencoder's standardising and encoder.

        Args:
            autoencoder: Gives ``in_features``, ``encoder`` and ``activation``.
            num_classes: The number of classes, or of labels.
            **arguments: For the constructor. ``freeze_encoder=False`` also trains the encoder.
        """
        in_features, *encoder = autoencoder.widths
        given: dict[str, Any] = {
            "in_features": in_features,
            "encoder": encoder,
            "activation": autoencoder._activation,
        }
        arguments.setdefault("freeze_encoder", True)
        module = cls(num_classes=num_classes, **given, **arguments)
        module.body.load_state_dict(autoencoder.scale.state_dict())
        module.head[0].load_state_dict(autoencoder.encoder.state_dict())
        return module

    @property
    def _top(self) -> nn.Module:
        return self.head[1] if self._encodes else self.head

    def embed(self, inputs: Tensor) -> Tensor:
        """From ``(B, in_features)`` to the MLP's input, ``(B, embedding_width)``."""
        return self.head[0](self.body(inputs)) if self._encodes else self.body(inputs)

    def setup(self, stage: str) -> None:
        """Check a ``RadiographDataModule``, and before the first training fit the standardising to it."""
        super().setup(stage)
        self._fit_scale(self._own_data, stage)

    def _fit_scale(self, data: RadiographDataModule | None, stage: str) -> None:
        # A frozen encoder has learnt with the scale that it came with.
        if isinstance(self.body, Standardise) and all(one.requires_grad for one in self.head.parameters()):
            _standardise(self, self.body, data, stage)

    def _require_fitting(self, data: RadiographDataModule) -> None:
        super()._require_fitting(data)
        if isinstance(self.body, Standardise):
            _require_width(self, self.body, data)

    def _saved_body(self, data: RadiographDataModule) -> nn.Module | None:
        if type(self.body) is nn.Identity:
            return Standardise(self.embedding_width)
        return deepcopy(self.body).float() if type(self.body) is Standardise else None


def _require_width(module: TrainingModule, scale: Standardise, data: RadiographDataModule) -> None:
    if data.input_shape != scale.mean.shape:
        remedy = "Pass datamodule.input_shape[0]" if len(data.input_shape) == 1 else "Add model=autoencoder"
        raise IrmanetError(
            f"This {type(module).__name__} takes vectors with in_features={len(scale.mean)}, but the "
            f"DataModule's inputs have the shape {data.input_shape}. {remedy}."
        )


def _standardise(
    module: TrainingModule, scale: Standardise, data: RadiographDataModule | None, stage: str
) -> None:
    if data is None:
        return
    _require_width(module, scale, data)
    if stage == "fit" and getattr(data.inputs, "standardised", False) and not scale.mean.any():
        scale.fit(torch.from_numpy(data.rows[data.train]))
