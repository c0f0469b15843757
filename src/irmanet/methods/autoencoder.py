"""The Radon paper's method: an autoencoder on feature vectors, then an MLP on its deepest layer."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from irmanet.core.fingerprints import derive_seed
from irmanet.core.settings import Fraction, Settings
from irmanet.core.tensor_files import Tensors
from irmanet.core.terminal import log
from irmanet.data.dataset import DataSet
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.methods.method import Fitted, Method, Sampling, TrainingTask, check_sampling
from irmanet.models.annotator import Annotator
from irmanet.models.heads import Activation, EncodedHead, Standardise, dense_layers
from irmanet.models.inference import infer
from irmanet.models.inputs.augmentation import AugmentSettings, Noise
from irmanet.models.inputs.features import (
    AugmentedVectors,
    FeatureSettings,
    FeatureVectors,
    GivenVectors,
    HogFeatures,
    PrecomputedFeatures,
)
from irmanet.models.inputs.prepare import Prepare
from irmanet.models.losses import trial_loss
from irmanet.training.modules import Autoencoder, MLPHead
from irmanet.training.monitor import MONITOR_KEYS, monitored
from irmanet.training.optimisation import Keep, Optimisation
from irmanet.training.settings import Length
from irmanet.training.stage_modules import StageModules
from irmanet.training.stages import Stage, StageRunner

# float32 for the weight, its gradient, Adam's two moments and the best epoch's copy, and as much again
# for the best copy's successor and a checkpoint being read.
_BYTES_PER_WEIGHT = 4 * 8
_SHOWN = 6


class Phase(Settings):
    """One stage's optimiser settings. It stops after ``patience`` epochs without a lower validation loss."""

    lr: PositiveFloat
    schedule: Literal["constant", "one_cycle", "cosine"]
    weight_decay: NonNegativeFloat
    patience: PositiveInt | None

    def optimisation(self, stage: str, steps: int) -> Optimisation:
        keep: Keep = "best" if self.patience else "last"
        return Optimisation(steps=steps, lr_key=f"model.{stage}.lr", keep=keep, **self.model_dump())


class AutoencoderSettings(Settings):
    """conf/model/autoencoder.yaml explains each setting."""

    method: Literal["autoencoder"]
    reduction: Literal[0, 25, 50]
    max_width: int | None = Field(ge=2)
    hidden: tuple[PositiveInt, ...]
    activation: Activation
    dropout: Fraction
    noise: NonNegativeFloat
    label_smoothing: Fraction
    batch_size: int = Field(ge=2)
    augmented_copies: NonNegativeInt
    fine_tune: bool
    autoencoder: Phase
    mlp: Phase
    joint: Phase
    module: dict[str, Any] | None

    def widths(self, inputs: int) -> list[int]:
        """Return the encoder's widths, input first. ``max_width`` scales both hidden layers equally."""
        first = min(0.75 * inputs, self.max_width or inputs)
        hidden = {0: [], 25: [first], 50: [first, first * 2 / 3]}[self.reduction]
        return [inputs, *(max(1, round(width)) for width in hidden)]


