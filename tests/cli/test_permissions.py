"""A stored file that the user may not read is reported as that, and never as damaged or missing."""

import shutil

import pytest

from irmanet import Annotator
from irmanet.errors import IrmanetError
from tests.harness import NETWORK
from tests.launch.stopping import EVERY_STEP, interrupt
from tests.permissions import unreadable

PREDICT, SEARCH = ("predict", "run", "a.png"), ("search", "run", "a.png")
EVALUATE = ("evaluate", "run", "archive/labels.csv", "--out", "scores")
START_FROM = ("train", *NETWORK, "hydra.run.dir=new")


@pytest.fixture
def run(work, trained, archive):
    shutil.copy(archive.parent / "images/synthetic-0000.png", "a.png")
    return shutil.copytree(trained("network"), work / "run")


def assert_denied(said, name):
    assert name in said
    assert "Permission denied" in said
    assert "damaged" not in said
    assert "Traceback" not in said


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("model/weights.safetensors", PREDICT),
        ("model/annotator.json", PREDICT),
        ("model", PREDICT),
        ("model/weights.safetensors", (*START_FROM, "model.init=run")),
        ("model/weights.safetensors", ("resume", "run", "trainer.max_epochs=4")),
        ("checkpoints/last.ckpt", ("resume", "run", "trainer.max_epochs=4")),
        ("index/index.safetensors", SEARCH),
        ("index", SEARCH),
        ("index/seen.json", EVALUATE),
        ("index/seen.json", (*START_FROM, "model.init=run")),
        ("run.json", ("resume", "run")),
        ("config.yaml", ("resume", "run")),
        ("config.yaml", ("train", "--like", "run")),
        ("run.json", ("report", "run")),
        ("metrics.json", ("report", "run")),
        ("run.json", ("rm", "run", "--yes")),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_a_command_names_the_file_of_a_run_that_it_may_not_read(irmanet, run, file, command):
    with unreadable(run / file):
        assert_denied(irmanet(*command, expect=1).err, file)


def test_an_index_that_may_not_be_read_is_not_replaced_even_by_force(irmanet, work, run):
    irmanet("index", "run", "a.png", "--out", "index")
    with unreadable(work / "index/index.safetensors"):
        assert_denied(
            irmanet("index", "run", "a.png", "--out", "index", "--force", expect=1).err, "index.safe"
        )


@pytest.mark.parametrize("file", ["weights.safetensors", "annotator.json"])
def test_loading_a_model_that_may_not_be_read_raises_irmanets_error(run, file):
    with unreadable(run / "model" / file), pytest.raises(IrmanetError) as raised:
        Annotator.load(run)
    assert_denied(str(raised.value), file)


def test_a_stopped_run_names_the_stage_or_checkpoint_that_it_may_not_read_and_keeps_it(irmanet, work):
    interrupt(irmanet, "train", *NETWORK, "trainer.max_epochs=1", EVERY_STEP, "hydra.run.dir=run", at=2)
    for file in (next(work.glob("run/stages/features-*")), work / "run/checkpoints/last.ckpt"):
        with unreadable(file):
            assert_denied(irmanet("resume", "run", expect=1).err, file.name)
    irmanet("resume", "run")
