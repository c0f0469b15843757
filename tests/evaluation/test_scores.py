import weakref

import numpy as np
import pytest

from irmanet import Annotator
from irmanet.core.files import read_csv
from irmanet.data.label_table import read_label_table
from irmanet.evaluation.scores import score
from irmanet.irma import irma_error
from irmanet.models.annotator import Outputs
from irmanet.models.retrieval import Index
from tests.harness import AUTOENCODER, METHODS, SCHEMES, metrics_of


@pytest.mark.parametrize("method", METHODS)
def test_one_run_reports_all_five_accuracies_of_the_same_predictions(trained, method):
    metrics, rows = metrics_of(trained(method)), read_csv(trained(method) / "predictions.csv")
    for at, axis in enumerate(SCHEMES.split(",")[:4]):
        right = [row["truth"].split("-")[at] == row["prediction"].split("-")[at] for row in rows]
        assert metrics["test/accuracy"] <= metrics[f"test/{axis}_accuracy"] == pytest.approx(np.mean(right))


def test_wildcards_are_marked_wherever_a_result_is_shown(work, irmanet, demo_table):
    closing = irmanet("train", *AUTOENCODER, "decode=wildcards", "hydra.run.dir=run").out
    metrics, rows = metrics_of(work / "run"), read_csv(work / "run/predictions.csv")
    errors = [irma_error(row["truth"], row["prediction"]) for row in rows]
    assert metrics["test/wildcard_error"] == pytest.approx(sum(errors))
    exact = [row["truth"] == row["prediction"].replace("*", "0") for row in rows]
    assert metrics["test/accuracy"] == pytest.approx(np.mean(exact))
    assert not any(name.partition("/")[2].startswith("irma_error") for name in metrics)
    assert not any("*" in row["match"] for row in read_csv(work / "run/matches.csv"))
    for shown in (
        closing,
        irmanet("score", "run/predictions.csv", "run/predictions.csv").out,
        *(irmanet("report", "run", "--measure", m).out for m in ("accuracy", "error", "wildcard_error")),
    ):
        assert "with wildcards" in shown
    irmanet("index", "run", demo_table.parent, "--out", "index")
    irmanet("search", "run", demo_table.parent, "--index", "index", "--out", "found.csv")
    assert "*" not in (work / "found.csv").read_text()
    irmanet("evaluate", "run", demo_table, "--decode", "least_error", "--out", "plain")
    assert "test/irma_error" in metrics_of(work / "plain")
    assert "*" not in (work / "plain/predictions.csv").read_text()


def test_scoring_holds_one_batch_of_probabilities_at_a_time(trained, demo_table):
    annotator, held = Annotator.load(trained("forest")), []
    records = read_label_table(demo_table)[:16]
    rows = [row for _, row in annotator.stream(record.path for record in records)]

    def batches():
        for start in range(0, 16, 4):
            outputs = Outputs.cat(rows[start : start + 4])
            held.append(weakref.ref(outputs.probabilities))
            assert sum(batch() is not None for batch in held) <= 2
            yield outputs

    index, whole = Index.load(trained("forest") / "index"), Outputs.cat(rows)
    assert score(annotator, records, batches(), index).metrics == pytest.approx(
        score(annotator, records, [whole], index).metrics
    )
