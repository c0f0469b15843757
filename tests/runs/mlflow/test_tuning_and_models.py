"""A tuning's ranking and winner in MLflow and in `irmanet runs`, and runs outside their output root."""

import shutil

import pytest

from irmanet.core.files import write_json
from irmanet.runs.mlflow import winner
from irmanet.runs.mlflow.finding import remember
from irmanet.runs.mlflow.tags import BEST_TAG, DESCRIPTION_TAG, model_name
from irmanet.runs.mlflow.ui import newest_view
from tests.cli.test_runs_and_rm import entries
from tests.runs.mlflow.test_changes_in_mlflow import publish

METRIC = "val/irma_error_mean"


@pytest.fixture
def trial(work, new_run):
    """Makes a trial with this validation error. The worse that is, the better is its test accuracy."""
    write_json(work / "outputs/runs/lr/search.json", {"format": 2, "metric": METRIC, "sweeper": {}})

    def make(number, error):
        run = new_run(f"lr/trial-{number}", sweep="lr", swept={"seed": "0"})
        run.update(name=f"trial={number},seed=0")
        write_json(run.path / "metrics.json", {METRIC: error, "test/accuracy": error})
        return run

    return make


def best_in(client):
    return [run.info.run_name for run in client.search_runs(["1"], f"tags.`{BEST_TAG}` = 'true'")]


def test_the_one_winner_is_the_best_on_validation_in_mlflow_and_in_the_list(trial, client, irmanet):
    for number, (error, best) in enumerate([(0.5, 0), (0.7, 0), (0.2, 2), (0.2, 2)]):
        publish(trial(number, error))
        assert best_in(client) == [f"trial={best},seed=0"]
    view = newest_view(client)
    assert (view.search["orderByKey"], view.search["orderByAsc"]) == (f"metrics.`{METRIC}`", True)
    assert not [column for column in view.table["selectedColumns"] if "test/" in column]
    assert {metric.key for model in client.search_logged_models(["1"]) for metric in model.metrics} == {
        METRIC
    }
    listed = list(entries(irmanet("runs").out).values())
    assert all(f"{METRIC} 0." in entry for entry in listed)
    assert [entry.endswith("BEST TRIAL, test accuracy 20.0%") for entry in listed] == [0, 0, 1, 0]
    assert sum("accuracy" in entry for entry in listed) == 1


def test_the_table_holds_one_tuning_although_anothers_folder_has_its_name(work, trial, new_run, client):
    shutil.copytree(work / "outputs/runs/lr", work / "outputs/runs/knees/lr")
    publish(new_run("knees/lr/trial-0", sweep="lr", started=1))
    newest = trial(0, 0.5)
    newest.update(started=2)
    shown = publish(newest)
    selected = client.search_runs(["1"], newest_view(client).search["searchFilter"])
    assert [run.info.run_id for run in selected] == [shown]


def test_a_run_that_extends_a_trial_is_not_ranked(trial, client):
    publish(trial(0, 0.5))
    longer = trial(1, 0.1)
    continues = {"run": "lr-trial-0", "name": "trial=0", "fold": 0, "max_epochs": 2, "max_steps": 0}
    longer.reconfigure(longer.stored_config | {"continues": continues}, held=False)
    publish(longer)
    assert best_in(client) == ["trial=0,seed=0"]


def test_a_better_trial_that_ends_at_the_same_time_keeps_the_tag(trial, client, monkeypatch):
    def overtaken(*arguments, move=winner._move_tag):
        monkeypatch.setattr(winner, "_move_tag", move)
        publish(trial(1, 0.1))
        move(*arguments)

    monkeypatch.setattr(winner, "_move_tag", overtaken)
    publish(trial(0, 0.5))
    assert best_in(client) == ["trial=1,seed=0"]


def test_a_stopped_job_gives_the_command_for_its_whole_sweep(work, new_run, client):
    run = new_run("grid/job", sweep="grid", status="KILLED")
    (run.path / "metrics.json").unlink()
    run.update(status="KILLED")
    write_json(work / "outputs/runs/grid/sweep.json", {"format": 1, "launcher": {}})
    assert f"irmanet resume {run.path.parent} `" in client.get_run(publish(run)).data.tags[DESCRIPTION_TAG]


def test_a_model_has_its_runs_name_and_results(work, new_run, client):
    run = new_run(work / "100%/v1.2")
    publish(run)
    [model] = client.search_logged_models(["1"])
    assert (model.name, model.params["model"]) == ("100_-v1_2 autoencoder", "autoencoder")
    assert {m.key: m.value for m in model.metrics}["test/accuracy"] == run.metrics()["test/accuracy"]
    client.create_logged_model("1", model_name("/:.%\"'"))


def test_the_setting_that_the_two_newest_runs_differ_in_comes_first(new_run, client):
    older = {"dropout": 0.4, "batch_size": 4, "hidden": [8, 8, 8, 8], "max_width": 999}
    for started, (model, seed) in enumerate([(older, 1), ({}, 0), ({"mlp": {"lr": 0.5}}, 0)], start=1):
        run = new_run(str(started), started=started)
        stored = run.stored_config["model"]
        publish(run, seed=seed, model=stored | model | {"mlp": stored["mlp"] | model.get("mlp", {})})
    columns = newest_view(client).table["selectedColumns"]
    assert next(column for column in columns if column.startswith("params")) == "params.`model.mlp.lr`"
    assert columns.index("params.`model.mlp.lr`") < columns.index("metrics.`test/accuracy`")


def test_runs_outside_outputs_are_listed_also_after_a_move(work, new_run, irmanet, monkeypatch):
    for name in ("parts", "gone"):
        publish(new_run(work / name))
    shutil.rmtree("gone")
    remember("0" * 32, new_run(work / "on a server"), work / "outputs")
    assert list(entries(irmanet("runs").out)) == ["'on a server'", "parts"]
    assert "in other folders: 'on a server', parts" in irmanet("runs", "outputs", expect=1).err
    (copy := work / "copy").mkdir()
    for name in ("outputs", "parts"):
        shutil.move(name, copy)
    monkeypatch.chdir(copy)
    assert "parts" in entries(irmanet("runs").out)
