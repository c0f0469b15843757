import re
import shutil
from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from irmanet.cli import report as command
from irmanet.core.files import read_csv, write_csv
from irmanet.evaluation.plots import confusion_matrix
from irmanet.irma import Scheme
from irmanet.runs.comparison import report
from irmanet.runs.comparison.layout import compare, why_uncompared
from irmanet.runs.comparison.measures import MEASURES
from irmanet.runs.comparison.plots import KINDS, axis_limits
from irmanet.runs.comparison.results import RunResult, read_results
from irmanet.runs.comparison.tables import Section
from irmanet.runs.folder import Run
from tests.harness import AUTOENCODER, metrics_of

QUICK = (*AUTOENCODER, "trainer.max_epochs=1")


@pytest.fixture
def result(tmp_path):
    """A run that gets the first ``right`` of 100 images right."""

    def make(option, right, val=0.5, status="FINISHED", test_set="aaaaaa", official=False, seed=0, **factors):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        rows = [[f"{at:03}", "a", "a" if at < right else "b"] for at in range(100)]
        write_csv(folder / "predictions.csv", ["image_id", "truth", "prediction"], rows)
        metrics = {"test/accuracy": right / 100, **({"val/accuracy": val} if val else {})}
        factors = {"model": "forest", "input": option, "scheme": "irma", **factors}
        finished = metrics if status == "FINISHED" else {}
        return RunResult(
            folder, option, status, factors, seed, Scheme(name="irma"), finished, "data", test_set, official
        )

    return make


def text_of(*runs, baseline=None):
    return report.markdown([Section(part) for part in compare(runs, MEASURES["accuracy"], baseline)])


def test_only_a_clear_difference_is_called_better(result):
    runs = result("padded", 62), result("original", 60), result("clahe", 80), result("nlmeans", 45)
    text = text_of(*runs)
    assert re.search(r"\| clahe \| \+20.0 \[.*\] p\\<0.01 better \|", text)
    assert re.search(r"\| nlmeans \| -15.0 \[.*\] p\\<0.01 worse \|", text)
    assert re.search(r"\| padded \| \+2.0 \[.*\] p=0.\d\d \|", text)
    assert "| original | -20.0" in text_of(*runs, baseline=str(runs[2].folder))


def test_the_best_is_chosen_on_validation_or_not_at_all(result):
    assert "| input=clahe | 90.0 | 50.0 |" in text_of(
        result("original", 99, val=0.8), result("clahe", 50, 0.9)
    )
    assert "none: no common validation" in text_of(result("original", 99, val=None), result("clahe", 50))


def test_each_of_the_best_spells_out_its_settings_and_every_run_has_its_folder(result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [
        result("padded", 60, 0.9, **{"model.dropout": "0.2", "recipe.lr": "0.001"}),
        result("padded", 70, 0.9, **{"model.dropout": "0.484", "recipe.lr": "0.000188"}),
        *(result("padded", 80, seed=seed, **{"model.dropout": "0.3", "recipe.lr": "0.1"}) for seed in (0, 1)),
    ]
    text = text_of(*runs)
    assert "| model.dropout=0.2, recipe.lr=0.001 (tied) | 90.0 | 60.0 | 0 |" in text
    assert "| model.dropout=0.484, recipe.lr=0.000188 (tied) | 90.0 | 70.0 | 1 |" in text
    assert "| model.dropout=0.3, recipe.lr=0.1 | 2 3 |" in text


def test_seeds_are_averaged_and_unfinished_runs_show(result):
    text = text_of(
        result("original", 60), *[result("original", 70, seed=1)] * 2, result("clahe", 0, status="KILLED")
    )
    assert re.search(r"\| original \| 65.0 \[.*\]; 2 runs ± 7.1 \|", text)
    assert "| clahe | killed |" in text
    assert "original (so far)" in text


def test_different_test_sets_are_never_pooled(result):
    text = text_of(result("original", 60), result("original", 80, test_set="bbbbbb"))
    assert (text.count("\n## "), "2 runs" in text, "Change" in text) == (1, False, False)


def test_models_are_compared_although_their_inputs_and_recipes_differ(result):
    text = text_of(result("padded", 60), result("clahe", 80, model="inception_v3", recipe="default"))
    assert "| inception_v3 | +20.0" in text


def test_published_figures_appear_only_on_the_official_split(result):
    assert "48.67" not in text_of(result("padded", 60), result("original", 60))
    assert "| padded | 48.67 |" in text_of(
        result("padded", 60, official=True), result("original", 60, official=True)
    )
    assert "| forest | 48.67 |" in text_of(result("padded", 60, official=True))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.lists(st.tuples(*[st.sampled_from("12")] * 4), min_size=2, max_size=6, unique=True))
