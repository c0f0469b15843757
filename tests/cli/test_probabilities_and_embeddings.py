import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from irmanet import Annotator
from irmanet.archive.predictions import COLUMNS, report_predictions, saving_embeddings
from irmanet.core.files import read_csv
from irmanet.irma import Terms
from irmanet.models.annotator import Outputs
from tests.harness import METHODS


@pytest.fixture
def images(demo_table):
    return sorted(demo_table.parent.glob("images/*.png"))[:3]


@pytest.mark.parametrize("method", METHODS)
def test_the_files_and_python_give_what_the_model_computes(work, irmanet, trained, images, method):
    (work / "damaged.png").write_text("damaged")
    options = ("--out", "out.csv", "--probabilities", "--embeddings", "out.npz")
    irmanet("predict", trained(method), images[0], "damaged.png", *images[1:], *options, expect=1)
    annotator = Annotator.load(trained(method))
    with torch.no_grad():
        each = [annotator(annotator.inputs(image)) for image in images]
    embeddings, probabilities = (torch.cat(values).numpy() for values in zip(*each, strict=True))
    rows, columns = read_csv(work / "out.csv"), [f"p_{name}" for name in annotator.classes]
    damaged = rows.pop(1)
    assert list(damaged) == [*COLUMNS, *columns]
    assert {damaged[column] for column in columns} == {""}
    assert np.array_equal(np.float32([[row[column] for column in columns] for row in rows]), probabilities)
    with np.load("out.npz", allow_pickle=False) as stored:
        assert list(stored["images"]) == [row["image"] for row in rows]
        assert np.array_equal(stored["embeddings"], embeddings)
    for prediction, embedding, values in zip(
        annotator.predict(images), embeddings, probabilities, strict=True
    ):
        assert prediction.probabilities == dict(zip(annotator.classes, values.tolist(), strict=True))
        assert np.array_equal(prediction.embedding, embedding)
        assert pickle.loads(pickle.dumps(prediction)) == prediction


def test_probabilities_are_printed_only_on_request(work, irmanet, trained, images):
    line, classes = ("predict", trained("network"), images[0]), Annotator.load(trained("network")).classes
    assert "p_" not in irmanet(*line).out.replace(str(images[0]), "")
    printed = irmanet(*line, "--probabilities").out
    assert all(f"p_{name}: 0." in printed for name in classes)


def test_embeddings_follow_the_rule_for_out(work, irmanet, trained, images):
    def predict(path, *options, expect=0):
        return irmanet("predict", trained("network"), path, "--embeddings", *options, expect=expect).err

    assert "must end in .npz" in predict(images[0], "out.npy", expect=1)
    (work / "out.npz").write_text("mine")
    assert "no record" in predict(images[0], "out.npz", "--out", "out.csv", expect=1)
    assert not (work / "out.csv").exists()
    predict(images[0], "out.npz", "--force")
    predict(images[1], "out.npz")
    (work / "damaged.png").write_text("damaged")
    for path in ("typo", "damaged.png"):
        assert "stays as it is" in predict(path, "out.npz", expect=1)
    with np.load("out.npz") as stored:
        assert list(stored["images"]) == [str(images[1])]


def test_writing_holds_the_embeddings_once_and_no_probabilities(tmp_path, trained):
    annotator, rows, width = Annotator.load(trained("network")), 400, 20_000

    def results():
        for number in range(rows):
            embedding = torch.from_numpy(np.ones((1, width), np.float32))  # tracemalloc sees only NumPy's.
            outputs = Outputs(embedding, torch.rand(1, len(annotator.classes)).softmax(1), torch.zeros(1))
            yield annotator.predictions([Path(str(number))], outputs)[0], outputs

    def peak(results):
        tracemalloc.start()
        try:
            report_predictions(results, annotator.scheme, Terms(), annotator.classes, tmp_path / "out.csv")
            return tracemalloc.get_traced_memory()[1] / (rows * width * 4)
        finally:
            tracemalloc.stop()

    assert peak(results()) < 0.1
    assert peak(saving_embeddings(results(), tmp_path / "out.npz")) < 1.6
