"""experiment=best, with a tiny backbone on synthetic images."""

from contextlib import chdir

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from irmanet import Annotator
from irmanet.core.files import read_csv
from irmanet.data.readers.images import read_working_copy
from tests.harness import BEST

ALTERED = {"turned left": np.rot90, "upside down": np.flip, "negative": np.invert}


@pytest.fixture(scope="module")
def run(tmp_path_factory, warm, irmanet, demo_table):
    """One of its test images is upside down."""
    home = warm(tmp_path_factory.mktemp("field"))
    rows = read_csv(demo_table)
    lines = [f"{demo_table.parent / row['image']},{row['irma_code']},train" for row in rows[1:]]
    Image.fromarray(np.flip(read_working_copy(demo_table.parent / rows[0]["image"]))).save(home / "down.png")
    (home / "labels.csv").write_text(
        "\n".join(["image,irma_code,split", f"down.png,{rows[0]['irma_code']},test", *lines])
    )
    with chdir(home):
        irmanet("train", *BEST[1:], "data=table", "data.file=labels.csv", "hydra.run.dir=run")
    return home / "run"


@pytest.fixture(scope="module")
def images(demo_table):
    return [read_working_copy(path) for path in sorted(demo_table.parent.rglob("*.png"))[1:9]]


def test_altered_images_are_annotated_and_searched_as_upright_ones(run, images):
    model = Annotator.load(run)
    upright = model.predict(images)
    assert not any(one.undone for one in upright)
    for name, alter in ALTERED.items():
        found = model.predict(np.ascontiguousarray(alter(image)) for image in images)
        corrected = [pair for pair in zip(found, upright, strict=True) if pair[0].undone == name]
        assert len(corrected) >= 7  # Of eight, with random weights.
        assert all(one.label == other.label for one, other in corrected)
        for one, other in corrected:
            assert max(upright, key=lambda near: near.embedding @ one.embedding) is other


def test_predict_says_what_it_corrected_and_agrees_with_the_runs_test(run, irmanet, work):
    assert "undone: upside down" in irmanet("predict", run, run.parent / "down.png").out
    irmanet("predict", run, run.parent / "down.png", "--out", "out.csv")
    (said,), (tested,) = read_csv(work / "out.csv"), read_csv(run / "predictions.csv")
    assert said["undone"] == "upside down"
    assert said["prediction"] == tested["prediction"]
    assert float(said["confidence"]) == pytest.approx(float(tested["confidence"]), abs=1e-4)


def test_a_heat_map_rotates_with_its_image(run, images):
    upright, rotated = Annotator.load(run).explain([images[0], np.ascontiguousarray(np.rot90(images[0]))])
    assert np.corrcoef(np.rot90(upright.heat).ravel(), rotated.heat.ravel())[0, 1] > 0.9


def test_an_ensemble_reports_what_a_member_corrected(run, trained, irmanet, work):
    irmanet("ensemble", trained("discriminant") / "model", run, "--out", "both")
    assert Annotator.load("both").predict(run.parent / "down.png")[0].undone == "upside down"


@pytest.mark.slow
def test_the_exported_graph_corrects_too(run, images, irmanet, work):
    irmanet("export", run, "--out", "model.onnx")
    model, given = Annotator.load(run), [images[0], np.invert(images[1]), np.rot90(images[2]).copy()]
    _, probabilities = onnxruntime.InferenceSession("model.onnx").run(
        None, {"inputs": model.inputs(given).numpy()}
    )
    expected = [list(one.probabilities.values()) for one in model.predict(given)]
    assert probabilities == pytest.approx(np.array(expected), abs=1e-3)


def test_a_deep_and_large_input_is_predicted_as_it_was_tested(work, irmanet):
    rng = np.random.default_rng(0)
    for number in range(16):
        coarse = rng.integers(1000, 1100, (10, 8), dtype=np.uint16)
        (folder := work / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse.repeat(64, 0).repeat(64, 1)).save(folder / f"{number}.png")
    deep = ("input.bits=16", "input.working_size=600", "split.folds=1", "model.variants=0")
    irmanet("train", *BEST[1:], *deep, "data=folder", "data.root=images", "hydra.run.dir=run")
    rows, model = read_csv(work / "run/probabilities.csv"), Annotator.load("run")
    found = model.predict(work / "images" / row["image_id"] for row in rows)
    assert model.resolutions[0][:2] == (600, 16)
    assert [one.probabilities["a"] for one in found] == pytest.approx(
        [float(r["p_a"]) for r in rows], abs=1e-4
    )
