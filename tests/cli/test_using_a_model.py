import base64
import json
import shutil
import sys
import urllib.request
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from irmanet import Annotator
from irmanet.core.files import read_csv, write_csv
from irmanet.errors import IrmanetError
from irmanet.models.annotator.storage import FORMAT
from tests.harness import DISCRIMINANT, METHODS, free_port, metrics_of, server


def images_and_predictions(run, table):
    rows = read_csv(run / "predictions.csv")
    return [table.parent / row["image_id"] for row in rows], rows


def assert_repeats(labels, confidences, rows):
    assert list(labels) == [row["prediction"] for row in rows]
    assert list(map(float, confidences)) == pytest.approx(
        [float(row["confidence"]) for row in rows], abs=1e-4
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_model_folder_alone_repeats_the_runs_predictions(work, irmanet, trained, demo_table, method):
    model = shutil.copytree(trained(method) / "model", work / "copied")
    images, expected = images_and_predictions(trained(method), demo_table)
    irmanet("predict", model, *images, "--out", "out.csv")
    rows = read_csv(work / "out.csv")
    assert_repeats([row["prediction"] for row in rows], [row["confidence"] for row in rows], expected)
    assert rows[0]["terms"].startswith("x-ray, plain radiography")
    assert all(b"synthetic" not in path.read_bytes() for path in model.iterdir())


@pytest.mark.parametrize("method", ["network", "autoencoder"])
def test_onnx_runtime_agrees(work, irmanet, trained, demo_table, method):
    irmanet("export", trained(method), "--out", "model.onnx")
    images, expected = images_and_predictions(trained(method), demo_table)
    session = onnxruntime.InferenceSession(work / "model.onnx")
    (probabilities,) = session.run(
        ["probabilities"], {"inputs": Annotator.load(trained(method)).inputs(images).cpu().numpy()}
    )
    classes = np.array(json.loads(session.get_modelmeta().custom_metadata_map["classes"]))
    assert list(classes[probabilities.argmax(1)]) == [row["prediction"] for row in expected]
    written = [list(row.values())[1:] for row in read_csv(trained(method) / "probabilities.csv")]
    assert probabilities == pytest.approx(np.array(written, float), abs=1e-4)
    assert "preprocessing stays outside" in (work / "model.onnx.txt").read_text()
    assert b"site-packages" not in (work / "model.onnx").read_bytes()


def test_a_forest_is_not_exported(work, irmanet, trained):
    assert "forest" in irmanet("export", trained("forest"), "--out", "model.onnx", expect=1).err


@pytest.mark.slow
def test_mlflow_serves_the_logged_model_for_posted_files(trained, demo_table):
    run, port = trained("network"), free_port()
    images, expected = images_and_predictions(run, demo_table)
    uri = f"runs:/{json.loads((run / 'run.json').read_text())['mlflow_run_id']}/model"
    command = [sys.executable, *("-m", "mlflow", "models", "serve", "-m", uri, "--env-manager", "local")]
    files = [*(image.read_bytes() for image in images), str(images[0]).encode()]
    body = json.dumps({"dataframe_records": [{"image": base64.b64encode(file).decode()} for file in files]})
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/invocations", body.encode(), {"Content-Type": "application/json"}
    )
    with server([*command, "-p", port], port, MLFLOW_TRACKING_URI=f"sqlite:///{run.parents[1]}/mlflow.db"):
        *rows, named = json.load(urllib.request.urlopen(request))["predictions"]
    assert_repeats([row["prediction"] for row in rows], [row["confidence"] for row in rows], expected)
    assert named["prediction"] is None
    assert named["error"].startswith("not a PNG")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(format=FORMAT + 1), f"has format {FORMAT + 1}"),
        (lambda d: d["constants"].pop("prepare.filters"), "damaged"),
        (lambda d: d["constants"]["prepare.filters"].update(clahe_tiles="many"), "damaged"),
        (lambda d: d["head"].update(kind="os.system"), "unknown kind"),
        (lambda d: d["embed"]["arguments"].update(architecture="hf-hub:someone/something"), "no network"),
        (lambda d: d["embed"]["arguments"].update(weights="hf-hub:someone/something"), "damaged"),
        (lambda d: d["head"]["arguments"].update(width=3), "damaged"),
        (lambda d: d["classes"].pop(), "damaged"),
    ],
)
def test_loading_builds_only_known_parts_and_fetches_nothing(work, trained, change, message):
    file = shutil.copytree(trained("network") / "model", work / "model") / "annotator.json"
    description = json.loads(file.read_text())
    change(description)
    file.write_text(json.dumps(description))
    with pytest.raises(IrmanetError, match=message):
        Annotator.load(work)


