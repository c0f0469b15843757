"""scheme=multilabel through the real commands, on synthetic images with a bright patch for each label."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image

from irmanet import Annotator
from irmanet.core.files import read_csv, write_csv
from irmanet.runs.serving import _load_pyfunc
from tests.harness import METHODS, assert_same_result, metrics_of
from tests.launch.stopping import EVERY_STEP, interrupt

LABELS = ("left", "low", "top")
PATCHES = (np.s_[18:30, 2:14], np.s_[34:46, 30:42], np.s_[2:14, 26:38])
COLUMNS = ("scheme=multilabel", "scheme.columns=[top,left,low]")
SETTINGS = {name: [key for key in keys[1:] if "decode" not in key] for name, keys in METHODS.items()}
SETTINGS["network"] += ["recipe.grid=3", "recipe.lr=5e-3", "recipe.dropout=0", "split.validation=0.25"]
SETTINGS["network"] += ["trainer.max_epochs=6"]
SETTINGS["autoencoder"] += ["features=raw", "model.reduction=0", "model.mlp.lr=2e-2"]
SETTINGS["discriminant"] += ["experiment=best", "split.folds=3"]
LEARNERS = ("network", "autoencoder", "discriminant")


def write_table(home):
    """Half of the positives of ``top`` are uncertain or blank, which must not be learnt as negatives."""
    random, rows = np.random.default_rng(0), []
    for number, has in enumerate(random.random((120, 3)) < (0.3, 0.4, 0.6)):
        pixels = random.integers(0, 90, (48, 48), dtype=np.uint8)
        for patch in np.flatnonzero(has):
            pixels[PATCHES[patch]] += 160
        Image.fromarray(pixels).save(home / f"{number}.png")
        cells = [*has.astype(int)[:2], ("", -1, 1, 1)[number % 4] if has[2] else 0]
        listed = " ".join(np.array(LABELS)[has])
        rows.append((f"{number}.png", *cells, listed, "test" if number >= 96 else "train"))
    write_csv(home / "labels.csv", ("image", *LABELS, "listed", "split"), rows)


@pytest.fixture(scope="module")
def home(shared, empty_store):
    """The data, and an ``output_root`` in which all these tests' runs share their cache."""

    def build(folder):
        write_table(folder)
        (folder / "outputs").mkdir()
        shutil.copy(empty_store, folder / "outputs")

    return shared("labels", build)


@pytest.fixture(scope="module")
def command(home):
    def arguments(method, *more, table=home / "labels.csv", scheme=COLUMNS):
        data = "data=table", f"data.file={table}", f"data.root={home}", "data.patient=none"
        last_of_each = {override.partition("=")[0]: override for override in (*SETTINGS[method], *more)}
        return "train", f"output_root={home / 'outputs'}", *data, *scheme, *last_of_each.values()

    return arguments


@pytest.fixture(scope="module")
def run_of(shared, irmanet, command):
    def train(method, seed=0):
        arguments = command(method, f"seed={seed}", "hydra.run.dir=run")
        return shared(f"labels-{method}{seed}", lambda _: irmanet(*arguments)) / "run"

    return train


@pytest.fixture(scope="module")
def held_out(home):
    return [home / f"{number}.png" for number in range(96, 120)]


@pytest.mark.parametrize("method", LEARNERS)
def test_a_method_learns_the_labels_and_its_saved_model_repeats_them(work, irmanet, run_of, held_out, method):
    run = run_of(method)
    assert metrics_of(run)["test/sample_f1"] > 0.85
    irmanet("predict", run, *held_out, "--probabilities", "--out", "said.csv")
    said = read_csv(work / "said.csv")
    tested = {
        row["image_id"].removesuffix(".png"): row["prediction"] for row in read_csv(run / "predictions.csv")
    }
    assert [row["prediction"] for row in said] == [tested[image.stem] for image in held_out]
    assert {"", "low|top"} <= {row["prediction"] for row in said}
    assert np.median([float(row["p_top"]) for row in said if "top" in row["prediction"]]) > 0.6
    for row in said:
        others = {other.split()[0] for other in row["runners_up"].split("; ") if other}
        assert others == {*LABELS} - {*row["prediction"].split("|")}


def test_test_labels_shape_nothing(work, irmanet, command, run_of, home):
    rows = read_csv(home / "labels.csv")
    flipped = [row | {"low": 1 - int(row["low"])} if row["split"] == "test" else row for row in rows]
    write_csv(work / "flipped.csv", list(rows[0]), [row.values() for row in flipped])
    irmanet(*command("discriminant", "hydra.run.dir=outputs/other", table=work / "flipped.csv"))
    assert (
        Annotator.load("outputs/other").fingerprint() == Annotator.load(run_of("discriminant")).fingerprint()
    )
    assert metrics_of(work / "outputs/other")["test/accuracy"] < 0.2