def test_a_named_run_is_compared_with_every_other_run_of_its_scheme(result, choices):
    runs = [
        result(option, 50, model=model, **{"recipe.lr": lr, "recipe.batch_size": size})
        for option, model, lr, size in choices
    ]
    [comparison] = compare(runs, MEASURES["accuracy"], str(runs[0].folder))
    [grid] = comparison.grids
    assert [cell.runs for (row, _), cell in grid.cells.items() if row == grid.baseline] == [runs[:1]]
    assert len(grid.changes) == len(runs) - 1


def test_runs_that_differ_in_two_settings_at_once_are_compared(result):
    runs = [result("padded", 20 * n, **{"recipe.lr": f"0.{n}", "input.size": f"{n}00"}) for n in (1, 2)]
    assert "| 0.2, 200 | +20.0" in text_of(*runs)


def test_a_baseline_that_meets_nothing_has_a_reason(result):
    def reason(*runs, baseline=None):
        baseline = baseline or str(runs[0].folder)
        return why_uncompared(compare(runs, MEASURES["accuracy"], baseline), baseline)

    base, killed = result("original", 60), result("clahe", 0, status="KILLED")
    for other in (killed, result("clahe", 70, test_set="bbbbbb"), result("clahe", 70, scheme="anatomical")):
        assert "no run with other settings" in reason(base, other)
    assert reason(killed, base) == "it has no test accuracy"
    assert "no other row" in reason(base, killed, baseline="original")
    assert reason(base, result("original", 60), result("clahe", 70)) is None


def test_an_extended_run_is_compared_with_its_parent(work, irmanet, trained):
    parent = shutil.copytree(trained("autoencoder"), "outputs/runs/parent")
    assert "Nothing was compared" in irmanet("report", "outputs", "--baseline", parent, "--out=a.md").err
    irmanet("resume", parent, "trainer.max_epochs=5")
    irmanet("train", *AUTOENCODER, "trainer.max_epochs=5")
    ended = irmanet("report", "outputs", "--baseline", parent, "--out=a.md")
    changes = ended.out.partition("Change from trainer.max_epochs=4")[2]
    assert re.search(r"\n 5 +[+-].*\n 5 \(from 4\) +[+-]", changes)
    assert "Nothing was compared" not in ended.err


def test_a_run_with_a_trainer_flag_is_not_taken_for_a_repetition(work, trained):
    run = Run(shutil.copytree(trained("autoencoder"), work / "run"))
    run.update(id="other")
    config = run.stored_config
    config["trainer"]["min_epochs"] = 3
    run.reconfigure(config, held=False)
    plain, flagged = read_results([trained("autoencoder"), run.path])
    assert flagged.factors == plain.factors | {"trainer.min_epochs": "3"}


@pytest.mark.parametrize("right", [0, 1, 99, 100])
@pytest.mark.parametrize(("measure", "most"), [("accuracy", 100), ("error", 1)])
def test_an_axis_shows_only_possible_values(result, right, measure, most):
    run = result("padded", 0)
    rows = [
        [at, "1121-120-421-700", "1121-120-421-700" if at < right else "2222-222-222-222"]
        for at in range(100)
    ]
    write_csv(run.folder / "predictions.csv", ["image_id", "truth", "prediction"], rows)
    run = replace(run, metrics={"test/accuracy": 0, "test/irma_error_mean": 0})
    [comparison] = compare([run], MEASURES[measure])
    [grid] = comparison.grids
    low, high = axis_limits(Section(comparison), grid, "irma")
    estimate = grid.cells["forest", "irma"].estimate
    assert 0 <= low <= estimate.low * most < estimate.high * most <= high <= most


