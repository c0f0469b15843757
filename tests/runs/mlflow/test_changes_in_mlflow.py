"""A run keeps its one mirror when users rename, delete and add things in MLflow, or name things oddly."""

import math
import sqlite3
from contextlib import closing

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mlflow import MlflowClient, MlflowException
from mlflow.utils import validation

from irmanet.runs.config import RunConfig
from irmanet.runs.mlflow import tags
from irmanet.runs.mlflow.artifacts import Artifacts
from irmanet.runs.mlflow.tags import accepted_name, accepted_text
from irmanet.runs.mlflow.tracker import Tracker
from irmanet.runs.mlflow.ui import newest_view
from irmanet.training.curves import Point, extend_curves
from tests.harness import query

NAMES = st.text("a_@#./: é\n\0\udc80", max_size=6) | st.text("a@", min_size=245, max_size=260)


def publish(run, **changes):
    Tracker(run, RunConfig.parse(run.stored_config | changes)).publish()
    return run.state.mlflow_run_id


def mirrors():
    """The experiment of each MLflow run that is not deleted."""
    joined = "SELECT e.name FROM runs r JOIN experiments e USING (experiment_id)"
    return [name for (name,) in query("outputs/mlflow.db", f"{joined} WHERE r.lifecycle_stage = 'active'")]


@pytest.mark.parametrize("knows_its_id", [True, False])
def test_a_run_goes_on_in_its_renamed_experiment(new_run, client, knows_its_id):
    run_id = publish(run := new_run("run"))
    client.rename_experiment("1", "renamed")
    client.update_run(run_id, name="baseline")
    run.update(mlflow_run_id=run_id if knows_its_id else None)
    assert publish(run) == run_id
    assert (mirrors(), client.get_run(run_id).info.run_name) == (["renamed"], "baseline")


def test_a_run_whose_tag_was_deleted_stays_one_run(new_run, client):
    run_id = publish(run := new_run("run"))
    client.delete_tag(run_id, "irmanet.id")
    assert publish(run) == run_id


def test_a_sweeps_later_jobs_join_its_renamed_experiment(new_run, client):
    publish(new_run("sweep/first", sweep="sweep"))
    client.rename_experiment("1", "renamed")
    publish(new_run("sweep/second", sweep="sweep"))
    assert mirrors() == ["renamed"] * 2


def test_a_sweeps_later_jobs_do_not_follow_a_moved_run(new_run, client):
    publish(new_run("sweep/first", sweep="sweep"))
    with closing(sqlite3.connect("outputs/mlflow.db")) as store, store:
        store.execute("UPDATE runs SET experiment_id = ?", [client.create_experiment("best")])
    publish(new_run("sweep/second", sweep="sweep"))
    assert sorted(mirrors()) == ["best", "irmanet"]


def test_an_extended_run_joins_the_renamed_experiment_and_another_run_does_not(new_run, client):
    publish(new_run("short"))
    client.rename_experiment("1", "renamed")
    continues = {"run": "short", "name": "short", "fold": 0, "max_epochs": 1, "max_steps": 0}
    publish(new_run("long"), continues=continues)
    publish(new_run("other"))
    assert sorted(mirrors()) == ["irmanet", "renamed", "renamed"]


def test_a_deleted_experiment_is_named_and_once_restored_gets_no_second_run(new_run, client, capsys):
    run_id = publish(run := new_run("run"))
    client.delete_experiment("1")
    publish(run)
    assert "mlflow experiments restore --experiment-id 1" in capsys.readouterr().err
    client.restore_experiment("1")
    assert (publish(run), mirrors()) == (run_id, ["irmanet"])


def test_a_run_is_found_behind_a_thousand_newer_experiments(new_run, client, irmanet):
    run_id = publish(run := new_run("run"))
    run.update(mlflow_run_id=None)
    with closing(sqlite3.connect("outputs/mlflow.db")) as store, store:
        store.executemany(
            "INSERT INTO experiments (name, artifact_location, lifecycle_stage, creation_time) "
            "VALUES (?, '', 'active', 9e12)",
            [(f"other {number}",) for number in range(1001)],
        )
    client.create_registered_model("annotator")
    client.create_model_version("annotator", f"runs:/{run_id}/model")
    assert "registered as annotator" in irmanet("rm", run.path, "--yes", expect=1).err
    assert newest_view(client).experiment == "1"


