"""Each command that uses a model computes on the emulated card, and answers as it does on the CPU."""

import shutil
from contextlib import chdir

import pandas as pd
import pytest

from tests.archive.curation.recipe import TINY_RECIPE
from tests.harness import metrics_of


@pytest.fixture
def images(work, demo_table):
    (work / "images").mkdir()
    return [shutil.copy(image, work / "images") for image in sorted(demo_table.parent.rglob("*.png"))[::4]]


@pytest.fixture
def on_card(irmanet, card):
    """Runs a command, and checks that its network ran on the card."""

    def run(*arguments):
        with card.watching() as seen:
            ended = irmanet(*arguments)
        assert seen.ops["convolution"] > 3 * seen.host_ops["convolution"]
        return ended

    return run


@pytest.fixture
def on_cpu(irmanet, card, work):
    """Runs a command with the card hidden, in the folder ``cpu``."""

    def run(*arguments):
        (work / "cpu").mkdir(exist_ok=True)
        with pytest.MonkeyPatch.context() as patch, chdir(work / "cpu"), card.watching() as seen:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            irmanet(*arguments)
        assert not seen.ops

    return run


def assert_same_table(name):
    table = pd.read_csv(name)
    assert len(table)
    pd.testing.assert_frame_equal(table, pd.read_csv(f"cpu/{name}"), atol=2e-3)


@pytest.mark.parametrize("method", ["network", "best"])
def test_predict_index_and_search(trained, images, work, on_card, on_cpu, method):
    run = trained(method)
    for irmanet in (on_card, on_cpu):
        irmanet("predict", run, work / "images", "--probabilities", "--embeddings=all.npz", "--out=said.csv")
        irmanet("index", run, *images[2:], "--out=index")
        irmanet("search", run, *images[:2], "--index=index", "--top=3", "--out=found.csv")
    assert_same_table("said.csv")
    assert_same_table("found.csv")


@pytest.mark.parametrize("method", ["network", "best"])
def test_explain(trained, images, work, on_card, method):
    on_card("explain", trained(method), images[0], "--out=maps.html")
    assert "<img" in (work / "maps.html").read_text()


def test_evaluate(trained, demo_table, work, on_card, on_cpu):
    for irmanet in (on_card, on_cpu):
        irmanet("evaluate", trained("discriminant"), demo_table, "--out=tested")
    assert_same_table("tested/predictions.csv")


def test_ensemble(trained, images, work, on_card):
    on_card("ensemble", trained("network"), trained("discriminant"), trained("autoencoder"), "--out=all")
    assert 0 <= metrics_of(work / "all")["test/irma_error_mean"] <= 1
    on_card("predict", "all", *images[:2], "--out=said.csv")
    assert len(pd.read_csv("said.csv")) == 2


def test_export_traces_a_model_from_the_card_on_the_cpu(trained, work, irmanet, card):
    run = trained("network")
    with card.watching() as seen:
        irmanet("export", run, "--out=model.onnx")
    assert (work / "model.onnx").stat().st_size > 10_000
    assert not seen.ops["convolution"]


def test_audit_and_suggest(archive, work, on_card, monkeypatch):
    monkeypatch.setattr("irmanet.launch.best_recipe.OVERRIDES", TINY_RECIPE)
    monkeypatch.setattr("irmanet.archive.curation.audit._MOST_ALTERED", 8)
    first = pd.read_csv(archive)["image"][0]
    shutil.copy(archive.parent / first, archive.parent / "copy.png")
    table = pd.read_csv(archive, dtype=str).rename(columns={"irma_code": "label"})[["image", "label"]]
    pd.concat([table, table[:1].assign(image="copy.png")]).to_csv(archive, index=False)
    on_card("audit", archive, "--out=audit")
    copies = pd.read_csv("audit/findings.csv").query("kind == 'duplicate'")
    assert {first, "copy.png"} in [{*pair} for pair in copies[["image", "other"]].to_numpy()]

    shutil.rmtree(work / "outputs/cache")  # Or `suggest` would find the audit's embeddings.
    on_card("suggest", archive.parent, "--count=4", "--out=next.csv")
    assert pd.read_csv("next.csv")["image"].nunique() == 4
