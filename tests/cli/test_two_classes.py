"""The commands on a task of two classes, and on its cross-validation."""

import re
import shutil
from contextlib import chdir

import pytest

from irmanet.core.files import read_csv, write_csv
from irmanet.errors import IrmanetError
from irmanet.methods.training_plan import TrainingPlan
from irmanet.models.annotator import Annotator
from irmanet.runs.folder import Run
from irmanet.runs.ranking import Ranking
from tests.harness import AUTOENCODER, metrics_of, query, state_of

TASK = (
    *AUTOENCODER[1:],
    "data=table",
    "data.file=archive/labels.csv",
    "scheme=column",
    "scheme.column=state",
)
NAMED = ("scheme.positive=fracture", "split.folds=2")


@pytest.fixture(scope="module")
def home(tmp_path_factory, irmanet, demo_table, warm):
    """The runs ``named``, with a finding and two folds, and ``unnamed``, each with what it printed."""
    home = warm(tmp_path_factory.mktemp("two-classes"))
    table = shutil.copytree(demo_table.parent, home / "archive") / "labels.csv"
    rows = [  # Nothing in an image shows its label, so that the finding is often missed.
        [row["image"], row["split"], "normal" if at % 3 else "fracture", "FM"[at % 2]]
        for at, row in enumerate(read_csv(table))
    ]
    write_csv(table, ["image", "split", "state", "sex"], rows)
    with chdir(home):
        for name, more in {"named": NAMED, "unnamed": ()}.items():
            shown = irmanet("train", *TASK, *more, f"hydra.run.dir={name}").out
            (home / f"{name}.txt").write_text(shown, "utf-8")
    return home


@pytest.fixture(autouse=True)
def _at_home(home, monkeypatch):
    monkeypatch.chdir(home)


def sensitivity_in(folder):
    """Of the finding, counted in the predictions."""
    rows = read_csv(folder / "predictions.csv")
    found = [row["prediction"] == "fracture" for row in rows if row["truth"] == "fracture"]
    return sum(found) / len(found)


def test_a_run_stores_and_logs_the_findings_metrics(home):
    metrics, run = metrics_of(home / "named"), state_of(home / "named")["mlflow_run_id"]
    assert metrics["test/sensitivity"] == sensitivity_in(home / "named") != metrics["test/macro_sensitivity"]
    logged = f"SELECT value FROM metrics WHERE key = 'test/sensitivity' AND run_uuid = '{run}'"
    assert query(home / "outputs/mlflow.db", logged) == [(metrics["test/sensitivity"],)]


def test_the_class_page_says_whose_its_metrics_are(home):
    named, unnamed = ((home / run / "classes.html").read_text("utf-8") for run in ("named", "unnamed"))
    assert re.search(
        rf"finding <b>fracture</b>:\s.*sensitivity {sensitivity_in(home / 'named'):.1%}", named, re.S
    )
    assert "Macro means" in unnamed


def test_the_closing_table_names_the_finding_or_says_that_there_is_none(home):
    named, unnamed = ((home / f"{run}.txt").read_text("utf-8") for run in ("named", "unnamed"))
    assert re.search(r"sensitivity +specificity +finding.*\n.*\n.* fracture ", named)
    assert ("macro mean" in named, "macro mean" in unnamed, "sensitivity" in unnamed) == (False, True, False)


def test_the_closing_table_of_a_cross_validation_has_the_means_and_marks_the_best_fold(home):
    metrics, shown = metrics_of(home / "named"), (home / "named.txt").read_text("utf-8")
    means = [
        f"{metrics[f'cv_mean/{split}/accuracy']:.1%} ± {metrics[f'cv_std/{split}/accuracy']:.1%}"
        for split in ("val", "test")
    ]
    assert re.search(rf"FINISHED +{means[0]} +{means[1]} .* fold {metrics['cv/chosen_fold']} of 2", shown)


def test_an_extended_best_fold_is_marked_and_does_not_win_against_means_of_folds(irmanet):
    assert "of 2 alone, which had validated best" in irmanet("resume", "named", "trainer.max_epochs=5").out
    shown = irmanet("report", "named", "named,max_epochs=5", "--out=extended.md").out
    assert "none: no common validation" in shown


def test_a_fold_that_was_stored_with_macro_means_is_scored_again_on_resuming(home, irmanet, monkeypatch):
    def stopping(plan, *arguments):
        fold(plan, *arguments)
        raise IrmanetError("stopped after the first fold")

    fold = TrainingPlan._fold
    with monkeypatch.context() as without_findings:
        without_findings.setattr(TrainingPlan, "_fold", stopping)
        for module in ("models.annotator.annotator", "methods.training_plan"):
            without_findings.setattr(f"irmanet.{module}.positive_class", lambda *_: None)
        irmanet("train", *TASK, *NAMED, "hydra.run.dir=stopped", expect=1)
    irmanet("resume", "stopped")
    assert metrics_of(home / "stopped") == metrics_of(home / "named")


def test_a_finding_that_is_no_class_is_refused_before_training(home, irmanet):
    ended = irmanet("train", *TASK, "scheme.positive=broken", "hydra.run.dir=refused", expect=1)
    assert "'fracture' and 'normal'. Name one of them" in ended.err
    assert not (home / "refused").exists()


def test_the_report_takes_a_finding_for_a_run_that_has_none(home, irmanet):
    shown = irmanet(
        "report", "unnamed", "--measure=sensitivity", "--positive=fracture", "--out=report.md"
    ).out
    assert re.search(
        rf"finding: fracture.*\n.*\n.*\n autoencoder +{100 * sensitivity_in(home / 'unnamed'):.1f} ", shown
    )


def test_an_evaluation_takes_a_finding_for_a_model_that_has_none(home, irmanet):
    arguments = ("unnamed", "archive/labels.csv", "scheme.positive=fracture", "--by=sex", "--out=evaluation")
    assert irmanet("evaluate", *arguments).out.count("those of the finding 'fracture'") == 2
    right = sensitivity_in(home / "evaluation")
    overall = {r["metric"]: r["value"] for r in read_csv(home / "evaluation/intervals.csv") if not r["class"]}
    assert metrics_of(home / "evaluation")["test/sensitivity"] == float(overall["sensitivity"]) == right
    assert "finding: fracture" in irmanet("report", "evaluation", "--out=evaluation.md").out


def test_runs_that_differ_in_naming_the_finding_make_an_ensemble_that_has_it(home, irmanet):
    assert "the finding 'fracture'" in irmanet("ensemble", "unnamed", "named", "--out=both").out
    assert metrics_of(home / "both")["test/sensitivity"] == sensitivity_in(home / "both")
    assert Annotator.load(home / "both").scheme.positive == "fracture"


def test_the_list_of_runs_gives_a_cross_validations_mean(home, irmanet):
    mean = metrics_of(home / "named")["cv_mean/test/accuracy"]
    assert f"accuracy {mean:.1%}, mean of folds" in irmanet("runs", "named").out


@pytest.mark.parametrize(("stored_format", "name"), [(1, "val/macro_f1"), (2, "val/f1")])
def test_tuning_ranks_by_what_its_metric_meant_when_it_began(home, stored_format, name):
    metrics = Ranking(home, "val/f1", False, stored_format).metrics_of(Run(home / "named"))
    assert metrics["val/f1"] == metrics_of(home / "named")[name]
