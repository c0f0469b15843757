"""The LightningModules that ``irmanet train`` and a user's own Trainer share."""

import warnings
from collections.abc import Callable, Mapping, Sequence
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
from irmanet.models.backbone import Architecture, Backbone, timm_architecture, timm_name_of
from irmanet.models.heads import Activation, EncodedHead, Head, LinearHead, Standardise, dense_layers
from irmanet.models.layers import freeze_first, rate_scales, without_weight_decay
from irmanet.models.lora import add_lora, merge_lora
from irmanet.models.pretrained import AuxiliaryHead, TimmSpec, look_up
from irmanet.models.timm_arguments import check_argument
from irmanet.ops import true_float32
from irmanet.training.base import SplitName, TrainingModule, is_restoring, pair, require_option
from irmanet.training.datamodule import Batch, RadiographDataModule
from irmanet.training.labeller import Labeller, LossName, agree, layout_of
from irmanet.training.optimisation import Special

_AUXILIARY_LOSS = 0.4  # TF-Slim's weight.


class Classifier(Labeller):
    """Classifies images with a timm network and a linear head.

    ``forward`` takes ``(B, 1 or 3, H, W)`` in [0, 1], normalises as the pretrained weights expect, and gives
    logits. The curves are ``loss`` and ``accuracy``. In ``irmanet train``, the config sets every argument.

    Args:
        backbone: Any of ``timm.list_models()``, with or without a tag; ``hf-hub:REPO``; or ``local-dir:DIR``.
        num_classes: The number of classes, or of labels.
        pretrained: Whether to start from timm's weights, which are downloaded once.
        backbone_args: For ``timm.create_model``, such as ``{"drop_path_rate": 0.1}``.
        multilabel: Whether an image can have any number of labels, instead of one class.
        size: The side that images are resized to. None takes them as they come, except in a network that
            needs one size, such as a ViT or an Inception with its auxiliary loss. That gets the size it was
            pretrained on.
        grid: The last feature map is pooled to this many cells a side. 1 is global pooling, and 2 keeps
            left and right apart.
        centre: The share of each side that the network sees outside training.
        batch_norm: Whether the head normalises the embeddings, which lets one rate suit most backbones.
        dropout: The share of the embedding that the head drops in training.
        auxiliary_loss: The weight of the second classifier of ``inception_v3`` and ``inception_resnet_v2``,
            which needs 299 pixels or more. None is 0.4 where it is possible, and otherwise 0.
        freeze_backbone: Whether to train only the head. The backbone's batch statistics still adapt.
        freeze: How many of the backbone's first blocks or stages stay frozen, together with its stem. Their
            batch statistics are frozen too.
        lora_rank: Above 0, the backbone learns only changes of this rank (LoRA). ``to_annotator`` merges
            them into the weights.
        loss: ``cross_entropy`` or ``focal``, and with several labels their binary forms. A subclass can set
            ``self.loss`` to any module that maps logits and targets to a scalar or a value for each image.
        label_smoothing: The share of each target that is spread evenly over the classes.
        lr: The highest learning rate of the backbone's top layer.
        layer_decay: Each layer's rate as a share of the next one's.
        head_lr_scale: The head's rate as a multiple of ``lr``.
        weight_decay: For all weights but biases and normalisation layers.
        optimiser: ``adamw``, ``sgd`` or ``rmsprop``.
        schedule: ``one_cycle``, ``cosine``, ``exponential`` or ``constant``. It spans the Trainer's
            ``max_epochs`` or ``max_steps``. Without an end to training, the rate is constant.

    Attributes:
        body: The backbone, from images to embeddings. timm's network is ``body.network``.
        head: The layers from embeddings to logits.
        embedding_width: The length of an embedding.
    """

    body: Any
    _distance = "cosine"

    def __init__(
        self,
        backbone: Architecture,
        num_classes: int,
        *,
        pretrained: bool = True,
        backbone_args: Mapping[str, Any] | None = None,
        multilabel: bool = False,
        size: int | None = None,
        grid: int = 2,
        centre: float = 1.0,
        batch_norm: bool = True,
        dropout: float = 0.2,
        auxiliary_loss: float | None = None,
        freeze_backbone: bool = False,
        freeze: int = 0,
        lora_rank: int = 0,
        loss: LossName = "cross_entropy",
        label_smoothing: float = 0.0,
        lr: float = 5e-4,
        layer_decay: float = 1.0,
        head_lr_scale: float = 1.0,
        weight_decay: float = 0.02,
        optimiser: str = "adamw",
        schedule: str = "one_cycle",
    ) -> None:
        super().__init__(lr, weight_decay, optimiser, schedule)
        self._set_labels(num_classes, multilabel)
        self._any_size = False
        if not self._in_stage:
            fetch = pretrained and not is_restoring()
            self.body = _backbone(backbone, backbone_args or {}, size, grid, centre, fetch)
            head = partial(LinearHead, self.body.width, num_classes, dropout, batch_norm, multilabel)
            self._add_head(head, loss, label_smoothing)
            self._add_auxiliary(auxiliary_loss)
            self._any_size = size is None and self.body.takes_any_size and self.auxiliary is None
            freeze_first(self.body, freeze, "freeze")
            add_lora(self.body, lora_rank, "lora_rank")
            self._body_layout = layout_of(self.body)
        self.body.requires_grad_(not self._argument("freeze_backbone", freeze_backbone))
        freeze, lora_rank = self._argument("freeze", freeze), self._argument("lora_rank", lora_rank)
        decay = self._argument("layer_decay", layer_decay)
        self._head_lr_scale = self._argument("head_lr_scale", head_lr_scale)
        if not (0 < decay <= 1 and self._head_lr_scale > 0):
            raise IrmanetError("layer_decay must be above 0 and at most 1, and head_lr_scale above 0.")
        self._lr_scales = rate_scales(self.body, decay)
        # Without these settings, position embeddings decay as they did in earlier releases' seeded runs.
        by_layer = (freeze, lora_rank, decay, self._head_lr_scale) != (0, 0, 1, 1)
        self._undecayed = without_weight_decay(self.body) if by_layer else []
        self._add_metrics()

    def _special_parameters(self) -> Special:
        weights = dict(self.body.named_parameters())
        scales = {weights[name]: scale for name, scale in self._lr_scales.items() if name in weights}
        for head in filter(None, (self.head, self.auxiliary)):
            scales |= dict.fromkeys(head.parameters(), self._head_lr_scale)
        return Special(scales, {weights[name] for name in self._undecayed if name in weights})

    def _add_auxiliary(self, weight: float | None) -> None:
        architecture, least = timm_name_of(self.body.architecture), AuxiliaryHead.LEAST_SIZE
        possible = architecture in AuxiliaryHead.TAPS and self.body.size >= least
        if weight and not possible:
            networks = " or ".join(AuxiliaryHead.TAPS)
            raise IrmanetError(f"auxiliary_loss needs {networks}, and a size of {least} or more.")
        if weight := _AUXILIARY_LOSS * possible if weight is None else weight:
            self.auxiliary = AuxiliaryHead(architecture, self.num_classes, weight)

    @property
    def backbone(self) -> Backbone:
        """``body``, by the name that Lightning's ``BackboneFinetuning`` looks for."""
        return self.body

    @property
    def embedding_width(self) -> int:
        return self.body.width

    def embed(self, inputs: Tensor) -> Tensor:
        """From images of ``(B, 1 or 3, H, W)`` in [0, 1] to embeddings of ``(B, embedding_width)``."""
        if inputs.ndim != 4 or inputs.shape[1] not in (1, 3):
            raise IrmanetError(
                f"A Classifier takes images of shape (B, 1 or 3, H, W), not {tuple(inputs.shape)}. "
                "For feature vectors, use MLPHead."
            )
        if self._any_size:
            self.body.size = inputs.shape[-1]
        return self.body(inputs)

    def setup(self, stage: str) -> None:
        """Check the DataModule and, under DDP, freeze the layers of timm's network that pooling skips."""
        super().setup(stage)
        if getattr(self.body, "frozen", None):  # Frozen batch normalisation is meant to be in evaluation.
            warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")
        if stage != "fit" or self._in_stage or self.trainer.world_size == 1:
            return
        # DDP would wait for their gradients.
        free = [weight for weight in self.body.parameters() if weight.requires_grad]
        if free and isinstance(self.body, Backbone):
            copy = deepcopy(self.body).eval()
            copy(copy.mean.new_zeros(1, 3, copy.size, copy.size)).sum().backward()
            for weight, tried in zip(self.body.parameters(), copy.parameters(), strict=True):
                weight.requires_grad_(tried.grad is not None)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        stored = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]
        if ":" in str(stored.get("backbone")) and isinstance(self.body, Backbone):
            # Loading must need neither the hub nor the folder.
            stored |= {"backbone": self.body.architecture, "size": None if self._any_size else self.body.size}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        size = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}).get("size")
        if is_restoring() and size and (self._any_size or size != getattr(self.body, "size", size)):
            raise IrmanetError(
                f"The checkpoint has size={size}, which {type(self).__name__} does not pass on. "
                "Let its constructor take **kwargs, and pass them to Classifier's."
            )

    def _saved_body(self, data: RadiographDataModule) -> nn.Module | None:
        if not isinstance(self.body, Backbone) or layout_of(self.body) != self._body_layout:
            return None
        body = deepcopy(self.body).float()
        merge_lora(body)
        if self._any_size:
            body.size = body.arguments["size"] = data.input_shape[-1]
        return body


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


def _backbone(
    name: Architecture, args: Mapping[str, Any], size: int | None, grid: int, centre: float, pretrained: bool
) -> Backbone:
    try:
        for argument in args.items():
            check_argument(*argument)
    except ValueError as error:
        raise IrmanetError(f"backbone_args: {error}.") from None
    if not isinstance(name, str):
        # A checkpoint describes a folder's or a repository's network by timm's arguments.
        if not (isinstance(name, dict) and name.keys() == {"timm", "options"}):
            raise IrmanetError(
                "A Classifier's backbone is a name in timm. For a network of your own, train with "
                "`irmanet train model.backbone._target_=...`, and open the result with Annotator.load."
            )
        spec = TimmSpec(name["timm"], name["options"], size or look_up(name["timm"]).size).with_options(args)
        return Backbone(timm_architecture(spec), spec.size, grid, centre)
    try:
        spec = look_up(name).with_options(args)
        return Backbone(
            timm_architecture(spec), size or spec.size, grid, centre, weights=name if pretrained else None
        )
    except IrmanetError as error:  # The messages name the config's keys.
        reworded = str(error).replace("model.name=", "backbone=")
        raise IrmanetError(
            reworded.replace("model.pretrained=false", "pretrained=False")
        ) from error.__cause__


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
