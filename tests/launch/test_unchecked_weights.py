"""``model.init`` says so where it cannot tell whether the weights have seen the held-out images."""

import shutil

import pytest

from tests.harness import NETWORK
from tests.launch.checking import check, composed

NOTE = "cannot check"


@pytest.fixture(scope="module")
def config():
    return composed(*NETWORK)


@pytest.fixture
def notes(work, config, capsys):
    """What the checks log about a job with this ``model.init``."""

    def logged(init, allow_overlap=False):
        capsys.readouterr()
        check(config, {"model.init": str(init), "model.allow_overlap": allow_overlap})
        return capsys.readouterr().err

    return logged


@pytest.mark.parametrize(
    "init", ["copy/model", "copy/model/weights.safetensors", "renamed", "net.safetensors"]
)
def test_weights_outside_their_run_are_said_to_be_unchecked(trained, notes, init):
    for place in ("copy/model", "renamed"):
        shutil.copytree(trained("network") / "model", place)
    shutil.copy("renamed/weights.safetensors", "net.safetensors")
    note = notes(init)
    assert NOTE in note
    assert init in note


def test_a_run_without_its_index_is_said_to_be_unchecked(trained, notes):
    shutil.copytree(trained("network"), "run", ignore=shutil.ignore_patterns("index"))
    assert NOTE in notes("run")


def test_a_run_that_started_from_unchecked_weights_passes_that_on(work, trained, notes):
    shutil.copytree(trained("network") / "model", "copied")
    config = shutil.copytree(trained("network"), work / "run") / "config.yaml"
    config.write_text(config.read_text().replace("init: null", f"init: {work / 'copied'}"))
    assert f"{work / 'copied'}" in notes("run")
    shutil.rmtree("copied")
    assert NOTE in notes("run")


def test_an_archives_index_beside_a_copied_model_is_not_taken_for_its_training_images(
    irmanet, trained, demo_table, notes
):
    shutil.copytree(trained("network") / "model", "model")
    irmanet("index", "model", demo_table.parent / "images/synthetic-0012.png", "--out", "index")
    assert NOTE in notes("model")


@pytest.mark.parametrize("part", ["", "model", "model/weights.safetensors"])
def test_weights_in_their_run_need_no_note(trained, notes, part):
    assert NOTE not in notes(trained("network") / part)


def test_allowing_overlap_silences_the_note(trained, notes):
    shutil.copytree(trained("network") / "model", "copied")
    assert NOTE not in notes("copied", allow_overlap=True)


def test_a_sweep_gives_the_note_once(work, irmanet, trained):
    shutil.copytree(trained("network") / "model", "copied")
    short = (
        *NETWORK[:5],
        "recipe.head_only=true",
        "recipe.head.epochs=1",
        "recipe.head.steps=0",
        NETWORK[-1],
    )
    assert irmanet("train", "-m", *short, "model.init=copied", "seed=0,1").err.count(NOTE) == 1


def test_evaluate_says_that_a_copied_model_cannot_recognise_its_training_images(
    work, irmanet, trained, demo_table
):
    shutil.copytree(trained("network") / "model", "copied")
    assert "cannot be recognised" in irmanet("evaluate", "copied", demo_table, "--out", "scores").out
