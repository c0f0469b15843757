"""``irmanet.train`` and ``--like``."""

import os
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from pytorch_lightning import Callback

from irmanet import train
from irmanet.core.settings import flatten
from irmanet.core.signals import STOP_SIGNALS, stop_request
from irmanet.errors import IrmanetError
from irmanet.launch.api import read_like
from irmanet.launch.hydra.composing import compose_launch
from irmanet.launch.like import Like
from irmanet.methods.forest import KeypointForest
from tests.harness import FOREST, NETWORK, assert_same_result, metrics_of, state_of


def process_state():
    handlers = list(map(signal.getsignal, STOP_SIGNALS))
    hydras = GlobalHydra.instance().hydra, HydraConfig.instance().cfg, hydra.version.getbase()
    return handlers, hydras, Path.cwd(), dict(os.environ), list(sys.path)


@pytest.mark.slow
def test_training_from_python_gives_the_commands_result_and_leaves_nothing_behind(work, trained, monkeypatch):
    reference = trained("forest")
    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_TIMEOUT")
    with hydra.initialize(version_base="1.2"):
        before = process_state()
        run = train(*FOREST, "hydra.job.chdir=true")
        sweep = train("seed=0,1", like=run.folder, multirun=True)
        assert process_state() == before
    assert_same_result(run.folder, reference)
    assert_same_result(sweep.runs[0].folder, reference)
    assert run.metrics == metrics_of(reference)
    assert run.annotator is run.annotator
    assert [result.folder for result in sweep.runs] == [sweep.folder / "seed=0", sweep.folder / "seed=1"]


def test_a_failure_is_raised(work, monkeypatch):
    monkeypatch.setattr(KeypointForest, "fit", lambda *_: 1 / 0)
    with pytest.raises(IrmanetError, match=r"ZeroDivisionError.*traceback\.txt"):
        train(*FOREST)


def test_ctrl_c_writes_a_checkpoint_and_raises(work, trained, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            Callback,
            "on_train_batch_start",
            lambda *_: stop_request.received or signal.raise_signal(signal.SIGINT),
        )
        with pytest.raises(KeyboardInterrupt):
            train(*NETWORK, "hydra.run.dir=run")
    assert state_of(work / "run")["status"] == "KILLED"
    assert (work / "run/checkpoints/last.ckpt").exists()
    assert_same_result(train(*NETWORK, "hydra.run.dir=run").folder, trained("network"))


def test_importing_irmanet_stays_light():
    code = "import sys, irmanet; irmanet.train; assert not {'torch', 'hydra'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


QUICK = "experiment=quick recipe.dropout=0.5 data.images=48"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "change", "same_as"),
    [
        (QUICK, "", QUICK),
        (QUICK, "scheme=technical seed=2", f"{QUICK} scheme=technical seed=2"),
        (QUICK, "input=clahe", f"{QUICK} input=clahe"),
        (QUICK, "recipe=frozen", f"{QUICK} recipe=frozen"),
        (QUICK, "model=forest", "model=forest data.images=48"),
        ("model=timm model.name=resnet34", "model=inception_v3", ""),
        ("model=autoencoder seed=3", "model=timm", "model=timm seed=3"),
        ("model=autoencoder", "features=raw50", "model=autoencoder features=raw50"),
        ("scheme=column scheme.column=part", "scheme=technical", "scheme=technical"),
        ("model=forest seed=3", "experiment=best", "experiment=best seed=3"),
        ("recipe=frozen", "model=timm", "recipe=frozen model=timm"),
        ("recipe=frozen", "experiment=quick", "recipe=frozen experiment=quick"),
        ("model=timm", "model=inception_v3", ""),
        ("recipe.lr=1e-3", "model=timm", "recipe.lr=1e-3 model=timm"),
        ("seed=3", "data=irma data.root=here", "seed=3 data=irma data.root=here"),
    ],
)
def test_like_gives_what_the_changed_command_would(before, change, same_as):
    def job(arguments, like=None):
        return compose_launch(arguments.split(), False, like=like).jobs[0]

    old = job(before)
    new, wanted = job(change, Like(Path(), old.config.as_dict(), old.choices)), job(same_as)
    assert (new.config.effective(), new.name) == (wanted.config.effective(), wanted.name)


def test_like_an_extended_run_trains_its_whole_length_afresh():
    old = compose_launch(["trainer.max_epochs=5"], False).jobs[0]
    continues = {"run": "id", "name": "parent", "fold": 0, "max_epochs": 3, "max_steps": 0}
    like = Like(Path(), {**old.config.as_dict(), "continues": continues}, old.choices)
    assert compose_launch([], False, like=like).jobs[0].config == old.config


def test_like_never_goes_into_the_old_folder(work, irmanet, trained):
    run = trained("forest")
    assert (
        "cannot go into that folder" in irmanet("train", "--like", run, f"hydra.run.dir={run}", expect=1).err
    )
    assert "is no run" in irmanet("train", "--like", work, expect=1).err


@pytest.mark.slow
def test_like_takes_every_run_of_format_1(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "formats/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    runs = [file.parent for file in tmp_path.rglob("run.json") if (file.parent / "config.yaml").exists()]
    assert runs
    for like in map(read_like, runs):
        (job,) = compose_launch([], False, like=like).jobs
        assert job.config.flat() == dict(flatten(like.values))


def test_like_keeps_a_class_that_is_typed_as_a_name():
    (job,) = compose_launch(NETWORK, False).jobs
    like = Like(Path("run"), job.config.as_dict(), job.choices)
    typed = ["+recipe.loss.label_smoothing=0.1", "recipe.loss=torch.nn.CrossEntropyLoss"]
    (job,) = compose_launch(typed, False, like=like).jobs
    assert job.config.flat()["recipe.loss._target_"] == "torch.nn.CrossEntropyLoss"
