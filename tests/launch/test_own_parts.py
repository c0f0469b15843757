"""A user's project with parts of its own, through the real commands."""

import json
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
import yaml

import irmanet as package
from irmanet import Annotator
from irmanet.core.plugins import sources
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composing import compose_launch
from irmanet.runs.folder import RunFolder
from irmanet.runs.mlflow.privacy import Redaction
from irmanet.runs.serving import _load_pyfunc
from tests.harness import AUTOENCODER, NETWORK, assert_same_result, curves_of

PARTS = """
import os, random, signal
from pathlib import Path
import numpy as np
import torch
from pytorch_lightning import Callback
from torch import nn
from torch.nn import Linear
from lab.helpers import scaled

class Net(nn.Module):
    def __init__(self, width=4, output="map", pretrained=False):
        super().__init__()
        assert not (pretrained and os.environ.get("LAB_OFFLINE"))
        self.conv, self.output = nn.Conv2d(3, width, 4, 4), output
        self.tied = self.conv
        self.gain = nn.Parameter(torch.ones(()), requires_grad=False)
    def forward(self, images):
        maps = scaled(self.conv(images)).relu() * self.gain
        wrong = {"tokens": maps.flatten(2), "two": (maps, maps)}
        return {"map": maps, "vector": maps.view(len(maps), -1), **wrong}[self.output]

class Loss(nn.Module):
    def __init__(self, counts, output="scalar"):
        super().__init__()
        self.output, self.shift = output, nn.Parameter(torch.randn(len(counts)))
        self.register_buffer("calls", torch.zeros(()))
    def forward(self, logits, classes):
        self.calls += 1
        shifted = logits + self.shift / self.calls.clone()
        each = nn.functional.cross_entropy(shifted, classes, reduction="none")
        return {"scalar": each.mean(), "logits": logits, "detached": each.detach()}[self.output]

class Drift(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))
    def forward(self, images):
        self.level += (random.random() + np.random.rand()) / 100
        return images + self.level

class Diary(Callback):
    "Notes the hooks, and with LAB_STOP asks to stop after every batch."
    def __init__(self):
        self.hooks = []
    def on_train_epoch_start(self, trainer, module):
        self.hooks.append(f"epoch {trainer.current_epoch}")
    def on_train_batch_end(self, trainer, module, *_):
        self.hooks.append(f"step {trainer.global_step}")
        if module.stage == "finetune" and os.environ.get("LAB_STOP"):
            signal.raise_signal(signal.SIGTERM)
    def on_validation_end(self, trainer, module):
        self.hooks.append("validated")
    def on_train_epoch_end(self, trainer, module):
        self.hooks.append("epoch ended")
    def on_train_end(self, trainer, module):
        Path(trainer.default_root_dir).with_name("diary").write_text(str(self.hooks))
    def state_dict(self):
        return {"hooks": self.hooks}
    def load_state_dict(self, state):
        self.hooks = state["hooks"]

class Hoarder(Callback):
    def state_dict(self):
        return {"values": np.zeros(2)}
"""
TIMM = (*NETWORK[:5], "recipe.batch_size=7", "recipe.head.epochs=1", "recipe.head.steps=0", NETWORK[-1])
OWN = (*TIMM[:2], *TIMM[4:], "model.backbone._target_=lab.parts.Net", "trainer.max_epochs=2")
DIARY = "trainer.callbacks.diary._target_=lab.parts.Diary"


def forget():
    sources._read.clear()
    for name in [name for name in sys.modules if name.partition(".")[0] in ("lab", "stranger")]:
        del sys.modules[name]


