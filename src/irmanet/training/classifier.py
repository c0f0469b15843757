"""The LightningModule for images, which ``irmanet train`` and a user's own Trainer share."""

import warnings
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor, nn

from irmanet.errors import IrmanetError
from irmanet.models.backbone import Architecture, Backbone, timm_architecture, timm_name_of
from irmanet.models.heads import LinearHead
from irmanet.models.layers import freeze_first, rate_scales, without_weight_decay
from irmanet.models.lora import add_lora, merge_lora
from irmanet.models.pretrained import AuxiliaryHead, TimmSpec, look_up
from irmanet.models.timm_arguments import check_argument
from irmanet.training.base import is_restoring
from irmanet.training.datamodule import RadiographDataModule
from irmanet.training.labeller import Labeller, LossName, layout_of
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
