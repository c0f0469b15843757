"""A user's project with its own networks, losses, augmentations and callbacks, through the real commands."""

import json
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import torch
import yaml

import irmanet as package
from irmanet import Annotator
from irmanet.core.plugins import sources
from irmanet.core.plugins.instantiate import importing_from
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composing import compose_launch
from irmanet.runs.folder import Run
from irmanet.runs.mlflow.privacy import Redaction
from irmanet.runs.serving import _load_pyfunc
from tests.harness import AUTOENCODER, NETWORK, assert_same_result, curves_of, state_of
from tests.launch.checking import check, composed
from tests.launch.stopping import saved_step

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
BACKBONE = "model.backbone._target_=lab.parts.Net"
LAB_NET = (*TIMM[:2], *TIMM[4:], BACKBONE, "trainer.max_epochs=2")
DIARY = "trainer.callbacks.diary._target_=lab.parts.Diary"
STATEFUL = (
    "recipe.loss._target_=lab.parts.Loss",
    "augment.extra=[{_target_:lab.parts.Drift},{_target_:kornia.augmentation.RandomErasing}]",
    "recipe.optimiser=sgd",
    "recipe.schedule={_target_:torch.optim.lr_scheduler.StepLR,step_size:2}",
)


@contextmanager
def project_in(folder):
    """Write the package ``lab``, and a module ``stranger`` that leaves the file ``ran`` when imported."""
    (lab := folder / "lab").mkdir()
    (lab / "__init__.py").touch()
    (lab / "parts.py").write_text(PARTS)
    (lab / "helpers.py").write_text("def scaled(maps):\n    return maps * 2\n")
    (folder / "stranger.py").write_text("open('ran', 'w').close()\nfrom torch.nn import Identity as Net")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        patch.setattr(sys, "dont_write_bytecode", True)
        try:
            yield lab
        finally:
            sources._read.clear()
            for name in [name for name in sys.modules if name.partition(".")[0] in ("lab", "stranger")]:
                del sys.modules[name]


@pytest.fixture
def lab(work):
    with project_in(work) as folder:
        yield folder


@pytest.fixture(scope="module")
def lab_project(shared, warm, irmanet):
    """A project with a run of the lab's network, and that run trained further without a download."""

    def train(folder):
        with project_in(warm(folder)), pytest.MonkeyPatch.context() as patch:
            irmanet("train", *LAB_NET, "model.backbone.output=vector", *STATEFUL[:2], "hydra.run.dir=run")
            patch.setenv("LAB_OFFLINE", "1")
            irmanet("resume", "run", "trainer.max_epochs=3")

    return shared("lab", train)


@pytest.fixture
def lab_runs(lab_project, lab, monkeypatch):
    """Those two runs in the working folder, where ``lab`` is not imported yet and cannot download."""
    for name in ("run", "run,max_epochs=3"):
        shutil.copytree(lab_project / name, name)
    monkeypatch.setenv("LAB_OFFLINE", "1")


def stopped(irmanet, *command):
    """Run a command that the callback ``Diary`` stops after one batch of fine-tuning."""
    with mock.patch.dict(os.environ, LAB_STOP="1"), pytest.raises(SystemExit, match="143"):
        irmanet(*command)


def curve(run, metric):
    """A metric of fine-tuning, by step."""
    return {step: value for (name, step), value in curves_of(run).items() if name == f"finetune/{metric}"}


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture(scope="module")
def refusal():
    """The message for a job with a plugin, or another value, that is given in YAML."""
    timm, without_name = composed(*TIMM), composed(*LAB_NET[:-2])

    def message(key, value):
        config = without_name if key == "model.backbone" else timm
        with importing_from([Path.cwd()]), pytest.raises(IrmanetError) as refused:
            check(config, {key: yaml.safe_load(value)})
        return str(refused.value)

    return message


@pytest.mark.parametrize(
    "key",
    [
        *("model.backbone", "recipe.loss", "recipe.optimiser", "recipe.schedule", "recipe.head.schedule"),
        *("trainer.callbacks.a", "trainer.loggers.a", "trainer.profiler", "augment.extra.0"),
    ],
)
def test_a_function_is_no_plugin_and_is_never_called(work, refusal, key):
    call = "{_target_: os.system, command: touch ran}"
    message = refusal("augment.extra", f"[{call}]") if key == "augment.extra.0" else refusal(key, call)
    assert f"{key}: os.system is no class" in message
    assert not (work / "ran").exists()


