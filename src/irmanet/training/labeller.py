"""What ``Classifier`` and ``MLPHead`` share: their steps and metrics, and turning into an Annotator."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric
from torchmetrics.classification import MulticlassF1Score, MultilabelF1Score

from irmanet.core.fingerprints import fingerprint
from irmanet.core.tensor_files import Tensors
from irmanet.errors import IrmanetError
from irmanet.models.annotator import Annotator
from irmanet.models.annotator.calibration import HeldOut, calibrate, fit_novelty
from irmanet.models.heads import Head
from irmanet.models.inference import infer
from irmanet.models.inputs.mixing import major_targets, mixed_loss
from irmanet.models.losses import ClassLoss, build_label_loss, build_loss
from irmanet.models.pretrained import AuxiliaryHead
from irmanet.models.retrieval import NO_CLASS, Ranking
from irmanet.models.targets import numbers_of
from irmanet.ops import to_unit, true_float32
from irmanet.training.base import SplitName, TrainingModule, is_restoring, pair, require_option
from irmanet.training.datamodule import Batch, RadiographDataModule

LossName = Literal["cross_entropy", "focal"]

_NOVELTY_IMAGES = 4096


class Accuracy(Metric):
    """The share of images whose likeliest class is right or, with several labels, whose known labels all are.

    Args:
        weights: Each class's weight for its images.
    """

    higher_is_better, full_state_update = True, False
    weights: Tensor | None
    right: Tensor
    images: Tensor

    def __init__(self, weights: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("weights", weights, persistent=False)
        self.add_state("right", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("images", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, probabilities: Tensor, targets: Tensor) -> None:
        if targets.ndim == 2:
            right = (((probabilities > 0.5) == (targets > 0)) | (targets < 0)).all(1)
        else:
            right = probabilities.argmax(-1) == targets
            right = right if self.weights is None else right * self.weights[targets]
        # precision="bf16-true" converts the sum too, which would then stop growing.
        self.right, self.images = self.right.float() + right.sum(), self.images + len(targets)

    def compute(self) -> Tensor:
        return self.right / self.images


class Labeller(TrainingModule):
    """A ``head`` on the embeddings from a ``body``: what ``Classifier`` and ``MLPHead`` share."""

    body: nn.Module
    head: Any
    loss: nn.Module
    auxiliary: AuxiliaryHead | None
    augmentation: nn.Module | None  # A user's augmentation has its state stored and moved with the weights.
    val_weights: Tensor | None
    _build_head: Callable[[], Head] | None = None
    _learnt: dict[str, Any] | None = None  # The classes, input and images that it had under a user's Trainer.
    _distance: Literal["euclidean", "cosine"]

    def _add_head(self, build: Callable[[], Head], loss: LossName, smoothing: float) -> None:
        require_option("loss", loss, get_args(LossName))
        if self.num_classes < 2 - self.multilabel:
            raise IrmanetError(
                f"num_classes={self.num_classes}: a softmax needs two classes. For one finding, pass 2."
            )
        self._build_head, self.head = build, build().layers
        self.auxiliary = self.augmentation = self.val_weights = None
        if self.multilabel:
            self.loss = build_label_loss(loss, torch.zeros(0, self.num_classes), smoothing)
        else:
            self.loss = build_loss(loss, torch.ones(self.num_classes), smoothing=smoothing)

    def _set_labels(self, num_classes: int, multilabel: bool) -> None:
        self.num_classes = self._argument("num_classes", num_classes)
        self.multilabel = self._argument("multilabel", multilabel)

    @property
    def _top(self) -> nn.Module:
        """The layers from the embeddings to the logits."""
        return self.head

    def embed(self, inputs: Tensor) -> Tensor:
        """Return the embeddings that the head classifies, ``(B, embedding_width)``."""
        return self.body(inputs)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the logits, ``(B, num_classes)``."""
        return self._top(self.embed(inputs))

    def shared_step(self, inputs: Tensor, targets: Tensor) -> Tensors:
        """Compute one batch, in training, validation and testing alike. ``self.training`` tells which.

        To change what is optimised, call this from your override and replace ``loss`` in the result. Each
        scalar that you add is averaged over the epoch, and logged as ``train_NAME``, ``val_NAME`` or
        ``test_NAME``.

        Args:
            inputs: A batch as ``forward`` takes it.
            targets: ``(B,)`` class numbers or, with several labels, ``(B, num_classes)`` of 1, 0 and -1
                for unknown. With mixup or CutMix, an image has the target of one of its two sources, drawn
                by their shares. Pass this tensor on as it is, and the loss weighs both sources' targets.

        Returns:
            ``embeddings``, ``logits``, and the scalar ``loss``, which includes any auxiliary loss.
        """
        if targets is inputs:
            raise IrmanetError(
                f"A {type(self).__name__} needs batches of (inputs, targets), but got no targets."
            )
        if self.training and (auxiliary := self.auxiliary) is not None:
            seen: Tensors = {}
            layer = self.body.get_submodule(auxiliary.tapped)
            with layer.register_forward_hook(lambda *call: seen.update(maps=call[-1])):
                embeddings, logits = self._embed_and_classify(inputs)
            early = auxiliary.weight * mixed_loss(self.loss, auxiliary.layers(seen["maps"]).float(), targets)
            losses = mixed_loss(self.loss, logits.float(), targets) + early
        else:
            embeddings, logits = self._embed_and_classify(inputs)
            losses = mixed_loss(self.loss, logits.float(), targets)
        if not self.training and self.val_weights is not None and targets.ndim == 1:
            losses = losses * self.val_weights[targets]
        return {"loss": losses.mean(), "embeddings": embeddings, "logits": logits}

    def _embed_and_classify(self, inputs: Tensor) -> Batch:
        if type(self).forward is Labeller.forward:
            embeddings = self.embed(inputs)
            return embeddings, self._top(embeddings)
        seen = [inputs]  # A subclass's forward is what has to be trained.
        with self._top.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            logits = self(inputs)
        return seen[-1], logits

    def configure_metrics(self, split: SplitName) -> dict[str, Metric]:
        """Return new torchmetrics by name: ``accuracy``, and for testing also the macro mean ``f1``.

        Each is updated with ``(B, num_classes)`` probabilities and the targets, and logged once an epoch as
        ``SPLIT_NAME``. The base class's constructor calls this, so read a subclass's arguments from
        ``self.hparams``. Give a training metric ``validate_args=False``, or each step waits for the GPU.
        """
        metrics: dict[str, Metric] = {"accuracy": Accuracy(self.val_weights if split == "val" else None)}
        if split == "test" and self.multilabel:
            # torchmetrics checks for at least two labels.
            metrics["f1"] = MultilabelF1Score(self.num_classes, ignore_index=NO_CLASS, validate_args=False)
        elif split == "test":
            metrics["f1"] = MulticlassF1Score(self.num_classes)
        return metrics

    def _compared(self, step: Tensors, inputs: Tensor, targets: Tensor) -> Batch | None:
        targets = major_targets(targets)
        return (self._probabilities(step["logits"].detach()), targets) if "logits" in step else None

    def _probabilities(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() if self.multilabel else logits.float().softmax(-1)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        """Run ``shared_step`` in float32, and log its results and ``test_metrics``.

        An image with a negative target, whose class was never trained, counts as wrong in the accuracy. The
        loss and the other metrics leave it out.
        """
        inputs, targets = pair(batch)
        if targets.ndim == 2 or not (untrained := targets < 0).any():
            self._evaluate(self.test_metrics, inputs, targets)
            return
        for metric in self.test_metrics.children():
            if isinstance(metric, Accuracy):
                metric.update(inputs.new_zeros(int(untrained.sum()), 1), targets[untrained])
        if untrained.all():  # All of DDP's processes must log the same names.
            self._evaluate(self.test_metrics, inputs, torch.zeros_like(targets), counts=False)
        else:
            self._evaluate(self.test_metrics, inputs[~untrained], targets[~untrained])

    def predict_step(self, batch: Batch | Tensor, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Return the probabilities, ``(B, num_classes)``, computed in float32 and not calibrated."""
        with true_float32():
            return self._probabilities(self(pair(batch)[0]))

    def setup(self, stage: str) -> None:
        """Refuse a ``RadiographDataModule`` whose labels the module does not fit."""
        seen = self._learnt["images"].tolist() if self._learnt else []
        if stage == "fit":  # Training further may teach it other classes.
            self._learnt = None
        if (data := self._own_data) is None:
            return
        self._require_fitting(data)
        if stage == "test":
            self._require_unseen(data)
        if stage == "fit":
            if not self.multilabel and (data.targets[data.train] < 0).any():
                raise IrmanetError(
                    f"{type(self).__name__} cannot train on a DataModule with unlabelled=True."
                )
            images = (_image_hashes(data, data.train) | _image_hashes(data, data.val)) - _image_hashes(
                data, data.test
            )
            self._learnt = {
                "classes": list(map(str, data.classes)),
                "input": _input_of(data),
                "images": torch.tensor(sorted(images.union(seen)), dtype=torch.int64),
            }

    def _require_unseen(self, data: RadiographDataModule) -> None:
        if self._learnt and (
            seen := _image_hashes(data, data.test).intersection(self._learnt["images"].tolist())
        ):
            raise IrmanetError(
                f"This {type(self).__name__} was trained or validated on {len(seen)} of the DataModule's "
                f"{len(data.test)} test images. The split changes with the data, split.seed and the labels, "
                "so use those of the training. To score them anyway, pass datamodule.test_dataloader()."
            )

    def _require_fitting(self, data: RadiographDataModule) -> None:
        classes, multilabel = len(data.classes), data.targets.ndim == 2
        if (classes, multilabel) != (self.num_classes, self.multilabel):
            raise IrmanetError(
                f"The DataModule needs num_classes={classes} and multilabel={multilabel}, but this "
                f"{type(self).__name__} has num_classes={self.num_classes} and multilabel={self.multilabel}."
            )
        if self._learnt and self._learnt["classes"] != data.classes:
            ours, theirs = next(
                two for two in zip(self._learnt["classes"], data.classes, strict=True) if two[0] != two[1]
            )
            raise IrmanetError(
                f"This {type(self).__name__} learnt other classes: its output for {ours} would be read as "
                f"{theirs}. Use the DataModule that it was trained on."
            )
        if self._learnt and self._learnt["input"] != _input_of(data):
            raise IrmanetError(
                f"This {type(self).__name__} learnt from inputs with other layers, padding, features or "
                "size. Use the settings of its training. To score it anyway, pass "
                "datamodule.test_dataloader()."
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._learnt:
            checkpoint["learnt"] = self._learnt

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if is_restoring() or self.trainer.state.fn != "fit":
            self._learnt = checkpoint.get("learnt")
            if not is_restoring():  # With ckpt_path, Lightning loads after setup.
                Labeller.setup(self, self.trainer.state.fn or "")
        if is_restoring():  # A stage also stores the state of a user's loss and augmentation.
            weights, known = checkpoint["state_dict"], self.state_dict()
            for name in [name for name in weights if name.startswith(("loss.", "augmentation."))]:
                if name not in known:
                    del weights[name]

    def loss_and_guess(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.head(self.body(inputs))
        if targets.ndim == 2:
            known = targets >= 0
            logits, targets = logits[known], targets[known].float()
            cross_entropy: Callable[..., Tensor] = F.binary_cross_entropy_with_logits
        else:
            logits = logits + self.loss.prior if isinstance(self.loss, ClassLoss) else logits
            cross_entropy = F.cross_entropy
        return cross_entropy(logits, targets), cross_entropy(torch.zeros_like(logits), targets)

    def matches_its_parts(self, inputs: Tensor) -> bool:
        # An untrained linear head gives zeros whatever it gets, so the embeddings are compared too.
        ours = self._embed_and_classify(inputs)
        seen: list[Tensor] = []
        with self._top.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            logits = self.head(self.body(inputs))
        return all(map(agree, ours, (*seen, logits)))

    def to_annotator(self, datamodule: RadiographDataModule) -> Annotator:
        """Return a calibrated copy of the network, with the DataModule's preprocessing and classes.

        The Annotator takes image files. After ``annotator.save(folder)``, the commands ``predict``,
        ``index``, ``search`` and ``export`` take that folder. It holds no subclass's code or layers.

        The temperature and the limits for flags are fitted on the validation images, which leaves each
        image's likeliest class as it is. With several labels, each label gets Platt scaling and a threshold.

        Args:
            datamodule: The DataModule that the module was trained on.

        Raises:
            IrmanetError: If the DataModule does not fit, or if a subclass has changed the network itself.
        """
        if not (isinstance(datamodule, RadiographDataModule) and datamodule.scheme and self._build_head):
            raise IrmanetError(
                "to_annotator needs the RadiographDataModule that the module was trained on, and a module "
                "that takes its inputs. For an MLP on an autoencoder, use MLPHead.from_autoencoder."
            )
        self._require_fitting(datamodule)
        with torch.random.fork_rng(devices=[]):
            head = self._build_head()
        body, rows, device = self._saved_body(datamodule), datamodule.rows, self.device
        modes = {part: part.training for part in self.modules()}
        with torch.no_grad(), true_float32():
            sample = to_unit(torch.tensor(rows[:2], device=device)).to(self.dtype)
            plain = self.eval().matches_its_parts(sample)
        for part, mode in modes.items():
            part.training = mode
        if body is None or not (plain and layout_of(head.layers) == layout_of(self.head)):
            raise IrmanetError(
                f"{type(self).__name__} changes the network or its forward pass, and a saved model holds no "
                "code. Keep your own layers beside `body` and `head`, and use them only in shared_step."
            )
        head.layers.load_state_dict(self.head.state_dict())
        ranking = Ranking(top_classes=5, weighted=True, distance=self._distance)
        prepare = deepcopy(datamodule.prepare)
        annotator = Annotator(prepare, body, head, datamodule.scheme, datamodule.classes, ranking)
        annotator.readings = (datamodule.read_reduced,)
        _fit_to_images(annotator, datamodule, device)
        return annotator.to(device)

    def _saved_body(self, data: RadiographDataModule) -> nn.Module | None:
        """Return a copy of ``body`` as a saved model builds it, or None if a subclass has changed it."""
        raise NotImplementedError


def _input_of(data: RadiographDataModule) -> str:
    """Return a fingerprint of how the DataModule turns an image into an input."""
    return fingerprint(type(data.prepare).__name__, data.prepare.arguments)


def _image_hashes(data: RadiographDataModule, positions: Iterable[int]) -> set[int]:
    """Return a 60-bit hash of each of these images' pixels. Precomputed features have none."""
    contents = (data.dataset.records[at].content for at in positions)
    return {int(fingerprint(content)[:15], 16) for content in contents if content}


def layout_of(module: nn.Module) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in module.state_dict().items()}


def agree(values: Tensor, expected: Tensor) -> bool:
    return values.shape == expected.shape and torch.allclose(values, expected, 1e-3, 1e-5, equal_nan=True)


def _fit_to_images(annotator: Annotator, data: RadiographDataModule, device: torch.device) -> None:
    """Fit the novelty score to the training images, and the calibration to the validation images."""
    train, val = data.split.train, data.split.val
    sample = train[:: -(-len(train) // _NOVELTY_IMAGES)]
    embeddings = infer(annotator.embed, data.rows, device, "embedding", sample)[sample]
    targets = data.targets.clip(min=NO_CLASS)
    fit_novelty(annotator, embeddings, np.arange(len(sample)), targets[sample])
    embeddings = infer(annotator.embed, data.rows[val], device, "embedding")
    held_out = HeldOut.of(annotator, embeddings, val, device)
    numbers = numbers_of(data.dataset, annotator.scheme, data.split.test) if annotator.interval else None
    calibrate(annotator, held_out, targets, train, numbers=numbers)
