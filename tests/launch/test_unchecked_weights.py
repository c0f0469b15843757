"""``model.init`` says so where it cannot tell whether the weights have seen the held-out images."""

import shutil

import pytest

from irmanet.launch.hydra.composing import compose_launch
from irmanet.launch.preflight import Preflight
from tests.harness import NETWORK

NOTE = "cannot check"


@pytest.fixture
def said(work, capsys):
    def check(*overrides):
        (job,) = compose_launch([*NETWORK, *overrides], False).jobs
        capsys.readouterr()
        Preflight().check(job.config)
        return capsys.readouterr().err

    return check


@pytest.mark.parametrize(
    "init", ["copy/model", "copy/model/weights.safetensors", "renamed", "net.safetensors"]
)
def test_weights_outside_their_run_are_said_to_be_unchecked(work, trained, said, init):
    for place in ("copy/model", "renamed"):
        shutil.copytree(trained("network") / "model", place)
    shutil.copy("renamed/weights.safetensors", "net.safetensors")
    note = said(f"model.init={init}")
    assert NOTE in note
    assert init in note


def test_a_run_without_its_index_is_said_to_be_unchecked(work, trained, said):
    shutil.copytree(trained("network"), "run", ignore=shutil.ignore_patterns("index"))
    assert NOTE in said("model.init=run")


def test_a_run_that_started_from_unchecked_weights_passes_that_on(work, trained, said):
    shutil.copytree(trained("network") / "model", "copied")
    config = shutil.copytree(trained("network"), work / "run") / "config.yaml"
    config.write_text(config.read_text().replace("init: null", f"init: {work / 'copied'}"))
    assert f"{work / 'copied'}" in said("model.init=run")
    shutil.rmtree("copied")
    assert NOTE in said("model.init=run")


def test_an_archives_index_beside_a_copied_model_is_not_taken_for_its_training_images(
    work, irmanet, trained, demo_table, said
):
    shutil.copytree(trained("network") / "model", "model")
    irmanet("index", "model", demo_table.parent / "images/synthetic-0012.png", "--out", "index")
    assert NOTE in said("model.init=model")


@pytest.mark.parametrize("part", ["", "model", "model/weights.safetensors"])
def test_weights_in_their_run_need_no_note(trained, said, part):
    assert NOTE not in said(f"model.init={trained('network') / part}")


def test_allowing_overlap_silences_the_note(work, trained, said):
    shutil.copytree(trained("network") / "model", "copied")
    assert NOTE not in said("model.init=copied", "model.allow_overlap=true")


def test_a_sweep_gives_the_note_once(work, irmanet, trained):
    shutil.copytree(trained("network") / "model", "copied")
    short = ("recipe.head_only=true", "recipe.head.epochs=1", "recipe.head.steps=0", *NETWORK[:5])
    assert irmanet("train", "-m", *short, "model.init=copied", "seed=0,1").err.count(NOTE) == 1


def test_evaluate_says_that_a_copied_model_cannot_recognise_its_training_images(
    work, irmanet, trained, demo_table
):
    shutil.copytree(trained("network") / "model", "copied")
    assert "cannot be recognised" in irmanet("evaluate", "copied", demo_table, "--out", "scores").out