CALLBACK, LIGHTNING = "trainer.callbacks.a", "_target_: pytorch_lightning.callbacks"
MISTAKES = {
    "no subclass of torch.nn": ("recipe.loss", "_target_: torch.optim.SGD"),
    "none of cross_entropy, focal, weighted": ("recipe.loss", "focall"),
    "a class is given as a mapping": ("recipe.loss", "stranger.Net"),
    "Did you mean lab.parts.Net?": ("model.backbone", "_target_: lab.parts.Nett"),
    "unexpected keyword argument 'widht'": ("model.backbone", "{_target_: lab.parts.Net, widht: 3}"),
    "returned shape (2, 4, 144) for 2 images": (
        "model.backbone",
        "{_target_: lab.parts.Net, output: tokens}",
    ),
    "returned a tuple": ("model.backbone", "{_target_: lab.parts.Net, output: two}"),
    "A loss returns a scalar": ("recipe.loss", "{_target_: lab.parts.Loss, output: logits}"),
    "without a gradient": ("recipe.loss", "{_target_: lab.parts.Loss, output: detached}"),
    "failed on logits": ("recipe.loss", "_target_: torch.nn.MSELoss"),
    "An augmentation returns": ("augment.extra", "[_target_: torch.nn.Flatten]"),
    "Invalid momentum": ("recipe.optimiser", "{_target_: sgd, momentum: -1}"),
    "needs a metric": ("recipe.schedule", "_target_: torch.optim.lr_scheduler.ReduceLROnPlateau"),
    "no checkpoint can hold": (CALLBACK, "_target_: lab.parts.Hoarder"),
    "needs a logger": (CALLBACK, f"{LIGHTNING}.LearningRateMonitor"),
    "monitor=val/loss is none of val_loss": (CALLBACK, f"{{{LIGHTNING}.EarlyStopping, monitor: val/loss}}"),
    "would never average": (CALLBACK, f"{{{LIGHTNING}.StochasticWeightAveraging, swa_lrs: 0.1}}"),
    "pytorch_lightning": (CALLBACK, "_target_: lightning.pytorch.callbacks.Timer"),
    "trainer.deterministic=maybe": ("trainer.deterministic", "maybe"),
    "more than an epoch's": ("trainer.val_check_interval", "99"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_plugin_or_flag_is_refused_with_its_cause(lab, work, refusal, message):
    assert message in refusal(*MISTAKES[message])
    assert not (work / "ran").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["recipe.loss={_target_:lab.parts.Loss,output:logits}"], "A loss returns a scalar"),
        (["trainer.strategy=ddp"], "trainer.strategy cannot be set: trainer.devices chooses"),
        (["trainer.keep=best", "split.validation=0"], "needs validation"),
    ],
)
def test_a_refusal_is_one_message_before_any_run_is_made(lab, work, irmanet, overrides, message):
    printed = irmanet("train", *TIMM, *overrides, expect=1).err
    assert message in printed
    assert "Traceback" not in printed
    assert not (work / "outputs/runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        (*STATEFUL, "trainer.accumulate_grad_batches=2"),
        ("trainer.val_check_interval=2", "trainer.keep=best", "trainer.patience=2", "recipe.lr=0.3"),
    ],
    ids=["accumulating", "stopping early"],
)
def test_stopping_at_every_step_changes_no_weight_and_no_hook(lab, work, irmanet, overrides):
    command = ("train", *LAB_NET, DIARY, *overrides)
    irmanet(*command, "hydra.run.dir=whole")
    diary = (work / "whole/diary").read_text()
    assert diary.split("epoch ended")[0].count("step") == 5  # No multiple of 2.
    command = (*command, "hydra.run.dir=stopped")
    for step in range(1, 6):
        stopped(irmanet, *command)
        assert saved_step("stopped") == ("finetune", step)
        command = ("resume", "stopped")
    irmanet(*command)
    assert (work / "stopped/diary").read_text() == diary
    assert_same_result(work / "stopped", work / "whole")


