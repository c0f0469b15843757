"""Fine-tuning a pretrained network in two phases: the new head, then everything."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

import torch
from torch import Tensor, nn

from irmanet.core.plugins.registry import arguments_of, name_of
from irmanet.core.tensor_files import tensors_digest
from irmanet.data.dataset import DataSet
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.methods.finetuning_settings import HeadPhase, NetworkSettings, Recipe
from irmanet.methods.frozen_features import frozen_features
from irmanet.methods.learning_rate import as_spare, find_lr, pop_from_spare
from irmanet.methods.method import Fitted, Method, Sampling, TrainingTask, check_sampling
from irmanet.methods.network import BACKBONE_SEED, Network
from irmanet.models.annotator import Annotator
from irmanet.models.backbone import Backbone, timm_name_of
from irmanet.models.heads import Head, LinearHead
from irmanet.models.inputs.augmentation import AugmentSettings
from irmanet.models.inputs.field import square_input
from irmanet.models.inputs.prepare import InputSettings
from irmanet.models.layers import fix_statistics, freeze_first
from irmanet.models.lora import add_lora, merge_lora
from irmanet.models.losses import LOSS, ClassLoss, KnownLabels, check_loss, trial_loss
from irmanet.models.pretrained import AuxiliaryHead
from irmanet.training.base import TrainingModule
from irmanet.training.classifier import Classifier
from irmanet.training.datamodule import RadiographDataModule
from irmanet.training.labeller import LossName
from irmanet.training.modules import MLPHead
from irmanet.training.monitor import MONITOR_KEYS, monitored
from irmanet.training.optimisation import Optimisation
from irmanet.training.range_test import FIRST_RATE
from irmanet.training.settings import Length
from irmanet.training.stage_modules import StageModules
from irmanet.training.stages import Stage, StageRunner

_EPOCHS_PER_DECAY = 2
_TRIAL_STEPS = 100
_MIXING = {"mixup", "cutmix"}
_IMAGE_KEYS = ["augment", "recipe.mixup", "recipe.cutmix", "recipe.freeze"]
_SECOND_PHASE_KEYS = ("head.lr_scale", "layer_decay", "lora_rank", "ema")


class FineTuning(Method):
    main_stages = ("finetune",)
    model: NetworkSettings
    input: InputSettings
    recipe: Recipe
    augment: AugmentSettings
    sampling: Sampling

    def trained_stages(self, length: Length) -> dict[str, bool]:
        return {
            "head": bool(self.recipe.head.epochs or self.recipe.head.steps),
            "finetune": self._fine_tunes(length),
        }

    def mirrors(self, length: Length) -> bool:
        if self.recipe.mirror == "auto":
            return not self.augment.flip and self._sees_images(length)
        return self.recipe.mirror

    @property
    def network(self) -> Network:
        return self.model

    def batches(self, images: int, length: Length) -> int:
        return length.batches(images, self.recipe.batch_size)

    def unused_keys(self, length: Length) -> Sequence[str]:
        recipe, unused = self.recipe, [*self.input.unused_keys(), *self.model.unused_keys()]
        unused += [f"recipe.{key}" for key in ("lr", "weight_decay") if key in arguments_of(recipe.optimiser)]
        if self.sampling == "balanced" or name_of(recipe.loss) == "weighted":
            unused += ["recipe.balance"]
        if not LOSS.is_built_in(recipe.loss):
            unused += ["recipe.balance", "recipe.label_smoothing", "recipe.hierarchy"]
        if recipe.head_only:
            unused += ["trainer.max_epochs", "trainer.max_steps"]
        if not (self._fine_tunes(length) and (length.patience or length.keep == "best")):
            unused += MONITOR_KEYS
        if not self._fine_tunes(length):
            unused += ["recipe.lr", "recipe.schedule", "trainer.patience", "trainer.keep"]
            unused += [f"recipe.{key}" for key in _SECOND_PHASE_KEYS]
            unused += _IMAGE_KEYS if recipe.head.cached else []
        return unused

    def check(self, dataset: DataSet, length: Length, memory: int | None) -> None:
        if len(self.input.layers) == 2:
            raise IrmanetError("input.layers: a network takes one layer or three.")
        if not (self._fine_tunes(length) or self.recipe.head.epochs or self.recipe.head.steps):
            raise IrmanetError(
                "Neither phase has a step, so nothing would be trained. Raise recipe.head.epochs."
            )
        if self.sampling == "balanced" and name_of(self.recipe.loss) == "weighted":
            raise IrmanetError("sampling=balanced and recipe.loss=weighted would favour rare classes twice.")
        self.input.require_one_picture()
        for key, phase in (("recipe.head.schedule", self.recipe.head), ("recipe.schedule", self.recipe)):
            self._optimisation(phase, _TRIAL_STEPS).check(key)
        if self._fine_tunes(length):
            self._check_lr_scales()

    def _check_lr_scales(self) -> None:
        """Refuse an optimiser or a schedule that works only while all layers have one rate."""
        scales = {"layer_decay": self.recipe.layer_decay, "head.lr_scale": self.recipe.head.lr_scale}
        if not (remedy := " ".join(f"recipe.{key}=1" for key, scale in scales.items() if scale != 1)):
            return
        try:
            self._optimisation(self.recipe, _TRIAL_STEPS).check("recipe.schedule", has_scales=True)
        except IrmanetError as error:
            raise IrmanetError(
                f"{error} Layers with a rate of their own make further parameter groups. "
                f"For only two groups, add {remedy}."
            ) from error

    def check_labels(self, scheme: Scheme, classes: int) -> None:
        check_sampling(self.sampling, scheme)
        check_loss(self.recipe.loss, classes, scheme.is_multilabel)

    def check_mirroring(self, scheme: Scheme, length: Length) -> None:
        if not (scheme.axes and self.mirrors(length)):  # Only an IRMA code says what its mirror image is.
            return
        if not self._sees_images(length):
            raise IrmanetError(
                "recipe.mirror needs training on images. Set recipe.mirror=false, or on frozen features use "
                "model=discriminant."
            )
        if self.augment.flip:
            raise IrmanetError(
                "augment.flip mirrors an image but keeps its IRMA code, which contradicts recipe.mirror. "
                "Set one of them to false."
            )

    def check_augmentation(self, scheme: Scheme, length: Length) -> None:
        if self._sees_images(length):
            mirrors = bool(scheme.axes) and self.mirrors(length)
            self.augment.require_true_labels(self._size, len(self.input.layers), mirrors)

    def check_network(self) -> None:
        size = self._size
        self.model.check(size)
        self.augment.check(size, len(self.input.layers))
        networks, least = AuxiliaryHead.TAPS, AuxiliaryHead.LEAST_SIZE
        name = timm_name_of(self.model.architecture())
        if self.recipe.auxiliary_loss and (name not in networks or size < least):
            raise IrmanetError(
                f"The auxiliary head needs {' or '.join(networks)} at {least} pixels or more. "
                "To train without it, set recipe.auxiliary_loss=0."
            )
        if self.recipe.freeze or self.recipe.lora_rank:
            self._trial_backbone()

    def _trial_backbone(self) -> Backbone:
        """Build the second phase's backbone with random weights, which checks its freezing and LoRA."""
        recipe, network = self.recipe, self.model.model_copy(update={"pretrained": False, "init": None})
        backbone = network.build(self._size, recipe.grid, recipe.centre)
        freeze_first(backbone, recipe.freeze, "recipe.freeze")
        add_lora(backbone, recipe.lora_rank, "recipe.lora_rank")
        return backbone

    def check_module(self, dataset: DataSet, scheme: Scheme, classes: int, length: Length) -> None:
        if self.model.module is None:
            return
        recipe, modules = self.recipe, StageModules(self.model.module)
        on_features = recipe.head.cached and self.trained_stages(length)["head"]
        bases = [Classifier] * self._sees_images(length) + [MLPHead] * on_features
        hint = " To train the head on images, set recipe.head.cached=false." * (Classifier not in bases)
        modules.require_used(bases, hint)
        backbone = self._trial_backbone()
        on_images = modules.replaces(Classifier)
        loss, targets = trial_loss(recipe.loss, classes, scheme.is_multilabel)
        parts = {
            "body": backbone if on_images else nn.Identity(),
            "head": self._head(backbone, classes, scheme).layers,
            "auxiliary": self._auxiliary(backbone, classes) if on_images else None,
            "loss": loss,
            "augmentation": None,
            "val_weights": torch.ones(classes),
        }
        module = self._module(modules, parts, backbone, scheme, classes, False, self._optimisation(recipe, 1))
        shape = (len(self.input.layers), self._size, self._size) if on_images else (backbone.width,)
        modules.check(module, (torch.rand(len(targets), *shape), targets))
        monitored(length, module)

    def fit(self, task: TrainingTask, runner: StageRunner) -> Fitted:
        recipe = self.recipe
        annotator = task.start.annotator if task.start else self._untrained(task)
        backbone, head = annotator.embed, annotator.head.get_submodule("layers")
        assert isinstance(backbone, Backbone)
        assert isinstance(annotator.head, Head)
        modules = StageModules(self.model.module, task.seed, task.start.spare if task.start else None)
        task.seed_weights("auxiliary")
        auxiliary = self._auxiliary(backbone, len(task.classes))
        images = task.cache.rows(annotator.prepare)
        task.seed_weights("augment")
        extras = self.augment.extras()
        augment = self.augment.build(backbone.size, len(self.input.layers), extras)
        balance = 0.0 if self.sampling == "balanced" else recipe.balance
        task.seed_weights("loss")
        loss = task.loss(recipe.label_smoothing, True, balance, recipe.hierarchy, recipe.loss)
        learnt_prior = loss.prior_power if isinstance(loss, ClassLoss | KnownLabels) else 1.0
        task.start_at_prevalence(annotator.head, learnt_prior)
        # Modules that only training needs. The auxiliary head's weights are stored without a prefix.
        spare = nn.ModuleDict(
            dict(auxiliary.named_children() if auxiliary else (), loss=loss, augment=extras)
        )
        range_test = pop_from_spare(modules.other_spare)
        if task.start:
            spare.load_state_dict(modules.other_spare)
        freeze_first(backbone, recipe.freeze, "recipe.freeze")
        weights = tensors_digest(backbone.state_dict())
        key = [task.cache.key(annotator.prepare), backbone.inference_arguments, weights]
        shaped_by = [key, task.labels_key, task.seed, recipe, self.augment, self.sampling]
        features = None
        for name in self._phases(task):
            frozen = name == "head"
            if recipe.lora_rank and not frozen:
                task.seed_weights("lora")
                add_lora(backbone, recipe.lora_rank, "recipe.lora_rank")
            if task.scheme.is_ordered and not frozen and self.model.is_trained:
                fix_statistics(backbone, head)
            # The head alone can train on the frozen backbone's features, which are computed once.
            on_images = not (frozen and recipe.head.cached)
            features = None if on_images else frozen_features(runner, backbone, images, key)
            body, rows = (backbone, images) if features is None else (nn.Identity(), features.numpy())
            changes = {"augment": augment, **recipe.model_dump(include=_MIXING)} if on_images else {}
            batches = task.batches(rows, recipe.batch_size, name, sampling=self.sampling, **changes)
            optimisation = self.first_phase(batches) if frozen else self.second_phase(batches, task.length)
            parts = {
                "body": body,
                "head": head,
                "auxiliary": auxiliary if on_images else None,
                "loss": loss,
                "augmentation": extras,
                "val_weights": task.val_weights(),
            }
            build = partial(self._module, modules, parts, backbone, task.scheme, len(task.classes), frozen)
            if recipe.lr == "auto" and optimisation.lr_key == recipe.lr_key:
                range_test = find_lr(runner, build(optimisation), batches, range_test)
                optimisation = replace(optimisation, lr=range_test.lr)
            module = build(optimisation)
            if optimisation.steps:
                runner.train_stage(Stage(name, [*shaped_by, *modules.key(type(module))]), module, batches)
        merge_lora(backbone)
        prior_power = 0.0 if self.sampling == "balanced" else learnt_prior
        kept = spare.state_dict() | modules.spare() | as_spare(range_test)
        return Fitted(annotator, features, kept, prior_power=prior_power, range_test=range_test)

    def _module(
        self,
        modules: StageModules,
        parts: Mapping[str, nn.Module | Tensor | None],
        backbone: Backbone,
        scheme: Scheme,
        classes: int,
        frozen: bool,
        optimisation: Optimisation,
    ) -> TrainingModule:
        """Build a phase's module: a Classifier for images, or an MLPHead for the backbone's features."""
        recipe = self.recipe
        head = recipe.model_dump(include={"dropout", "batch_norm", "label_smoothing"})
        head |= {"num_classes": classes, "multilabel": scheme.is_multilabel}
        head |= {"loss": recipe.loss} if recipe.loss in get_args(LossName) else {}
        if parts["body"] is not backbone:
            return modules.build(
                MLPHead, parts, optimisation, in_features=backbone.width, hidden=None, **head
            )
        network = recipe.model_dump(include={"grid", "centre", "auxiliary_loss", "freeze"})
        network |= {"backbone": backbone.architecture, "size": backbone.size, "freeze_backbone": frozen}
        if not frozen:
            network |= recipe.model_dump(include={"layer_decay", "lora_rank"})
            network |= {"head_lr_scale": recipe.head.lr_scale}
        return modules.build(
            Classifier, parts, optimisation, pretrained=self.model.pretrained, **network, **head
        )

    def first_phase(self, batches: RadiographDataModule) -> Optimisation:
        head = self.recipe.head
        steps = max(head.steps, head.epochs * batches.steps_per_epoch)
        return self._optimisation(head, steps, self._decay_every(batches))

    def second_phase(self, batches: RadiographDataModule, length: Length) -> Optimisation:
        optimisation = self._optimisation(self.recipe, length.steps(batches), self._decay_every(batches))
        return replace(optimisation, patience=length.patience, keep=length.keep, ema=self.recipe.ema)

    def _decay_every(self, batches: RadiographDataModule) -> int:
        return max(1, _EPOCHS_PER_DECAY * len(batches.train) // (self.recipe.batch_size * batches.accumulate))

    def _optimisation(self, phase: HeadPhase | Recipe, steps: int, decay_every: int = 1) -> Optimisation:
        arguments = arguments_of(self.recipe.optimiser) if phase is self.recipe else {}
        return Optimisation(
            lr=arguments.get("lr", FIRST_RATE if phase.lr == "auto" else phase.lr),
            steps=steps,
            weight_decay=self.recipe.weight_decay,
            optimiser=self.recipe.optimiser,
            schedule=phase.schedule,
            decay_every=decay_every,
            lr_key="recipe.optimiser.lr" if "lr" in arguments else phase.lr_key,
        )

    def _phases(self, task: TrainingTask) -> Iterator[str]:
        if not task.start:  # A run that is extended has a trained head.
            yield "head"
        if self._fine_tunes(task.length):
            yield "finetune"

    def _fine_tunes(self, length: Length) -> bool:
        return not self.recipe.head_only and bool(length.max_steps or length.max_epochs)

    def _sees_images(self, length: Length) -> bool:
        return self._fine_tunes(length) or not self.recipe.head.cached

    @property
    def _size(self) -> int:
        return self.input.size or self.model.native_size()

    def _untrained(self, task: TrainingTask) -> Annotator:
        recipe, size = self.recipe, self._size
        side = self.input.side_for_crops(size, min(recipe.centre, (1 - self.augment.crop) ** 0.5))
        prepare = square_input(self.input, side)
        task.seed_weights(BACKBONE_SEED)
        backbone = self.model.build(size, recipe.grid, recipe.centre)
        return task.annotator(prepare, backbone, self._head(backbone, len(task.classes), task.scheme))

    def _head(self, backbone: Backbone, classes: int, scheme: Scheme) -> LinearHead:
        recipe = self.recipe
        return LinearHead(backbone.width, classes, recipe.dropout, recipe.batch_norm, scheme.is_multilabel)

    def _auxiliary(self, backbone: Backbone, classes: int) -> AuxiliaryHead | None:
        weight = self.recipe.auxiliary_loss
        return AuxiliaryHead(timm_name_of(backbone.architecture), classes, weight) if weight else None