def test_metrics_with_names_that_mlflow_refuses_all_arrive(new_run, client, irmanet):
    run = new_run("run")
    names = ["val_recall@5", "val_recall#5", "val_recall_5", "val_" + "x" * 300, "val_a/../b", "val_f1//"]
    extend_curves(
        run.path / "curves.csv", [Point(name, 1, 100 + number, 1) for number, name in enumerate(names)]
    )
    extend_curves(
        run.path / "curves.csv", [Point("val_nan?", 1, math.nan, 1), Point("val_inf", 1, -math.inf, 1)]
    )
    irmanet("resume", run.path)
    assert run.state.published == "FINISHED"
    metrics = client.get_run(run.state.mlflow_run_id).data.metrics
    assert [metrics[accepted_name(name)] for name in names] == [100, 101, 102, 103, 104, 105]
    assert math.isnan(metrics[accepted_name("val_nan?")])


def test_settings_and_tags_that_mlflow_refuses_arrive(new_run, client):
    run = new_run("run", choices={"weights.no finding?": "x" * 7000}, versions={"a+b": "1"})
    run.update(data=run.state.data.model_copy(update={"name": "x" * 600}))
    logged = client.get_run(publish(run)).data
    assert logged.params[accepted_name("weights.no finding?")] == "x" * 6000
    assert logged.tags[accepted_name("version.a+b")] == "1"


def test_what_a_stricter_server_refuses_holds_up_nothing_else(new_run, client, monkeypatch, capsys):
    def strict(self, run_id, metrics, params, run_tags):
        if any(param.key == "seed" for param in params):
            raise MlflowException.invalid_parameter_value("No.")
        log_batch(self, run_id, metrics, params, run_tags)

    log_batch = MlflowClient.log_batch
    monkeypatch.setattr(MlflowClient, "log_batch", strict)
    assert "test/accuracy" in client.get_run(publish(new_run("run"))).data.metrics
    assert "MLflow refuses seed" in capsys.readouterr().err


def test_the_length_limits_are_mlflows():
    assert tags.LONGEST_NAME == validation.MAX_ENTITY_KEY_LENGTH
    assert tags.LONGEST_PARAM == validation.MAX_PARAM_VAL_LENGTH
    assert tags.LONGEST_TAG == validation.MAX_TAG_VAL_LENGTH
    assert tags.LONGEST_DATASET_NAME == validation.MAX_DATASET_NAME_SIZE


@given(st.sets(NAMES, max_size=20))
@example({"", ".", "..", "..a", "a/..", "a/...", "/a", "a/", "a//b", "./a", "a@", "a#", "a_"})
def test_mlflow_accepts_every_name_and_no_two_meet(names):
    for name in names:
        validation._validate_param(accepted_name(name), accepted_text(name, 10).encode().decode())
    assert len(set(map(accepted_name, names))) == len(names)


@given(st.sets(NAMES, max_size=20))
@example({"finetune/val_f1: größe 1.5-a", "a/...", "a/..b", ".a"})
def test_a_name_that_mlflow_accepts_is_not_changed(names):
    for name in names:
        try:
            validation._validate_metric_name(name)
        except MlflowException:
            continue
        assert (accepted_name(name) == name) == (len(name) <= 250)


def test_a_server_does_not_get_a_users_file_with_the_name_of_a_result(new_run, client, monkeypatch):
    monkeypatch.setattr(Artifacts, "_is_local", lambda *_: False)
    run = new_run("run")
    (run.path / "folds.csv").write_text("patient,fold")
    sent = {artifact.path for artifact in client.list_artifacts(publish(run))}
    assert sent & {"classes.csv", "folds.csv"} == {"classes.csv"}
