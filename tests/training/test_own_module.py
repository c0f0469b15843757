"""``model.module``: a user's subclass of a LightningModule in ``irmanet train``."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

from irmanet import Annotator
from irmanet.training import MLPHead
from irmanet.training.optimisation import Optimisation
from irmanet.training.stage_modules import StageModules
from tests.harness import (
    AUTOENCODER,
    DISCRIMINANT,
    FOREST,
    NETWORK,
    assert_mirrored,
    assert_same_result,
    curves_of,
)
from tests.launch.stopping import EVERY_STEP, interrupt, kill, saved_step
from tests.training import subclasses

EXAMPLE = Path(__file__).parents[2] / "examples/own_parts/contrastive.py"


def module(name):
    return f"model.module._target_=tests.training.subclasses.{name}"


def stages_with(curve, run):
    return {name.partition("/")[0] for name, _ in curves_of(run) if name.endswith(f"/{curve}")}


def spare(run):
    return torch.load(run / "checkpoints/last.ckpt", weights_only=True)["state_dict"]


def test_a_term_of_weight_zero_changes_nothing_but_the_curves(work, irmanet, trained):
    arguments = *NETWORK, module("Projecting"), "model.module.weight=0", EVERY_STEP
    interrupt(irmanet, "train", *arguments, "hydra.run.dir=run", at=14)
    run = work / "run"
    assert saved_step(run)[0] == "finetune"
    stopped = subclasses.Projecting.load_from_checkpoint(run / "checkpoints/last.ckpt", weights_only=True)
    assert (stopped.weight, stopped.body.size) == (0, 48)
    irmanet("resume", run)
    assert Annotator.load(run).fingerprint() == Annotator.load(trained("network")).fingerprint()
    curves, plain = curves_of(run), curves_of(trained("network"))
    assert {key: curves[key] for key in plain} == pytest.approx(plain)
    assert {name for name, _ in curves.keys() - plain} == {"finetune/train_spread", "finetune/val_spread"}
    assert_mirrored(run, work / "outputs/mlflow.db")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No positive samples")
class Fixed(MLPHead):
    def __init__(self, **kwargs):
        super().__init__(3, hidden=[4], **kwargs)


def test_a_subclass_may_fix_a_required_argument_beside_its_kwargs():
    parts = {"body": torch.nn.Identity(), "head": torch.nn.Linear(5, 2), "val_weights": None}
    modules = StageModules({"_target_": f"{__name__}.Fixed"})
    built = modules.build(
        MLPHead,
        parts,
        Optimisation(0.1, 1, 0.0, "adamw", "constant"),
        in_features=5,
        num_classes=2,
        encoder=None,
        hidden=None,
    )
    assert (type(built), built.embedding_width) == (Fixed, 5)


@pytest.mark.slow
def test_an_mlps_own_weights_and_metrics_go_through_its_stages_and_a_stop(work, irmanet):
    arguments = "train", *AUTOENCODER, "model.fine_tune=true", module("ProjectingMLP"), "trainer.max_epochs=1"
    irmanet(*arguments, "hydra.run.dir=whole")
    assert stages_with("train_auroc", work / "whole") == {"mlp", "joint"}
    interrupt(irmanet, *arguments, EVERY_STEP, "hydra.run.dir=stopped", at=2)
    assert saved_step("stopped") == ("mlp", 2)
    irmanet("resume", "stopped")
    assert_same_result(work / "stopped", work / "whole")
    assert curves_of(work / "stopped") == pytest.approx(curves_of(work / "whole"))
    irmanet("resume", "whole", "trainer.max_epochs=2")
    runs = [file.parents[1] for file in work.rglob("checkpoints/last.ckpt")]
    assert sorted(int(spare(run)["module.steps"]) for run in runs) == [8, 8, 16]  # Four in a stage.


@pytest.mark.slow
def test_an_autoencoder_is_shared_only_under_the_same_arguments_and_source(work, irmanet, monkeypatch):
    source = Path(shutil.copy(subclasses.__file__, work / "my_modules.py"))
    monkeypatch.delitem(sys.modules, "my_modules", raising=False)
    plain = "train", *AUTOENCODER, "trainer.max_epochs=1"
    own = *plain, "model.module._target_=my_modules.ProjectingAutoencoder"

    def shared_stages():
        return len(list(work.glob("outputs/cache/stages-*/autoencoder-*.safetensors")))

    irmanet(*plain)
    irmanet(*own, "-m", "model.module.weight=0.1,1", "model.mlp.lr=1e-3,2e-3")
    assert shared_stages() == 3
    interrupt(irmanet, *own, "seed=1", EVERY_STEP, "hydra.run.dir=stopped", at=1)
    source.write_text(source.read_text() + "# Edited.\n")
    assert "my_modules, which model.module uses" in irmanet("resume", "stopped", expect=1).err
    irmanet(*own, "model.module.weight=1", "hydra.run.dir=edited")
    assert shared_stages() == 4
    assert stages_with("val_spread", work / "edited") == {"autoencoder"}


@pytest.mark.slow
def test_a_training_step_of_ones_own_logs_curves_in_both_phases(work, irmanet):
    short = "recipe.head.cached=false", "recipe.head.epochs=3", "trainer.max_epochs=3"
    irmanet("train", *NETWORK, *short, module("OwnStep"), "hydra.run.dir=run")
    assert (
        stages_with("mine", work / "run") == stages_with("val_accuracy", work / "run") == {"head", "finetune"}
    )


@pytest.mark.slow
def test_the_contrastive_example_runs_in_a_sweep_that_is_killed(work, irmanet, monkeypatch):
    shutil.copy(EXAMPLE, work)
    monkeypatch.setenv("XDG_STATE_HOME", str(work))
    sweep = "train", "-m", *NETWORK, "model.module._target_=contrastive.SupCon", "model.module.weight=0.1,1"
    irmanet(*sweep, "hydra.sweep.dir=whole")
    kill(*sweep, EVERY_STEP, "hydra.sweep.dir=killed", once="killed/*=1/stages/head-trained*")
    irmanet("resume", "killed", "--trust", "contrastive")
    light, heavy = sorted(run.parent.name for run in work.glob("whole/*/run.json"))
    for job in (light, heavy):
        assert_same_result(work / "killed" / job, work / "whole" / job)
        torch.testing.assert_close(spare(work / "killed" / job), spare(work / "whole" / job), rtol=0, atol=0)
    assert Annotator.load(f"whole/{light}").fingerprint() != Annotator.load(f"whole/{heavy}").fingerprint()
    assert stages_with("train_contrastive", work / "killed" / heavy) == {"finetune"}


@pytest.mark.soak
def test_a_subclass_trains_on_two_devices(work, irmanet):
    irmanet("train", *NETWORK, module("Projecting"), "trainer.devices=2", "hydra.run.dir=run")
    assert stages_with("val_spread", work / "run") == {"finetune"}
    assert "module.projection.weight" in spare(work / "run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*NETWORK, "model.module._target_=torch.nn.Linear"), "is no subclass of Classifier or MLPHead"),
        ((*NETWORK, module("Projecting"), "model.module.wieght=1"), "unexpected keyword argument 'wieght'"),
        ((*NETWORK, module("Projecting"), "model.module.lr=1"), "an argument of Classifier itself"),
        ((*NETWORK[:5], module("Projecting"), "recipe=frozen"), "set recipe.head.cached=false"),
        ((*AUTOENCODER, module("Projecting")), "no subclass of Autoencoder or MLPHead"),
        ((*NETWORK, module("Misspelt")), r"KeyError: 'embedding'"),
        ((*NETWORK, module("EachImage")), "a loss of shape (4,) from shared_step"),
        ((*NETWORK, module("Detached")), "without a gradient from training_step"),
        ((*NETWORK, module("Negated")), "the saved model holds only those"),
        ((*NETWORK, module("OwnHead")), "changes self.head"),
        ((*NETWORK, module("Manual")), "turns automatic_optimization off"),
        ((*FOREST, module("Projecting")), "train a LightningModule"),
        ((*DISCRIMINANT, "+" + module("Projecting")), "train a LightningModule"),
    ],
)
def test_a_module_that_cannot_work_is_refused_before_the_first_job(work, irmanet, arguments, message):
    assert message in irmanet("train", *arguments, expect=1).err
    assert not list(work.rglob("run.json"))