class Autoencoding(Method):
    main_stages = ("autoencoder", "mlp", "joint")
    model: AutoencoderSettings
    features: FeatureSettings
    augment: AugmentSettings
    sampling: Sampling

    @property
    def feature_file(self) -> Path | None:
        return self.features.file if isinstance(self.features, PrecomputedFeatures) else None

    def trained_stages(self, length: Length) -> dict[str, bool]:
        return {"autoencoder": bool(self.model.reduction), "mlp": True, "joint": self.model.fine_tune}

    def unused_keys(self, length: Length) -> Sequence[str]:
        switches = {"augment": self.model.augmented_copies, "model.joint": self.model.fine_tune}
        switches |= dict.fromkeys(("model.autoencoder", "model.max_width"), self.model.reduction)
        stops = self.model.mlp.patience or (self.model.fine_tune and self.model.joint.patience)
        switches |= dict.fromkeys(MONITOR_KEYS, bool(stops))
        return ["trainer.patience", "trainer.keep", *(key for key, used in switches.items() if not used)]

    def batches(self, images: int, length: Length) -> int:
        return length.batches(images * (1 + self.model.augmented_copies), self.model.batch_size)

    def check(self, dataset: DataSet, length: Length, memory: int | None) -> None:
        features = self.features
        if not (length.max_epochs or length.max_steps):
            raise IrmanetError("trainer.max_epochs=0 would leave the autoencoder at random weights.")
        if isinstance(features, HogFeatures) and features.cells > features.size:
            raise IrmanetError(f"features.cells={features.cells} is more than features.size={features.size}.")
        if self.model.augmented_copies:
            if isinstance(features, PrecomputedFeatures):
                raise IrmanetError("model.augmented_copies needs images, which features=precomputed lacks.")
            self.augment.check(features.size, 1)
        widths = self._widths(dataset)
        weights = sum(a * b for a, b in pairwise([*widths, *widths[-2::-1]]))
        weights += sum(a * b for a, b in pairwise([widths[-1], *self.model.hidden]))
        needed = weights * _BYTES_PER_WEIGHT
        if memory and needed > memory:
            raise IrmanetError(
                f"An autoencoder of {weights:,} weights needs about {needed / 2**30:.0f} GiB "
                f"to train, and there are {memory / 2**30:.0f}. Lower model.max_width or features.size."
            )

    def _widths(self, dataset: DataSet) -> list[int]:
        if not isinstance(self.features, PrecomputedFeatures):
            return self.model.widths(self.features.width)
        assert dataset.features is not None
        return self.model.widths(dataset.features.shape[1])

    def check_module(self, dataset: DataSet, scheme: Scheme, classes: int, length: Length) -> None:
        if self.model.module is None:
            return
        model, modules, widths = self.model, StageModules(self.model.module), self._widths(dataset)
        modules.require_used([Autoencoder, MLPHead] if model.reduction else [MLPHead])
        head, optimisation = self._head(widths, classes, scheme), model.mlp.optimisation("mlp", 1)
        loss, targets = trial_loss("cross_entropy", classes, scheme.is_multilabel)
        module: Autoencoder | MLPHead
        if modules.replaces(Autoencoder):
            scale, width = Standardise(widths[0]), widths[0]
            module = self._autoencoder(modules, scale, head, self._decoder(widths), optimisation)
        else:
            width = widths[-1]
            module = self._mlp(modules, None, head, loss, torch.ones(classes), optimisation)
        modules.check(module, (torch.rand(len(targets), width), targets))
        monitored(length, module)

    def check_labels(self, scheme: Scheme, classes: int) -> None:
        check_sampling(self.sampling, scheme)

    def check_augmentation(self, scheme: Scheme, length: Length) -> None:
        if self.model.augmented_copies and not isinstance(self.features, PrecomputedFeatures):
            self.augment.require_true_labels(self.features.size, 1)

    def fit(self, task: TrainingTask, runner: StageRunner) -> Fitted:
        model = self.model
        if model.mlp.patience and not len(task.val):
            log("There are no validation images, so no stage stops early.")
        prepare = GivenVectors() if self.feature_file else FeatureVectors(self.features.model_dump())
        rows, rows_key = self._rows(task, prepare)
        modules = StageModules(model.module, task.seed, task.start.spare if task.start else None)
        annotator, decoder = self._networks(task, prepare, rows, modules.other_spare)
        scale, head = annotator.embed, annotator.head
        assert isinstance(head, EncodedHead)

        def classify(name: str, body: nn.Module | None, rows: np.ndarray, after: object) -> str:
            noise = Noise(model.noise) if model.noise and name == "mlp" else None
            batches = task.batches(rows, model.batch_size, name, noise, sampling=self.sampling)
            optimisation = getattr(model, name).optimisation(name, task.length.steps(batches))
            loss = task.loss(model.label_smoothing)
            module = self._mlp(modules, body, head, loss, task.val_weights(), optimisation)
            settings = model.model_dump(exclude={"module"})
            stage = Stage(name, [after, task.labels_key, settings, self.sampling, *modules.key(MLPHead)])
            return runner.train_stage(stage, module, batches)

        trained: object = [rows_key, self.features.standardised, task.split_key, task.seed]
        pictures: dict[str, Tensor] = {}
        if model.reduction:
            # No label shapes the autoencoder, so all schemes share it.
            settings = model.model_dump(include={"activation", "dropout", "batch_size", "autoencoder"})
            shaped_by = [trained, settings, head.arguments["encoder"], *modules.key(Autoencoder)]
            # A subclass's step gets the targets, and may learn from them.
            shaped_by += [task.labels_key] if modules.replaces(Autoencoder) else []
            stage = Stage("autoencoder", shaped_by, not task.start)
            batches = task.batches(rows, model.batch_size, "autoencoder", labelled=False)
            optimisation = model.autoencoder.optimisation("autoencoder", task.length.steps(batches))
            module = self._autoencoder(modules, scale, head, decoder, optimisation)
            trained = runner.train_stage(stage, module, batches)
            pictures = self._reconstructions(task, rows, nn.Sequential(scale, head.encoder, decoder), runner)
        codes = infer(nn.Sequential(scale, head.encoder), rows, runner.device, "encoding").numpy()
        trained = classify("mlp", None, codes, after=trained)
        if model.fine_tune:
            classify("joint", scale, rows, after=trained)
        prior_power = float(self.sampling == "shuffled")
        spare = decoder.state_dict() | modules.spare()
        return Fitted(annotator, spare=spare, pictures=pictures, prior_power=prior_power)

    def _autoencoder(
        self,
        modules: StageModules,
        scale: nn.Module,
        head: EncodedHead,
        decoder: nn.Module,
        optimisation: Optimisation,
    ) -> Autoencoder:
        parts = {"scale": scale, "encoder": head.encoder, "decoder": decoder}
        layers = self.model.model_dump(include={"activation", "dropout"})
        in_features, *hidden = _widths_of(head)
        return modules.build(
            Autoencoder, parts, optimisation, in_features=in_features, hidden=hidden, **layers
        )

    def _mlp(
        self,
        modules: StageModules,
        scale: nn.Module | None,
        head: EncodedHead,
        loss: nn.Module,
        val_weights: Tensor,
        optimisation: Optimisation,
    ) -> MLPHead:
        """Build the module of the MLP alone or, given the features' ``scale``, of the encoder and the MLP."""
        layers = self.model.model_dump(include={"hidden", "activation", "dropout", "label_smoothing"})
        layers |= {"num_classes": len(val_weights), "multilabel": "multilabel" in head.arguments}
        widths = _widths_of(head)
        parts: dict[str, nn.Module | Tensor | None]
        if scale is None:
            parts = {"body": nn.Identity(), "head": head.mlp}
            layers |= {"in_features": widths[-1], "encoder": None}
        else:
            parts = {"body": scale, "head": head.layers}
            layers |= {"in_features": widths[0], "encoder": widths[1:]}
        parts |= {"auxiliary": None, "loss": loss, "augmentation": None, "val_weights": val_weights}
        return modules.build(MLPHead, parts, optimisation, **layers)

    def _head(self, widths: list[int], classes: int, scheme: Scheme) -> EncodedHead:
        hidden, activation, dropout = list(self.model.hidden), self.model.activation, self.model.dropout
        return EncodedHead(widths, hidden, classes, activation, dropout, scheme.is_multilabel)

    def _decoder(self, widths: list[int]) -> nn.Module:
        return dense_layers(widths[::-1], self.model.activation, self.model.dropout, linear_output=True)

    def _rows(self, task: TrainingTask, prepare: Prepare) -> tuple[np.ndarray, list[str]]:
        """Return the feature vectors of the data set and of its augmented copies, and their cache keys."""
        seeds = [derive_seed(task.seed, copy) for copy in range(self.model.augmented_copies)]
        parts = [prepare, *(AugmentedVectors(self.features.model_dump(), self.augment, s) for s in seeds)]
        blocks = list(map(task.cache.rows, parts))
        return np.concatenate(blocks) if seeds else blocks[0], list(map(task.cache.key, parts))

    def _networks(
        self, task: TrainingTask, prepare: Prepare, rows: np.ndarray, spare: Tensors
    ) -> tuple[Annotator, nn.Module]:
        """Return the model to train, and the decoder, which only training needs."""
        widths = self.model.widths(rows.shape[1])
        task.seed_weights("decoder")
        decoder = self._decoder(widths)
        if task.start:
            decoder.load_state_dict(spare)
            return task.start.annotator, decoder
        scale = Standardise(widths[0])
        if self.features.standardised:
            scale.fit(torch.from_numpy(rows[task.train]))
        task.seed_weights("encoder")
        head = self._head(widths, len(task.classes), task.scheme)
        task.start_at_prevalence(head)
        return task.annotator(prepare, scale, head), decoder

    def _reconstructions(
        self, task: TrainingTask, rows: np.ndarray, autoencoder: nn.Sequential, runner: StageRunner
    ) -> dict[str, Tensor]:
        """Return a few held-out inputs and their reconstructions, as pictures."""
        held_out = task.val if len(task.val) else task.train
        inputs = rows[np.unique(held_out[np.linspace(0, len(held_out) - 1, _SHOWN).astype(int)])]
        outputs = infer(autoencoder, inputs, runner.device, "reconstructing")
        scale = autoencoder[0]
        assert isinstance(scale, Standardise)
        restored = outputs * scale.std.cpu() + scale.mean.cpu()
        shape = (len(inputs), self.features.picture_rows, -1)
        return {"input": torch.from_numpy(inputs).view(shape), "reconstruction": restored.view(shape)}


def _widths_of(head: EncodedHead) -> list[int]:
    return cast(list[int], head.arguments["encoder"])
