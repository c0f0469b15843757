"""The Radon paper's method: an autoencoder on feature vectors, then an MLP on its deepest layer."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from irmanet.core.fingerprints import derive_seed
from irmanet.core.settings import Fraction, Settings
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
from irmanet.training.modules import Classifier, Reconstructor
from irmanet.training.optimisation import Keep, Optimisation
from irmanet.training.settings import Length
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
        return ["trainer.patience", "trainer.keep", *(key for key, used in switches.items() if not used)]

    def batches(self, images: int, length: Length) -> int:
        return length.batches(images * (1 + self.model.augmented_copies), self.model.batch_size)

    def check(self, dataset: DataSet, length: Length, memory: int | None) -> None:
        features = self.features
        if not (length.max_epochs or length.max_steps):
            raise IrmanetError("trainer.max_epochs=0 would leave the autoencoder at random weights.")
        if isinstance(features, HogFeatures) and features.cells > features.size:
            raise IrmanetError(f"features.cells={features.cells} is more than features.size={features.size}.")
        if isinstance(features, PrecomputedFeatures):
            if self.model.augmented_copies:
                raise IrmanetError("model.augmented_copies needs images, which features=precomputed lacks.")
            assert dataset.features is not None
            inputs = dataset.features.shape[1]
        else:
            inputs = features.width
            if self.model.augmented_copies:
                self.augment.check(features.size, 1)
        widths = self.model.widths(inputs)
        weights = sum(a * b for a, b in pairwise([*widths, *widths[-2::-1]]))
        weights += sum(a * b for a, b in pairwise([widths[-1], *self.model.hidden]))
        needed = weights * _BYTES_PER_WEIGHT
        if memory and needed > memory:
            raise IrmanetError(
                f"An autoencoder of {weights:,} weights needs about {needed / 2**30:.0f} GiB "
                f"to train, and there are {memory / 2**30:.0f}. Lower model.max_width or features.size."
            )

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
        annotator, decoder = self._networks(task, prepare, rows)
        scale, head = annotator.embed, annotator.head
        assert isinstance(head, EncodedHead)

        def classify(name: str, body: nn.Module, top: nn.Module, rows: np.ndarray, after: object) -> str:
            noise = Noise(model.noise) if model.noise and name == "mlp" else None
            batches = task.batches(rows, model.batch_size, name, noise, sampling=self.sampling)
            optimisation = getattr(model, name).optimisation(name, task.length.steps(batches))
            module = Classifier(body, top, task.loss(model.label_smoothing), optimisation, task.val_weights())
            stage = Stage(name, [after, task.labels_key, model, self.sampling])
            return runner.train_stage(stage, module, batches)

        trained: object = [rows_key, self.features.standardised, task.split_key, task.seed]
        pictures: dict[str, Tensor] = {}
        if model.reduction:
            # No label shapes the autoencoder, so all schemes share it.
            settings = model.model_dump(include={"activation", "dropout", "batch_size", "autoencoder"})
            stage = Stage("autoencoder", [trained, settings, head.arguments["encoder"]], not task.start)
            batches = task.batches(rows, model.batch_size, "autoencoder", labelled=False)
            optimisation = model.autoencoder.optimisation("autoencoder", task.length.steps(batches))
            module = Reconstructor(scale, head.encoder, decoder, optimisation)
            trained = runner.train_stage(stage, module, batches)
            pictures = self._reconstructions(task, rows, nn.Sequential(scale, head.encoder, decoder), runner)
        codes = infer(nn.Sequential(scale, head.encoder), rows, runner.device, "encoding").numpy()
        trained = classify("mlp", nn.Identity(), head.mlp, codes, after=trained)
        if model.fine_tune:
            classify("joint", scale, head.layers, rows, after=trained)
        prior_power = float(self.sampling == "shuffled")
        return Fitted(annotator, spare=decoder.state_dict(), pictures=pictures, prior_power=prior_power)

    def _rows(self, task: TrainingTask, prepare: Prepare) -> tuple[np.ndarray, list[str]]:
        """Return the feature vectors of the data set and of its augmented copies, and their cache keys."""
        seeds = [derive_seed(task.seed, copy) for copy in range(self.model.augmented_copies)]
        parts = [prepare, *(AugmentedVectors(self.features.model_dump(), self.augment, s) for s in seeds)]
        blocks = list(map(task.cache.rows, parts))
        return np.concatenate(blocks) if seeds else blocks[0], list(map(task.cache.key, parts))

    def _networks(
        self, task: TrainingTask, prepare: Prepare, rows: np.ndarray
    ) -> tuple[Annotator, nn.Module]:
        """Return the model to train, and the decoder, which only training needs."""
        model = self.model
        widths = model.widths(rows.shape[1])
        task.seed_weights("decoder")
        decoder = dense_layers(widths[::-1], model.activation, model.dropout, linear_output=True)
        if task.start:
            decoder.load_state_dict(task.start.spare)
            return task.start.annotator, decoder
        scale = Standardise(widths[0])
        if self.features.standardised:
            scale.fit(torch.from_numpy(rows[task.train]))
        task.seed_weights("encoder")
        classes, multilabel = len(task.classes), task.scheme.is_multilabel
        head = EncodedHead(widths, list(model.hidden), classes, model.activation, model.dropout, multilabel)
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
