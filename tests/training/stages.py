"""One stage on a few synthetic vectors, trained as a run would train it."""

from functools import partial

import numpy as np
import torch
from torch import nn

from irmanet.core.signals import stop_request
from irmanet.models.backbone import Backbone
from irmanet.runs.folder import Run
from irmanet.runs.layout import File
from irmanet.training.classifier import Classifier
from irmanet.training.curves import read_curves
from irmanet.training.datamodule import RadiographDataModule
from irmanet.training.modules import MLPHead
from irmanet.training.optimisation import Optimisation
from irmanet.training.settings import TrainerSettings
from irmanet.training.stage_modules import StageModules
from irmanet.training.stages import Stage, StageRunner

STEPS_PER_EPOCH = 4
CLASSES = np.arange(64) % 2
ROWS = (np.random.default_rng(0).normal(size=(64, 8)) + 0.5 * CLASSES[:, None]).astype(np.float32)
TRAIN, VAL = np.arange(32), np.arange(32, 64)


def classifier(body, head, loss, optimisation, auxiliary=None):
    """A stage's module of two classes, around these parts."""
    parts = {"body": body, "head": head, "auxiliary": auxiliary, "loss": loss, "val_weights": torch.ones(2)}
    build = partial(StageModules(None).build, parts=parts, optimisation=optimisation, num_classes=2)
    if isinstance(body, Backbone):
        return build(Classifier, backbone=body.architecture)
    return build(MLPHead, in_features=8, encoder=None)


def train_stage(folder, body=None, *, lr=0.02, epochs=8, rows=ROWS, targets=CLASSES, val=VAL, **options):
    """Return the trained module. ``options`` are the trainer's settings, ``loss``, ``schedule``, ``ema``."""
    torch.manual_seed(0)
    head = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
    loss = options.pop("loss", nn.CrossEntropyLoss())
    recipe = {name: options.pop(name) for name in options.keys() & {"schedule", "ema"}}
    hardware = {"accelerator": "cpu", "devices": 1, "precision": "32-true", "compile": None}
    settings = TrainerSettings(
        **hardware | options, max_epochs=epochs, gradient_clip_val=None, checkpoint_seconds=120
    )
    steps = epochs * STEPS_PER_EPOCH
    optimisation = Optimisation(lr, steps, patience=settings.patience, keep=settings.keep, **recipe)
    module = classifier(body or nn.Identity(), head, loss, optimisation)
    batches = RadiographDataModule.for_stage(rows, targets, TRAIN, val, batch_size=8, seed=0)
    with stop_request.listening():
        runner = StageRunner(Run(folder).stage_paths, folder / "cache", settings, publish_nothing)
        runner.train_stage(Stage("stage", 0), module, batches)
    return module


def publish_nothing():
    """A function that DDP can pickle."""


def curve(folder, name="val_loss"):
    points = sorted(read_curves(Run(folder).path / File.CURVES), key=lambda point: point.step)
    return [point.value for point in points if point.name == f"stage/{name}"]


@torch.no_grad()
def validation_loss(module, rows=ROWS):
    """In float32, as a saved model computes."""
    logits = module.eval().head(module.body(torch.from_numpy(rows[VAL])))
    return nn.functional.cross_entropy(logits, torch.from_numpy(CLASSES[VAL])).item()


def callback(kind, **arguments):
    return {"_target_": f"{kind.__module__}.{kind.__name__}", **arguments}
