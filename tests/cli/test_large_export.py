"""Weights that do not fit into an ONNX file go into a second file. The limit is lowered to show it."""

import shutil
from pathlib import Path

import onnxruntime
import pytest

from irmanet import Annotator
from irmanet.models.annotator import export


@pytest.fixture(scope="module")
def graph(trained):
    return export._graph(Annotator.load(trained("autoencoder"), "cpu"))


@pytest.fixture(autouse=True)
def low_limit(monkeypatch, graph):
    monkeypatch.setattr(export, "_MOST_INLINE_BYTES", 1000)
    monkeypatch.setattr(export, "_graph", lambda _: graph)  # Tracing takes a second each time.


def test_a_large_model_runs_from_its_two_files_in_another_folder(work, irmanet, trained, demo_table):
    run = trained("autoencoder")
    assert "large.onnx.data" in irmanet("export", run, "--out", "out/large.onnx").out
    assert sorted(file.name for file in Path("out").glob("[!.]*")) == [
        "large.onnx",
        "large.onnx.data",
        "large.onnx.txt",
    ]
    shutil.move("out", "elsewhere")
    model, images = Annotator.load(run), sorted(demo_table.parent.rglob("*.png"))[:3]
    session = onnxruntime.InferenceSession("elsewhere/large.onnx")
    (exported,) = session.run(["probabilities"], {"inputs": model.inputs(images).numpy()})
    for row, prediction in zip(exported, model.predict(images), strict=True):
        assert row.tolist() == pytest.approx(list(prediction.probabilities.values()), abs=1e-4)


def test_a_users_file_in_the_weights_place_is_replaced_only_by_force(work, irmanet, trained):
    command = ("export", trained("autoencoder"), "--out", "large.onnx")
    Path("large.onnx.data").write_text("mine")
    assert "large.onnx.data exists" in irmanet(*command, expect=1).err
    assert Path("large.onnx.data").read_text() == "mine"
    assert [file.name for file in work.glob("*onnx*")] == ["large.onnx.data"]
    irmanet(*command, "--force")
    assert Path("large.onnx.data").stat().st_size > 1000