def test_loading_draws_no_random_weights_and_leaves_new_networks_theirs(trained):
    run = trained("network")
    state = torch.get_rng_state()
    Annotator.load(run)
    assert torch.equal(torch.get_rng_state(), state)
    torch.nn.Linear(2, 2)
    assert not torch.equal(torch.get_rng_state(), state)


def test_an_unreadable_file_gets_its_row_and_the_others_their_codes(work, irmanet, trained, archive):
    (archive.parent / "images/synthetic-0001.png").write_text("damaged")
    (archive.parent / "images/again").symlink_to(archive.parent)
    irmanet("predict", trained("network"), "archive", "=gone.png", "--out", "out.csv", expect=1)
    rows = read_csv(work / "out.csv")
    assert [row["image"] for row in rows if row["error"]] == [
        "archive/images/synthetic-0001.png",
        "=gone.png",
    ]
    assert sum(bool(row["prediction"]) for row in rows) == 47
    assert "\n'=gone.png" in (work / "out.csv").read_text()


@pytest.mark.parametrize("method", METHODS)
def test_search_repeats_the_runs_matches(work, irmanet, trained, demo_table, method):
    images, _ = images_and_predictions(trained(method), demo_table)
    irmanet("search", trained(method), *images, "--top", 2, "--out", "out.csv")
    rows = read_csv(work / "out.csv")
    assert list(rows[0]) == ["query", "rank", "match", "distance", "label"]
    expected = [row["match_id"] for row in read_csv(trained(method) / "matches.csv")]
    assert [f"images/{Path(row['match']).name}" for row in rows if row["rank"] == "1"] == expected


def test_an_index_is_added_to_and_knows_its_model(work, irmanet, trained, archive):
    run, images = trained("network"), sorted((work / "archive/images").iterdir())
    odd = images[7].rename(work / "<i>a&b.png")
    irmanet("index", run, *images[:5], "--out", "index")
    assert "holds 6" in irmanet("index", run, images[4], odd, "--out", "index").out
    assert (
        f"1. 0.0000  {Annotator.load(run).predict(odd)[0].label}  {odd}"
        in irmanet("search", run, odd, "--index", "index").out
    )
    irmanet("search", run, odd, "--index", "index", "--out", "page.html")
    page = (work / "page.html").read_text()
    assert (page.count("data:image/jpeg"), "<i>" in page, "&lt;i&gt;a&amp;b.png" in page) == (6, False, True)
    for command in (("index", odd, "--out", "index"), ("search", odd, "--index", "index")):
        assert "another model" in irmanet(command[0], trained("forest"), *command[1:], expect=1).err
    assert "a run's own index" in irmanet("index", run, odd, "--out", run / "index", expect=1).err


def test_evaluate_repeats_the_test_and_never_scores_a_training_image(work, irmanet, trained, archive):
    run = trained("autoencoder")
    irmanet("evaluate", run, archive, "--out", "named")
    write_csv(
        archive, ["image", "irma_code"], [[row["image"], row["irma_code"]] for row in read_csv(archive)]
    )
    assert "36 images were left out" in irmanet("evaluate", run, archive, "--out", "all").out
    for folder in ("named", "all"):
        for name, value in metrics_of(work / folder).items():
            assert value == pytest.approx(metrics_of(run)[name])
    irmanet("evaluate", run, archive, "--out", "all")
    (work / "all/predictions.csv").write_text("corrected")
    assert "was changed" in irmanet("evaluate", run, archive, "--out", "all", expect=1).err


