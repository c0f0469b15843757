import pytest

from irmanet.core.files import read_csv
from tests.harness import metrics_of

TRUTH = "1\t318a-000-000-000\n2\tCCCC-CCC-CCC-CCC\n3\t1121-127-700-500\n"
TOTAL = f"{0.048931 / 4:.6f}"


@pytest.fixture
def work(tmp_path, monkeypatch):
    """An empty working folder: scoring needs no cache and no MLflow store."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "predictions",
    [
        "# my run\n1 3187-000-000-000\n2 1121-127-700-500\n3 1121-127-700-500\n9 1121-127-700-500\n",
        "3;1121127700500\r\n\r\n002.png;1***-***-***-***\r\n1;3187-000-000-000\r\n",
        "image_id;irma_code;05_class\n1;3187-000-000-000;\\N\n2;1121-127-700-500;1\n3;1121-127-700-500;1\n",
        "image,prediction\nbad.png,\nscans/1.png,3187-000-000-000\nscans\\2.png,1121-127-700-500\n3.png,1121-127-700-500\n",
    ],
    ids=["ImageCLEF", "from a spreadsheet", "IRMA labels", "irmanet predict"],
)
def test_every_form_of_predictions_scores_alike(work, irmanet, predictions):
    (work / "truth").write_text(TRUTH)
    (work / "predictions").write_text(predictions)
    assert f"{TOTAL} over 3 images" in irmanet("score", "truth", "predictions", "--out", "errors.csv").out
    errors = {row["image_id"]: float(row["error"]) for row in read_csv(work / "errors.csv")}
    assert errors == pytest.approx({"1": float(TOTAL), "2": 0, "3": 0}, abs=1e-6)


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ("1 318a-000-000-000\n2 318a-000-000-000\n", "no prediction for 1 of 3 images: 3"),
        ("1 318a-000-000-000\n01 318a-000-000-000\n", "line 2: image 1 is in line 1 too"),
        ("1 318a-000-000-000\n2 318a-00-000-000\n", "line 2: '318a-00-000-000' is not an IRMA code"),
        ("image,prediction\na/1.png,318a000000000\nb/1.png,318a000000000\n", "could both be image 1"),
        ("", "lists no images"),
    ],
)
def test_nothing_gets_a_free_pass(work, irmanet, predictions, message):
    (work / "truth").write_text(TRUTH)
    (work / "predictions").write_text(predictions)
    assert message in irmanet("score", "truth", "predictions", expect=1).err


def test_a_runs_predictions_score_as_its_metrics_say_and_are_not_overwritten(irmanet, trained):
    file = trained("network") / "predictions.csv"
    assert f"{metrics_of(trained('network'))['test/irma_error']:.6f}" in irmanet("score", file, file).out
    assert "an input" in irmanet("score", file, file, "--out", file, expect=1).err


@pytest.mark.parametrize(
    "table",
    [
        "image,irma_code,guess\n1,318a-000-000-000,3187-000-000-000\n",
        "id;model A;code\n1;3187000000000;318a000000000\n",
        "image,irma_code,code\n1,318a-000-000-000,3187-000-000-000\n",
        "image,irma_code,guess\n1,318a-000-000-000,chest\n",
        "image_id;irma_code;08_irma_code;guess\n1;318a-000-000-000;318a-000-000-000;3187-000-000-000\n",
    ],
)
@pytest.mark.parametrize("truth", ["table", "copy", "list"])
def test_the_truth_is_never_taken_for_the_predictions_beside_it(work, irmanet, table, truth):
    (work / "table").write_text(table)
    (work / "copy").write_text(table)
    (work / "list").write_text("1 318a-000-000-000\n")
    assert "Name the column to be scored 'prediction'" in irmanet("score", truth, "table", expect=1).err


def test_an_outdated_truth_is_not_taken_for_the_predictions_either(work, irmanet):
    (work / "truth").write_text("1 318a-000-000-000\n")
    (work / "table").write_text("image,irma_code,guess\n1,3189-000-000-000,3187-000-000-000\n")
    assert "may be in 'guess'" in irmanet("score", "truth", "table", expect=1).err


@pytest.mark.parametrize(
    "table",
    [
        "image,irma_code,prediction\n1,318a-000-000-000,3187-000-000-000\n",
        "image,truth,irma_code\n1,318a-000-000-000,3187-000-000-000\n",
    ],
)
def test_one_table_may_hold_the_truth_and_the_predictions(work, irmanet, table):
    (work / "table").write_text(table)
    assert f"{TOTAL} over 1 images" in irmanet("score", "table", "table").out


def test_predictions_may_be_written_into_an_irma_label_file(work, irmanet):
    (work / "truth").write_text("1 318a-000-000-000\n")
    (work / "labels").write_text("image_id;irma_code;08_irma_code\n1;3187-000-000-000;318a-000-000-000\n")
    assert f"{TOTAL} over 1 images" in irmanet("score", "truth", "labels").out


def test_the_truth_may_have_the_longer_names(work, irmanet):
    (work / "truth").write_text("./scans/1.png 318a-000-000-000\n")
    (work / "predictions").write_text("1 318a-000-000-000\n")
    assert "0.000000 over 1 images" in irmanet("score", "truth", "predictions").out


def test_a_real_truth_file_with_clutter_scores_zero_against_itself(irmanet, real_data):
    file = real_data / "irma-2009" / "train_label_2007.txt"
    assert "IRMA error 0.000000" in irmanet("score", file, file).out