def test_the_confusion_matrix_keeps_its_cells_legible_at_193_classes():
    labels = [f"class {number}" for number in range(193)]
    assert (
        min(
            confusion_matrix(
                [(label, label) for label in labels], dict(zip(labels, labels, strict=True))
            ).size
        )
        > 193 * 20
    )


@pytest.mark.slow
def test_a_report_pivots_on_what_was_swept_and_repeats_the_runs_figures(work, irmanet):
    irmanet("train", "-m", *QUICK, "features=hog,raw", "features.size=8,16", "hydra.sweep.dir=sweep")
    irmanet("train", *QUICK, "features=raw", "seed=1", "hydra.run.dir=sweep/again")
    irmanet("train", *QUICK, "features=raw", "model.dropout=0.5", "split.folds=2", "hydra.run.dir=other")
    table = irmanet("report", "sweep", "--out", "cells.csv").out
    assert re.search(r"input +features.size=8 +features.size=16", table)
    cell = next(
        row for row in read_csv(work / "cells.csv") if (row["input"], row["features.size"]) == ("raw", "16")
    )
    runs = [
        metrics_of(run) for run in (*work.glob("sweep/features.size=16,features=raw*"), work / "sweep/again")
    ]
    assert cell["runs"] == "2"
    assert float(cell["mean"]) == pytest.approx(fmean(run["test/retrieval_irma_error_mean"] for run in runs))
    both = irmanet("report", "sweep", "other", "--measure", "error", "--out", "both.md").out
    assert ("3 runs" in both, "model.dropout=0.5" in both, "folds 0." in both) == (False, True, True)


def test_runs_on_mended_labels_are_not_paired(work, irmanet, archive):
    table = (*QUICK[1:], "data=table", f"data.file={archive}", "scheme=column", "scheme.column=part")
    rows = [[row["image"], row["split"], row["irma_code"][9]] for row in read_csv(archive)]
    for name in ("before", "after"):
        write_csv(archive, ["image", "split", "part"], rows)
        irmanet("train", *table, f"hydra.run.dir={name}")
        rows[12][2] = ""
    assert irmanet("report", "before", "after", "--out=a.md").out.count("(test set ") == 2


def test_users_text_stays_text_in_every_output(work, irmanet, archive):
    name = "<b>&a|_x"
    rows = [[row["image"], f"={row['irma_code'][9]}<b>$^$"] for row in read_csv(archive)]
    folder = archive.parent.rename(work / f"={name}")
    write_csv(folder / "labels.csv", ["image", name], rows)
    table = ("data=table", f"data.file={folder}/labels.csv", "scheme=column", f"scheme.column='{name}'")
    irmanet("train", *QUICK[1:], *table, "hydra.run.dir=run")
    outputs = [f"--out=report.{suffix}" for suffix in ("html", "md", "tex", "csv")]
    assert f"={name}" in irmanet("report", "run", *outputs).out
    page, markdown, latex, cells = ((work / output[6:]).read_text() for output in outputs)
    assert "<b>" not in page
    assert "&lt;b&gt;&amp;a|_x" in page
    assert not re.search(r"<script|https?:|href", page)
    assert r"\<b\>\&a\|\_x" in markdown
    assert r"\textless{}b\textgreater{}\&a\textbar{}\_x" in latex
    for text in (cells, (work / "run/predictions.csv").read_text(), (work / "run/classes.csv").read_text()):
        assert "'=" in text
        assert not re.search(r"(^|[,\n\"])=", text)


def test_edited_predictions_are_named_and_not_reported(work, irmanet, trained):
    file = shutil.copytree(trained("autoencoder"), work / "run") / "predictions.csv"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:4]))
    assert "predictions.csv has changed" in irmanet("report", "run", expect=1).err


def test_the_command_offers_every_measure_and_plot():
    assert command._PLOTS == KINDS
    assert list(command._MEASURES) == list(MEASURES)
