import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics as sk

from irmanet.core.files import read_csv
from irmanet.data.records import Record
from irmanet.evaluation.answers import Probabilities, label_set
from irmanet.evaluation.metrics import MACRO_MEANS
from irmanet.evaluation.reporting import EvaluationReport
from irmanet.evaluation.retrieval import RetrievalScorer
from irmanet.irma import LabelSet, Scheme, Terms
from irmanet.models.annotator import Outputs
from irmanet.models.retrieval import NO_CLASS, Entry, Index, Ranking
from irmanet.runs.layout import uploads
from tests.harness import metrics_of
from tests.runs.comparison.synthetic import PATIENT, scored, scores_of


def by_scikit_learn(folder):
    """Each class's metrics, from the folder's tables alone."""
    rows = [row for row in read_csv(folder / "predictions.csv") if row.get("unknown") != "*"]
    given = {row["image_id"]: row for row in read_csv(folder / "probabilities.csv")}
    metrics = {}
    for label in {label for row in rows for label in row["truth"].split("|") if label}:
        known = [row for row in rows if label not in row.get("unknown", "").split("|")]
        true, said = ([label in row[key].split("|") for row in known] for key in ("truth", "prediction"))
        metrics[label] = {
            "f1": sk.f1_score(true, said),
            "sensitivity": sk.recall_score(true, said),
            "specificity": sk.recall_score(true, said, pos_label=False),
        }
        if f"p_{label}" in given[rows[0]["image_id"]]:
            values = [float(given[row["image_id"]][f"p_{label}"]) for row in known]
            metrics[label]["auroc"] = sk.roc_auc_score(true, values)
            metrics[label]["average_precision"] = sk.average_precision_score(true, values)
    return metrics


def assert_equal_to_scikit_learns(folder, metrics, prefix=""):
    expected, table = by_scikit_learn(folder), {row["class"]: row for row in read_csv(folder / "classes.csv")}
    for name in MACRO_MEANS:
        values = {label: row[name] for label, row in expected.items() if name in row}
        assert {label: float(table[label][name]) for label in values} == pytest.approx(values, abs=1e-12)
        assert metrics[prefix + name] == pytest.approx(np.mean([*values.values()]), abs=1e-12)


@pytest.mark.parametrize(("classes", "multilabel"), [(2, False), (40, False), (3, True)])
def test_every_metric_is_scikit_learns_on_the_written_probabilities(tmp_path, classes, multilabel):
    scheme, scores = scored(tmp_path, classes, images=90, multilabel=multilabel)
    EvaluationReport(scores, scheme, Terms()).write(tmp_path / "run")
    assert_equal_to_scikit_learns(tmp_path / "run", scores.metrics)
    assert f"AUROC {scores.metrics['auroc']:.3f}" in (tmp_path / "run/classes.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("classes", "multilabel", "errors"),
    [(2, False, "confusion.png"), (40, False, "confusion.png"), (3, True, "label_errors.png")],
)
def test_the_plots_are_drawn(tmp_path, pictures, classes, multilabel, errors):
    scheme, scores = scored(tmp_path, classes, images=90, multilabel=multilabel)
    EvaluationReport(scores, scheme, Terms()).draw(tmp_path / "run", with_images=False)
    drawn = {path.name: np.asarray(Image.open(path)) for path in (tmp_path / "run").iterdir()}
    assert drawn.keys() == {"roc_pr.png", "reliability.png", errors}
    assert all(np.ptp(pixels, axis=2).any() for pixels in drawn.values())  # Only the data is in colour.


def test_a_run_has_the_metrics_for_test_and_validation(trained):
    metrics = metrics_of(trained("forest"))
    assert_equal_to_scikit_learns(trained("forest"), metrics, "test/")
    assert {f"val/{name}" for name in MACRO_MEANS} < metrics.keys()


def test_sample_f1_and_accuracy_leave_unknown_labels_out(tmp_path):
    scheme, scores = scored(tmp_path, 3, multilabel=True)
    true, said = (
        [[c in getattr(i, key) and c not in i.unknown for c in scheme.columns] for _, i in scores.labelled]
        for key in ("truth", "prediction")
    )
    expected = sk.f1_score(true, said, average="samples", zero_division=1)
    assert scores.metrics["sample_f1"] == pytest.approx(expected)
    assert scores.metrics["accuracy"] == pytest.approx(sk.accuracy_score(true, said))


def test_a_test_of_one_class_has_no_means_and_no_nan(tmp_path, pictures):
    scheme = Scheme(name="column", column="part")
    scores = scores_of([("a", "a"), ("a", "b")], tmp_path, scheme)
    EvaluationReport(scores, scheme, Terms()).write(tmp_path / "run")
    assert not scores.metrics.keys() & MACRO_MEANS
    assert "NaN" not in json.dumps(scores.metrics)


def test_patients_are_stored_as_numbers_that_no_server_gets(tmp_path):
    scheme, scores = scored(tmp_path, 2, images=7)
    EvaluationReport(scores, scheme, Terms()).write(tmp_path / "run", with_images=False)
    assert "".join(row["group"] for row in read_csv(tmp_path / "run/patient_groups.csv")) == "0001112"
    assert not any(PATIENT.encode() in path.read_bytes() for path in (tmp_path / "run").iterdir())
    assert "patient_groups.csv" not in uploads(names=True, pictures=True)
    assert "probabilities.csv" not in uploads(names=False, pictures=True)


def test_many_probabilities_are_not_held_in_memory():
    batch = np.random.default_rng(0).random((256, 500), dtype=np.float32)
    tracemalloc.start()
    probabilities = Probabilities(list(map(str, range(500))))
    for _ in range(80):
        probabilities.append(batch)
    column, peak = probabilities.column(7), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * batch.nbytes
    assert (column == np.tile(batch[:, 7], 80)).all()


@pytest.mark.parametrize(
    ("truth", "unknown", "right"),
    [("a|c", "", "1100"), ("", "", "0010"), ("", "a", "1010"), ("c", "a", "0000")],
)
def test_a_multilabel_match_is_right_if_it_shares_a_label_or_both_have_none(truth, unknown, right):
    entries = [Entry(str(at), "", label, None, None, None) for at, label in enumerate(["a", "a|b", "", None])]
    embeddings = torch.tensor([[1, at] for at in range(4)], dtype=torch.float32)
    index = Index(
        entries,
        embeddings,
        torch.full([4], NO_CLASS),
        Ranking(top_classes=None, weighted=False, distance="euclidean"),
        "",
    )
    scheme, query = Scheme(name="multilabel", columns=list("abc")), Record("query", "", Path(), {})
    scorer = RetrievalScorer(
        index, scheme, list("abc"), [query], [LabelSet(label_set(scheme, truth), frozenset(unknown))]
    )
    scorer.search(Outputs(embeddings[:1], torch.ones(1, 3), torch.zeros(1)))
    assert "".join(str(int(match)) for match in scorer.right[0]) == right
    assert scorer.metrics()["accuracy"] == int(right[0])