@pytest.mark.slow
def test_a_stopped_run_ends_as_an_uninterrupted_one_and_can_be_extended(work, irmanet, command, run_of):
    interrupt(irmanet, *command("network", EVERY_STEP, "hydra.run.dir=outputs/runs/run"), at=40)
    irmanet("resume", "outputs/runs/run")
    assert_same_result(work / "outputs/runs/run", run_of("network"))
    irmanet("resume", "outputs/runs/run", "trainer.max_epochs=7")
    (longer,) = {path.parent for path in work.glob("outputs/runs/**/metrics.json")} - {
        work / "outputs/runs/run"
    }
    assert metrics_of(longer)["test/sample_f1"] > 0.85


def test_a_users_loss_gets_a_multi_hot_tensor(work, irmanet, command):
    loss = "recipe.loss._target_=torch.nn.BCEWithLogitsLoss"
    irmanet(*command("network", loss, "split.validation=0", "hydra.run.dir=run"))
    assert metrics_of(work / "run")["test/sample_f1"] > 0.85
    assert Annotator.load("run").thresholds.values == (0.5, 0.5, 0.5)


def test_where_every_training_image_has_a_label_so_has_every_prediction(work, irmanet, command, held_out):
    listed = "scheme=multilabel", "scheme.column=listed", "scheme.separator=' '", "scheme.empty=unknown"
    irmanet(*command("discriminant", "hydra.run.dir=outputs/listed", scheme=listed))
    assert all(prediction.label for prediction in Annotator.load("outputs/listed").predict(held_out))


@pytest.mark.parametrize("combine", ["mean", "vote"])
@pytest.mark.slow
def test_an_ensemble_is_exported_with_its_thresholds(work, irmanet, run_of, held_out, combine):
    runs = [run_of("autoencoder"), run_of("autoencoder", seed=1)]
    irmanet("ensemble", *runs, "--combine", combine, "--out", "all")
    assert metrics_of(work / "all")["test/sample_f1"] > 0.85
    irmanet("export", "all", "--out", "model.onnx")
    ensemble, session = Annotator.load("all"), onnxruntime.InferenceSession(work / "model.onnx")
    (exported,) = session.run(["probabilities"], {"inputs": ensemble.inputs(held_out).cpu().numpy()})
    stored = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    said = ensemble.predict(held_out)
    assert stored["at_least_one"] is False
    assert exported == pytest.approx(np.array([[*one.probabilities.values()] for one in said]), abs=1e-3)
    given = exported > stored["thresholds"]
    assert ["|".join(np.array(stored["classes"])[row]) for row in given] == [one.label for one in said]


@pytest.fixture(scope="module")
def run(run_of):
    return run_of("discriminant")


@pytest.fixture(scope="module")
def image_with(run, held_out):
    """A held-out image for each predicted set of labels."""
    return {prediction.label: prediction.image for prediction in Annotator.load(run).predict(held_out)[::-1]}


def test_search_finds_an_image_without_labels(work, irmanet, run, held_out, image_with):
    assert metrics_of(run)["test/retrieval_accuracy"] > 0.9
    irmanet("index", run, *held_out, "--out", "index")
    irmanet("search", run, image_with[""], "--index", "index", "--top", 1, "--out", "found.csv")
    assert str(image_with[""]) in list(read_csv(work / "found.csv")[0].values())[2]


def test_explain_takes_images_with_two_labels_or_none(work, irmanet, run, image_with):
    assert Annotator.load(run).explain(image_with["low|top"])[0].label in ("low", "top")
    irmanet("explain", run, image_with["low|top"], image_with[""], "--out", "why.html")


def test_a_served_model_answers_with_all_labels(run, image_with):
    request = pd.DataFrame({"image": [image_with["low|top"].read_bytes()]})
    assert _load_pyfunc(str(run / "model")).predict(request)["prediction"].tolist() == ["low|top"]


def test_evaluate_and_report_give_the_f1_score(work, irmanet, run, home):
    irmanet("evaluate", run, home / "labels.csv", "data.patient=none", "--out", "again")
    assert metrics_of(work / "again")["test/sample_f1"] == pytest.approx(metrics_of(run)["test/sample_f1"])
    assert "F1" in irmanet("report", run).out


def test_least_error_decoding_is_refused(work, irmanet, run, held_out):
    assert "thresholds" in irmanet("predict", run, held_out[0], "--decode", "least_error", expect=1).err


@pytest.mark.parametrize(
    ("method", "override", "words"),
    [
        ("forest", "seed=0", "model=forest learns one class"),
        ("network", "sampling=balanced", "sampling=balanced needs one class"),
        ("autoencoder", "prior=uniform", "prior=uniform needs one class"),
        ("network", "recipe.loss._target_=torch.nn.NLLLoss", "multi-hot targets"),
    ],
)
def test_what_needs_one_class_is_refused_before_any_job(work, irmanet, command, method, override, words):
    assert words in irmanet(*command(method, override, "hydra.run.dir=run"), expect=1).err
    assert not (work / "run").exists()
