import re
from dataclasses import replace
from statistics import fmean

import pytest

from irmanet.core.files import read_csv
from irmanet.evaluation.reporting import write_tables
from irmanet.irma import Terms
from irmanet.runs.comparison import report
from irmanet.runs.comparison.layout import compare
from irmanet.runs.comparison.measures import MEASURES, usual_measure
from irmanet.runs.comparison.results import RunResult
from irmanet.runs.comparison.tables import Section
from tests.harness import AUTOENCODER, metrics_of
from tests.runs.comparison.synthetic import scored


@pytest.fixture
def result(tmp_path):
    def make(model, seed=0, multilabel=False, skill=1.5):
        folder = tmp_path / f"{model}-{seed}"
        scheme, scores = scored(tmp_path, 3, 120, multilabel, seed, skill)
        write_tables(folder, scores, scheme, Terms())
        metrics = {f"test/{name}": value for name, value in scores.metrics.items()}
        factors = {"model": model, "scheme": scheme.name}
        return RunResult(folder, model, "FINISHED", factors, seed, scheme, metrics, "data", "aaaaaa", False)

    return make


def sections_of(*runs, measure=None):
    return [Section(part) for part in compare(runs, MEASURES[measure] if measure else usual_measure(runs))]


@pytest.mark.parametrize("multilabel", [False, True])
def test_every_format_has_the_means_over_seeds_unasked(result, tmp_path, capsys, multilabel):
    runs = [result("forest", seed, multilabel) for seed in (0, 1)]
    sections = sections_of(*runs)
    report.print_report(sections)
    report.write_report_page(tmp_path / "page.html", sections)
    report.write_cells(tmp_path / "cells.csv", sections)
    [cell] = read_csv(tmp_path / "cells.csv")
    assert cell["measure"] == ("sample F1" if multilabel else "accuracy")
    texts = capsys.readouterr().out, (tmp_path / "page.html").read_text("utf-8")
    for name in ("auroc", "average_precision", "f1", "sensitivity", *["sample_f1"] * multilabel):
        mean = fmean(run.metrics[f"test/{name}"] for run in runs)
        assert float(cell[f"{name}_low"]) < float(cell[name]) == pytest.approx(mean)
        for text in (*texts, report.markdown(sections), report.latex(sections)):
            assert (f"{100 * mean:.1f} " if name == "sensitivity" else f"{mean:.3f} ") in text


@pytest.mark.parametrize("measure", ["auroc", "f1", "sample_f1", "accuracy"])
def test_a_better_model_is_called_better_by_each_measure(result, measure):
    runs = result("a", 0, True, skill=0.5), result("b", 1, True, skill=2)
    text = report.markdown(sections_of(*runs, measure=measure))
    assert re.search(r"\| b \| \+[\d.]+ \[\+.*better \|\n\nPaired by patient", text)


def test_an_older_run_says_that_it_lacks_them_and_borrows_the_patients(result):
    new, old = result("new"), result("old", 1)
    for name in ("probabilities.csv", "patient_groups.csv"):
        (old.folder / name).unlink()
    old = replace(old, metrics={"test/accuracy": old.metrics["test/accuracy"]})
    assert "over the test images" in report.markdown(sections_of(old))
    both = report.markdown(sections_of(old, new))
    assert ("| old | older run | older run |" in both, "Paired by patient" in both) == (True, True)
    assert "| old | older run: no such measure |" in report.markdown(sections_of(old, new, measure="auroc"))


@pytest.mark.slow
@pytest.mark.parametrize(("share", "side"), [(0.3, "test"), (0, "val")])
def test_a_sweep_over_the_training_fraction_gives_a_learning_curve(work, irmanet, archive, share, side):
    data = ("data=table", f"data.file={archive}", "data.split=none", f"split.test={share}")
    irmanet(
        "train",
        "-m",
        *AUTOENCODER[1:],
        *data,
        "trainer.max_epochs=1",
        "split.train_fraction=0.5,1",
        "hydra.sweep.dir=sweep",
    )
    shown = irmanet("report", "sweep", "--measure=f1", "--out=page.html", "--out=cells.csv").out
    curve = shown.partition("Learning curve")[2]
    for fraction, run in zip(("0.5", "1"), sorted(work.glob("sweep/*fraction*")), strict=True):
        metrics = metrics_of(run)
        assert re.search(rf" {fraction} +{metrics['train/images']} +{metrics[f'{side}/f1']:.3f}", curve)
    assert ("no test images" in shown, "none:" in shown) == (not share, False)
    assert "The learning curves" in (work / "page.html").read_text("utf-8")
