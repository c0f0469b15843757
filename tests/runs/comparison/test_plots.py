"""The overlaid ROC and precision-recall curves, and a report's plots as PDF and SVG."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.metrics import average_precision_score, roc_auc_score

from irmanet.errors import IrmanetError
from irmanet.evaluation.reporting import write_tables
from irmanet.irma import Terms
from irmanet.runs.comparison.layout import compare
from irmanet.runs.comparison.measures import MEASURES
from irmanet.runs.comparison.plots import KINDS, overlays
from irmanet.runs.comparison.report import write_plots
from irmanet.runs.comparison.results import RunResult
from irmanet.runs.comparison.tables import Section
from tests.runs.comparison.synthetic import scored


@pytest.fixture
def result(tmp_path):
    """Makes a run, and gives its scores beside it."""

    def make(model, classes=2, seed=0, skill=1.0, multilabel=False, **factors):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        scheme, scores = scored(tmp_path, classes, 90, multilabel, seed, skill)
        write_tables(folder, scores, scheme, Terms())
        metrics = {f"test/{name}": value for name, value in scores.metrics.items()}
        factors = {"model": model, "scheme": "part", **factors}
        run = RunResult(folder, model, "FINISHED", factors, seed, scheme, metrics, "data", "aaaaaa", False)
        return run, scores

    return make


def sections_of(runs, positive=None):
    return [Section(part) for part in compare(runs, MEASURES["accuracy"], positive=positive)]


def texts_in(svg):
    return [text.text for text in ElementTree.parse(svg).findall(".//{*}text")]


def sklearn_area(area, scores, positive):
    each = []
    for number, label in enumerate(scores.probabilities.classes):
        known = [at for at, i in enumerate(scores.images) if i.truth is not None and label not in i.unknown]
        true = [label in scores.images[at].truth.split("|") for at in known]
        each += [area(true, scores.probabilities.column(number)[known])] * (positive in (None, label))
    return np.mean(each)


@pytest.mark.parametrize(
    ("classes", "multilabel", "positive"), [(2, False, "class 001"), (4, False, None), (3, True, None)]
)
def test_each_curve_and_its_legend_have_scikit_learns_area(result, classes, multilabel, positive):
    models = {
        "_weak": [result("_weak", classes, 1, 0.4, multilabel)],
        "good (2 runs)": [result("good", classes, seed, 1.0, multilabel) for seed in (2, 3)],
    }
    [section] = sections_of([run for seeds in models.values() for run, _ in seeds], positive)
    [overlay] = overlays(section)
    for plot, area in ((overlay.roc, roc_auc_score), (overlay.precision_recall, average_precision_score)):
        plot.draw(figure := Figure())
        [panel], [legend] = figure.axes, figure.legends
        assert panel.get_title() == f"part ({f'finding: {positive}' if positive else 'macro mean'})"
        for (name, seeds), line, text in zip(models.items(), panel.lines[1:], legend.texts, strict=True):
            expected = np.mean([sklearn_area(area, scores, positive) for _, scores in seeds])
            across, up = line.get_path().vertices.T
            assert np.trapezoid(up, across) == pytest.approx(expected, abs=0.002)
            assert re.match(rf"{re.escape(name)}:?\s\w+ {expected:.3f} \[", text.get_text())


def test_runs_from_separate_tables_share_one_plot_in_which_no_two_look_alike(result):
    settings = [(lr, size, seed) for lr in "123" for size in "12" for seed in "12"]
    runs = [result("net", **dict(zip(("a.lr", "a.size", "a.x"), one, strict=True)))[0] for one in settings]
    [section] = sections_of(runs)
    [overlay] = overlays(section)
    assert len(section.comparison.grids) > 1
    assert set(overlay.models) == {"a.lr={}, a.size={}, a.x={}".format(*one) for one in settings}
    overlay.roc.draw(figure := Figure())
    assert len({(line.get_color(), str(line._dash_pattern)) for line in figure.axes[0].lines[1:]}) == 12


def test_names_stay_text_and_plots_of_two_test_sets_say_which_they_show(result, tmp_path):
    name = "<b>$a^$&\x07"
    runs = [result(name)[0], replace(result("b")[0], test_set="bbbbbb")]
    write_plots(tmp_path / "roc.svg", sections_of(runs), ["roc"])
    texts = " ".join(texts_in(tmp_path / "roc.svg"))
    assert all(part in texts for part in ("<b>$a^$&: AUROC", "test set aaaaaa", "test set bbbbbb"))


def test_runs_without_probabilities_give_no_curve_and_no_empty_file(result, tmp_path):
    old = result("old")[0]
    (old.folder / "probabilities.csv").unlink()
    old = replace(old, metrics={"test/accuracy": 0.5})
    [overlay] = overlays(sections_of([old, result("new")[0]])[0])
    assert list(overlay.models) == ["new"]
    with pytest.raises(IrmanetError, match="need test probabilities"):
        write_plots(tmp_path / "roc.pdf", sections_of([old]), ["roc"])
    write_plots(tmp_path / "all.svg", sections_of([old]), KINDS)
    assert "Test accuracy in %" in texts_in(tmp_path / "all.svg")


def test_the_command_writes_all_plots_or_the_chosen_one(work, irmanet, trained):
    runs = trained("forest"), trained("autoencoder")
    irmanet("report", *runs, "--out=all.PDF")
    pdf = (work / "all.PDF").read_bytes()
    assert (b"/Count 3" in pdf, b"/FontFile2" in pdf, b"/Type3" in pdf) == (True, True, False)
    irmanet("report", *runs, "--plot=roc", "--out=roc.svg")
    texts = texts_in(work / "roc.svg")
    assert ("Sensitivity" in texts, "Precision" in texts) == (True, False)
    assert [text.partition(":")[0] for text in texts if "AUROC" in text] == ["autoencoder", "forest"]
    assert "--out roc.pdf" in irmanet("report", *runs, "--plot=roc", expect=1).err