@pytest.mark.slow
def test_an_edited_backbone_reuses_neither_a_sweep_nor_its_features(lab, work, irmanet):
    frozen = ("train", "-m", "data.images=48", "model=discriminant", BACKBONE, "input.size=48")
    features = "outputs/cache/stages*/features-*.safetensors"
    irmanet(*frozen, "hydra.sweep.dir=sweep")
    before = len(list(work.glob(features)))
    edit(lab / "helpers.py", "* 2", "+ 1")
    assert "sources.lab.helpers was" in irmanet(*frozen, "hydra.sweep.dir=sweep", expect=1).err
    irmanet(*frozen, "hydra.sweep.dir=edited")
    assert len(list(work.glob(features))) == 2 * before > 0


def test_a_run_resumes_only_once_an_edit_is_reverted(lab, irmanet):
    stopped(irmanet, "train", *LAB_NET, DIARY, "hydra.run.dir=run")
    edit(lab / "helpers.py", "* 2", "+ 1")
    assert "lab.helpers, which model.backbone uses" in irmanet("resume", "run", expect=1).err
    edit(lab / "helpers.py", "+ 1", "* 2")
    stopped(irmanet, "resume", "run")
    assert saved_step("run") == ("finetune", 2)


def test_a_model_does_not_load_with_edited_code(lab, lab_runs):
    edit(lab / "helpers.py", "* 2", "+ 1")
    with pytest.raises(IrmanetError, match=r"lab\.helpers has been edited"):
        Annotator.load("run", trust=["lab"])


def test_a_comment_is_no_edit(lab, lab_runs):
    edit(lab / "helpers.py", "* 2", "* 2  # Computes the same.")
    assert Annotator.load("run", trust=["lab"]).classes


def test_an_edited_augmentation_or_callback_gets_new_cache_entries(lab, work, irmanet):
    (lab / "hooks.py").write_text("from pytorch_lightning import Callback\nclass Hook(Callback): ...\n")
    plugins = ("augment.extra=[{_target_:lab.parts.Drift}]", "trainer.callbacks.a._target_=lab.hooks.Hook")
    counts = []
    for file in ("__init__.py", "hooks.py", "parts.py"):
        (lab / file).write_text((lab / file).read_text() + "\nEDITED = 1\n")
        irmanet("train", *AUTOENCODER, "trainer.max_epochs=1", "model.augmented_copies=1", *plugins)
        counts.append(
            [len(list(work.glob(f"outputs/cache/{kind}"))) for kind in ("in*/*.npy", "st*/*.safetensors")]
        )
    assert counts == [[2, 1], [2, 2], [3, 3]]


def test_a_run_is_extended_without_pretrained_weights(lab_project):
    assert state_of(lab_project / "run,max_epochs=3")["status"] == "FINISHED"


def test_a_frozen_parameter_stays_frozen(lab_runs):
    assert Annotator.load("run", trust=["lab"]).embed.network.gain == 1


@pytest.fixture
def commands(demo_table):
    """Each command that loads the model ``run``."""
    image = next(demo_table.parent.rglob("*.png"))
    return {
        "predict": ("predict", "run", image),
        "search": ("search", "run", image),
        "index": ("index", "run", image, "--out", "index"),
        "evaluate": ("evaluate", "run", demo_table, "--out", "scores"),
        "ensemble": ("ensemble", "run", "run,max_epochs=3", "--out", "both"),
        "export": ("export", "run", "--out", "model.onnx"),
    }


@pytest.mark.parametrize("name", ["predict", "search", "index", "evaluate", "ensemble", "export"])
def test_a_command_imports_no_code_that_is_not_trusted(lab_runs, irmanet, commands, name):
    assert "add --trust lab; in Python, trust=['lab']" in irmanet(*commands[name], expect=1).err
    assert "lab" not in sys.modules


@pytest.mark.parametrize("name", ["predict", "search", "index", "evaluate"])
def test_a_command_runs_trusted_code(lab_runs, irmanet, commands, name):
    irmanet(*commands[name], "--trust", "lab")
    assert "lab.parts" in sys.modules