def test_check_counts_and_names_every_problem(irmanet, archive):
    assert "48 images: 0 missing or unreadable, 0 across" in irmanet("check", archive).out
    rows = [[*row.values(), "p" if at in (1, 13) else at] for at, row in enumerate(read_csv(archive))]
    rows[14][1] = "1121-120-961-700"
    write_csv(archive, ["image", "irma_code", "split", "Patient ID"], rows)
    (archive.parent / rows[5][0]).unlink()
    Image.open(archive.parent / rows[12][0]).save(archive.parent / rows[0][0], "BMP")
    report = irmanet("check", archive, expect=1).out
    problems = (
        "0005.png: there is no such file",
        "same picture as",
        "same patient as",
        "irma, unseen: 1121-120-961-700",
    )
    assert all(problem in report for problem in problems), report


def test_any_column_of_a_table_without_a_split_can_be_learnt(work, irmanet, archive):
    rows = [[row["image"], row["irma_code"][9], at // 3] for at, row in enumerate(read_csv(archive))]
    write_csv(archive, ["Image", "Body Region", "Patient"], rows)
    irmanet(
        "train",
        *(override for override in DISCRIMINANT[1:] if not override.startswith("decode")),
        "data=table",
        f"data.file={archive}",
        "scheme=column",
        "scheme.column='Body Region'",
        "hydra.run.dir=run",
    )
    splits = [row["split"] for row in read_csv(work / "run/split.csv")]
    assert all(len(set(splits[start : start + 3])) == 1 for start in range(0, 48, 3))
    assert set(splits) == {"train", "val", "test"}
    assert "test/retrieval_irma_error" not in metrics_of(work / "run")
    write_csv(archive, ["image", "body_region"], [[image, f"{region}.0"] for image, region, _ in rows])
    assert "need IRMA codes" in irmanet("predict", "run", "archive", "--decode", "wildcards", expect=1).err
    irmanet("evaluate", "run", archive, "--out", "again")
    assert metrics_of(work / "again")["test/accuracy"] == metrics_of(work / "run")["test/accuracy"] > 0


def test_a_result_is_never_written_over_another_table(work, irmanet, trained, archive):
    labels, run, image = archive.read_text(), trained("forest"), work / "archive/images/synthetic-0000.png"
    for command in (("predict", run, image), ("search", run, image), ("report", run)):
        assert "no record of writing it" in irmanet(*command, "--out", archive, expect=1).err
        for _ in range(2):
            irmanet(*command, "--out", f"{command[0]}.csv")
    assert archive.read_text() == labels


def test_another_index_is_not_taken_for_the_training_images(work, irmanet, trained, archive):
    shutil.copytree(trained("forest") / "model", work / "alone")
    irmanet("index", "alone", "archive/images/synthetic-0000.png", "--out", "index")
    assert "without its index" in irmanet("evaluate", "alone", archive, "--out", "scores").out


def test_preview_draws_a_sheet(work, irmanet, demo_table):
    irmanet("preview", demo_table.parent / "images/synthetic-0008.png", "--out", "sheet.png")
    sheet = np.asarray(Image.open(work / "sheet.png")).astype(int)
    assert sheet.shape[1] > 4 * 300
    assert np.ptp(sheet, axis=2).max() > 50  # The layered inputs are in colour.


@pytest.mark.slow
def test_a_model_trained_on_the_irma_sample_calls_a_dicom_chest_a_chest(work, irmanet, real_data):
    brief = ("model=autoencoder", "features=hog", "scheme=anatomical", "trainer.max_epochs=12")
    irmanet("train", "data=irma", f"data.root={real_data / 'irma-sample'}", *brief, "hydra.run.dir=run")
    assert metrics_of(work / "run")["test/images"] == 200
    assert "  chest\n" in irmanet("predict", "run", real_data / "dicom" / "RG1_J2KI.dcm").out