@pytest.fixture
def lab(work, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(work / "state"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (folder := work / "lab").mkdir()
    (folder / "__init__.py").touch()
    (folder / "parts.py").write_text(PARTS)
    (folder / "helpers.py").write_text("def scaled(maps):\n    return maps * 2\n")
    (work / "stranger.py").write_text("open('ran', 'w').close()\nfrom torch.nn import Identity as Net")
    yield folder
    forget()


def stopped(irmanet, *command):
    with pytest.raises(SystemExit, match="143"):
        irmanet(*command)


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


def test_each_wrong_part_gets_one_message_before_anything_runs(lab, work, irmanet):
    net, loss = "_target_:lab.parts.Net", "_target_:lab.parts.Loss"
    callback = "trainer.callbacks.a={_target_:pytorch_lightning.callbacks."
    places = ["model.backbone", "recipe.loss", "recipe.optimiser", "recipe.schedule", "recipe.head.schedule"]
    places += ["trainer.callbacks.a", "trainer.loggers.a", "trainer.profiler"]
    mistakes = {
        f"{key}={{_target_:os.system,command:touch ran}}": f"{key}: os.system is no class" for key in places
    }
    mistakes |= {
        "augment.extra=[{_target_:os.system,command:touch ran}]": "augment.extra.0: os.system is no class",
        "recipe.loss._target_=torch.optim.SGD": "no subclass of torch.nn",
        "recipe.loss=focall": "none of cross_entropy, focal, weighted",
        "recipe.loss=stranger.Net": "a class is given as a mapping",
        "model.backbone._target_=lab.parts.Nett": "Did you mean lab.parts.Net?",
        f"model.backbone={{{net},widht:3}}": "unexpected keyword argument 'widht'",
        f"model.backbone={{{net},output:tokens}}": "returned shape (2, 4, 144) for 2 images",
        f"model.backbone={{{net},output:two}}": "returned a tuple",
        f"recipe.loss={{{loss},output:logits}}": "A loss returns a scalar",
        f"recipe.loss={{{loss},output:detached}}": "without a gradient",
        "recipe.loss._target_=torch.nn.MSELoss": "failed on logits",
        "augment.extra=[{_target_:torch.nn.Flatten}]": "An augmentation returns",
        "recipe.optimiser={_target_:sgd,momentum:-1}": "Invalid momentum",
        "recipe.schedule._target_=torch.optim.lr_scheduler.ReduceLROnPlateau": "needs a metric",
        "trainer.callbacks.a._target_=lab.parts.Hoarder": "no checkpoint can hold",
        f"{callback}LearningRateMonitor}}": "needs a logger",
        f"{callback}EarlyStopping,monitor:val/loss}}": "monitor=val/loss is none of val_loss",
        f"{callback}StochasticWeightAveraging,swa_lrs:0.1}}": "would never average",
        "trainer.callbacks.a._target_=lightning.pytorch.callbacks.Timer": "pytorch_lightning",
        "trainer.strategy=ddp": "trainer.strategy cannot be set: trainer.devices chooses",
        "trainer.deterministic=maybe": "trainer.deterministic=maybe",
        "trainer.val_check_interval=99": "more than an epoch's",
    }
    for override, message in mistakes.items():
        base = OWN[:-2] if override.startswith("model.backbone") else TIMM
        told = irmanet("train", *base, override, expect=1).err
        assert (message in told, "Traceback" in told) == (True, False), told
    assert (
        "needs validation" in irmanet("train", *TIMM, "trainer.keep=best", "split.validation=0", expect=1).err
    )
    assert not (work / "ran").exists()
    assert not (work / "outputs/runs").exists()


STATEFUL = (
    "recipe.loss._target_=lab.parts.Loss",
    "augment.extra=[{_target_:lab.parts.Drift},{_target_:kornia.augmentation.RandomErasing}]",
    "recipe.optimiser=sgd",
    "recipe.schedule={_target_:torch.optim.lr_scheduler.StepLR,step_size:2}",
)


@pytest.mark.parametrize(
    "overrides",
    [
        (*STATEFUL, "trainer.accumulate_grad_batches=2"),
        ("trainer.val_check_interval=2", "trainer.keep=best", "trainer.patience=2", "recipe.lr=0.3"),
    ],
    ids=["accumulating", "stopping early"],
)
def test_stopping_at_every_step_changes_no_weight_and_no_hook(lab, work, irmanet, monkeypatch, overrides):
    command = ("train", *OWN, DIARY, *overrides)
    irmanet(*command, "hydra.run.dir=whole")
    diary = (work / "whole/diary").read_text()
    assert diary.split("epoch ended")[0].count("step") == 5  # No multiple of 2.
    monkeypatch.setenv("LAB_STOP", "1")
    stopped(irmanet, *command, "hydra.run.dir=stopped")
    steps = [0]
    while (step := torch.load("stopped/checkpoints/last.ckpt", weights_only=True)["global_step"]) < 5:
        assert step == steps[-1] + 1
        steps.append(step)
        stopped(irmanet, "resume", "stopped")
    monkeypatch.delenv("LAB_STOP")
    irmanet("resume", "stopped")
    assert (work / "stopped/diary").read_text() == diary
    assert_same_result(work / "stopped", work / "whole")


def test_an_edit_is_never_met_with_old_results(lab, work, irmanet, monkeypatch):
    frozen = (
        "data.images=48",
        "model=discriminant",
        "model.backbone._target_=lab.parts.Net",
        "input.size=48",
    )
    sweep = ("train", "-m", *frozen, "seed=0,1", "hydra.sweep.dir=sweep")
    irmanet(*sweep)
    features = set(work.glob("outputs/cache/stages*/features-*.safetensors"))
    monkeypatch.setenv("LAB_STOP", "1")
    stopped(irmanet, "train", *OWN, DIARY, "hydra.run.dir=stopped")
    monkeypatch.delenv("LAB_STOP")
    features_before = set(work.glob("outputs/cache/stages*/features-*.safetensors"))

    edit(lab / "helpers.py", "* 2", "+ 1")
    assert "sources.lab.helpers is" in irmanet(*sweep, expect=1).err
    assert "lab.helpers, which model.backbone uses" in irmanet("resume", "stopped", expect=1).err
    with pytest.raises(IrmanetError, match=r"lab\.helpers has been edited"):
        Annotator.load("sweep/seed=0", trust=["lab"])
    irmanet("train", *frozen, "hydra.run.dir=edited")
    added = set(work.glob("outputs/cache/stages*/features-*.safetensors")) - features_before
    assert len(added) == len(features) / 2 > 0

    edit(lab / "helpers.py", "+ 1", "* 2")
    irmanet("resume", "stopped")
    edit(lab / "helpers.py", "* 2", "* 2  # Computes the same.")
    sources.forget_edited()
    assert Annotator.load("sweep/seed=0", trust=["lab"]).classes


def test_an_edited_augmentation_or_callback_gets_its_own_cache_entries(lab, work, irmanet):
    (lab / "hooks.py").write_text("from pytorch_lightning import Callback\nclass Hook(Callback): ...\n")
    own = ("augment.extra=[{_target_:lab.parts.Drift}]", "trainer.callbacks.a._target_=lab.hooks.Hook")
    counts = []
    for file in ("__init__.py", "hooks.py", "parts.py"):
        (lab / file).write_text((lab / file).read_text() + "\nEDITED = 1\n")
        irmanet("train", *AUTOENCODER, "trainer.max_epochs=1", "model.augmented_copies=1", *own)
        counts.append(
            [len(list(work.glob(f"outputs/cache/{own}"))) for own in ("in*/*.npy", "st*/*.safetensors")]
        )
    assert counts == [[2, 1], [2, 2], [3, 3]]


def test_a_model_runs_only_the_code_that_is_trusted(lab, work, irmanet, monkeypatch, demo_table):
    result = package.train(*OWN, "model.backbone.output=vector", *STATEFUL[:2], "hydra.run.dir=run")
    assert result.annotator.embed.network.gain == 1
    monkeypatch.setenv("LAB_OFFLINE", "1")
    irmanet("resume", "run", "trainer.max_epochs=3")
    forget()
    image = next(demo_table.parent.rglob("*.png"))
    commands = [
        ("predict", "run", image),
        ("search", "run", image),
        ("index", "run", image, "--out", "index"),
        ("evaluate", "run", demo_table, "--out", "scores"),
        ("ensemble", "run", "run,max_epochs=3", "--out", "both"),
    ]
    for command in [*commands, ("export", "run", "--out", "model.onnx")]:
        assert "add --trust lab; in Python, trust=['lab']" in irmanet(*command, expect=1).err
    with pytest.raises(IrmanetError, match="IRMANET_TRUST=lab"):
        _load_pyfunc("run/model")
    assert "lab" not in sys.modules
    for command in commands:
        irmanet(*command, "--trust", "lab")
    assert "--trust lab" in irmanet("predict", "both", image, expect=1).err
    monkeypatch.setenv("IRMANET_TRUST", "lab")
    _load_pyfunc("run/model")

    description = json.loads(Path("run/model/annotator.json").read_text())
    nested = {"_target_": "lab.parts.Net", "width": [{"_target_": "stranger.Net"}]}
    paths = ["stranger.Net", "lab.parts.torch.nn.Identity", "lab.parts.os.system", "lab.parts.Linear"]
    shutil.copytree("run/model", "forged")
    for spec in [nested, *({"_target_": path} for path in paths)]:
        description["embed"]["arguments"]["architecture"]["module"] = spec
        Path("forged/annotator.json").write_text(json.dumps(description))
        with pytest.raises(IrmanetError, match=r"code of stranger|cannot be imported|from another package"):
            Annotator.load("forged", trust=["lab"])
    assert not (work / "ran").exists()


def test_lightnings_flags_and_loggers_reach_the_trainer_and_stay_in_their_job(lab, work, irmanet):
    flags = ["trainer.overfit_batches=2", "trainer.deterministic=true", "trainer.num_sanity_val_steps=1"]
    flags += ["trainer.check_val_every_n_epoch=2", "trainer.profiler={_target_:simple,filename:times}"]
    logger = "trainer.loggers.csv._target_=pytorch_lightning.loggers.CSVLogger"
    irmanet("train", *TIMM, *flags, logger, "recipe.loss=focal", "trainer.max_epochs=4", "hydra.run.dir=run")
    steps = {name: [] for name in ("finetune/train_loss", "finetune/val_loss")}
    for name, step in curves_of(work / "run"):
        steps.get(name, []).append(step)
    assert list(steps.values()) == [[2, 4, 6, 8], [4, 8]]
    logs = work / "run/logs/finetune/version_0"
    assert "val_loss" in (logs / "metrics.csv").read_text()
    assert "run_training_batch" in next(logs.glob("*times.txt")).read_text()
    assert not torch.are_deterministic_algorithms_enabled()


def test_patience_stops_fine_tuning_and_the_best_epoch_is_kept(work, irmanet):
    unsteady = ("train", *TIMM, "recipe.schedule=constant", "recipe.lr=0.05", "recipe.loss=weighted")
    irmanet(
        *unsteady, "trainer.max_epochs=40", "trainer.patience=2", "trainer.keep=best", "hydra.run.dir=best"
    )
    losses = [value for (name, _), value in curves_of(work / "best").items() if name == "finetune/val_loss"]
    best = losses.index(min(losses)) + 1
    assert len(losses) == best + 2 < 40
    irmanet(*unsteady, f"trainer.max_epochs={best}", "hydra.run.dir=short")
    assert Annotator.load("best").fingerprint() == Annotator.load("short").fingerprint()


def test_a_server_learns_no_text_that_a_users_part_gets(work):
    logger = "trainer.loggers.a={_target_:pytorch_lightning.loggers.CSVLogger,name:secret,version:3}"
    (job,) = compose_launch(["model.name=local-dir:secret", logger], multirun=False).jobs
    sent = Redaction(RunFolder(work), job.config).settings()
    assert "secret" not in yaml.safe_dump(sent) + job.name
    assert sent["trainer"]["loggers"]["a"]["version"] == 3


CELL = """
from torch import nn
from lab import helpers
WEIGHT = 1
class Focal(nn.Module):
    def forward(self, logits, classes):
        return WEIGHT * helpers.scaled(nn.functional.cross_entropy(logits, classes))
"""


@pytest.mark.parametrize("file", [None, "script.py"], ids=["notebook", "script"])
def test_a_class_of_the_caller_trains_and_its_changes_are_noticed(lab, work, irmanet, monkeypatch, file):
    monkeypatch.syspath_prepend(work)
    monkeypatch.setitem(sys.modules, "__main__", caller := ModuleType("__main__"))
    if file:
        (work / file).write_text(CELL)
        caller.__file__ = str(work / file)
    exec(CELL, vars(caller))
    command = (*TIMM, "trainer.max_epochs=1", "recipe.loss._target_=__main__.Focal", "hydra.run.dir=run")
    assert package.train(*command).metrics == package.train(*command).metrics
    if not file:
        caller.WEIGHT = 2
        with pytest.raises(IrmanetError, match=r"sources\.__main__\.Focal is"):
            package.train(*command)
    edit(lab / "helpers.py", "* 2", "* 3")
    with pytest.raises(IrmanetError, match=r"sources\.lab\.helpers is"):
        package.train(*command)
    del caller.Focal
    assert "name my_parts.Focal" in irmanet("resume", "run", "trainer.max_epochs=2", expect=1).err