def test_an_ensemble_needs_the_trust_that_its_members_need(lab_runs, irmanet, commands):
    irmanet(*commands["ensemble"], "--trust", "lab")
    assert "--trust lab" in irmanet("predict", "both", commands["predict"][-1], expect=1).err


def test_a_served_model_takes_its_trust_from_the_environment(lab_runs, monkeypatch):
    with pytest.raises(IrmanetError, match="IRMANET_TRUST=lab"):
        _load_pyfunc("run/model")
    assert "lab" not in sys.modules
    monkeypatch.setenv("IRMANET_TRUST", "lab")
    assert _load_pyfunc("run/model")


@pytest.mark.parametrize(
    "spec",
    [
        {"_target_": "lab.parts.Net", "width": [{"_target_": "stranger.Net"}]},
        {"_target_": "stranger.Net"},
        {"_target_": "lab.parts.torch.nn.Identity"},
        {"_target_": "lab.parts.os.system"},
        {"_target_": "lab.parts.Linear"},
    ],
    ids=lambda spec: spec["_target_"],
)
def test_trust_in_a_package_reaches_no_other_code(lab_runs, work, spec):
    file = work / "run/model/annotator.json"
    description = json.loads(file.read_text())
    description["embed"]["arguments"]["architecture"]["module"] = spec
    file.write_text(json.dumps(description))
    with pytest.raises(IrmanetError, match=r"code of stranger|cannot be imported|from another package"):
        Annotator.load(file.parent, trust=["lab"])
    assert not (work / "ran").exists()


def test_the_result_of_train_loads_the_plugins_that_the_caller_named(lab):
    short = (*LAB_NET[:-1], "recipe.head_only=true")
    assert type(package.train(*short).annotator.embed.network).__module__ == "lab.parts"


def test_lightnings_flags_and_loggers_reach_the_trainer_and_stay_in_their_job(work, irmanet):
    flags = ["trainer.overfit_batches=2", "trainer.deterministic=true", "trainer.num_sanity_val_steps=1"]
    flags += ["trainer.check_val_every_n_epoch=2", "trainer.profiler={_target_:simple,filename:times}"]
    logger = "trainer.loggers.csv._target_=pytorch_lightning.loggers.CSVLogger"
    irmanet("train", *TIMM, *flags, logger, "recipe.loss=focal", "trainer.max_epochs=4", "hydra.run.dir=run")
    assert list(curve(work / "run", "train_loss")) == [2, 4, 6, 8]
    assert list(curve(work / "run", "val_loss")) == [4, 8]
    logs = work / "run/logs/finetune/version_0"
    assert "val_loss" in (logs / "metrics.csv").read_text()
    assert "run_training_batch" in next(logs.glob("*times.txt")).read_text()
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
def test_patience_stops_fine_tuning_and_the_best_epoch_is_kept(work, irmanet):
    unsteady = ("train", *TIMM, "recipe.schedule=constant", "recipe.lr=0.01", "recipe.loss=weighted")
    unsteady += ("trainer.limit_train_batches=2",)
    irmanet(
        *unsteady, "trainer.max_epochs=40", "trainer.patience=2", "trainer.keep=best", "hydra.run.dir=best"
    )
    losses = list(curve(work / "best", "val_loss").values())
    best = losses.index(min(losses)) + 1
    assert len(losses) == best + 2 < 40
    irmanet(*unsteady, f"trainer.max_epochs={best}", "hydra.run.dir=short")
    assert Annotator.load("best").fingerprint() == Annotator.load("short").fingerprint()


def test_a_server_learns_no_text_that_a_plugin_gets(work):
    logger = "trainer.loggers.a={_target_:pytorch_lightning.loggers.CSVLogger,name:secret,version:3}"
    (job,) = compose_launch(["model.name=local-dir:secret", logger], multirun=False).jobs
    sent = Redaction(Run(work), job.config).settings()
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


@pytest.mark.slow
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
        with pytest.raises(IrmanetError, match=r"sources\.__main__\.Focal was"):
            package.train(*command)
    edit(lab / "helpers.py", "* 2", "* 3")
    with pytest.raises(IrmanetError, match=r"sources\.lab\.helpers was"):
        package.train(*command)
    del caller.Focal
    assert "name my_parts.Focal" in irmanet("resume", "run", "trainer.max_epochs=2", expect=1).err
