"""A run's name, description and logged model in the embedded store."""

import shlex
import shutil

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from mlflow import MlflowClient, MlflowException, register_model
from mlflow.protos.databricks_pb2 import ENDPOINT_NOT_FOUND
from mlflow.pyfunc import load_model

from irmanet.core.files import read_csv
from irmanet.runs.mlflow.store import local_path, open_store
from irmanet.runs.mlflow.tags import DESCRIPTION_TAG, FOLDER_TAG, described
from tests.harness import state_of
from tests.runs.mlflow.test_changes_in_mlflow import publish


def run_and_model(root, folder):
    client = MlflowClient(open_store(root))
    run = client.get_run(state_of(folder)["mlflow_run_id"])
    (output,) = run.outputs.model_outputs
    return run, client.get_logged_model(output.model_id)


def test_runs_launched_one_by_one_have_different_names(work, new_run, client):
    folders = ("2024-01-01/10-00-00", "2024-01-02/10-00-00", work / "a/run", work / "b/run")
    names = {client.get_run(publish(new_run(folder))).info.run_name for folder in folders}
    assert len(names) == 4
    assert "a/run autoencoder" in names


@given(st.text("a `'\"$\n\r<>*[]()!#\\", max_size=12))
def test_a_folder_stays_text_in_markdown_and_in_the_shell(name):
    paragraphs = MarkdownIt().parse(described({}, "id", f"/{name}", "resume"))
    parts = [child for paragraph in paragraphs for child in paragraph.children or ()]
    shown = name.isprintable() and "  " not in name
    assert [part.type for part in parts] == ["text", "code_inline"] * (2 if shown else 1)
    assert shlex.split(parts[1].content) == ["irmanet", "resume", f"/{name}" if shown else "id"]


def test_a_users_words_in_the_description_stay():
    running, finished = (described({}, "id", "/run", step) for step in ("resume", "predict"))
    tags = {FOLDER_TAG: "/run", DESCRIPTION_TAG: f"The baseline.\n{running}"}
    assert described(tags, "id", "/run", "predict") == f"The baseline.\n{finished}"
    assert described({DESCRIPTION_TAG: "Mine"}, "id", "/run", "predict") == "Mine"


@pytest.mark.parametrize("step", ["finalize_logged_model", "log_outputs", "set_terminated"])
def test_logging_that_is_cut_short_ends_with_one_model_and_one_copy(
    work, new_run, irmanet, monkeypatch, step
):
    new_run(work / "run")
    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, step, lambda *_: 1 / 0)
        assert "could not be updated" in irmanet("resume", "run").err
    irmanet("resume", "run")
    _, model = run_and_model(work / "outputs", work / "run")
    assert model.status == "READY"
    assert len(MlflowClient(open_store(work / "outputs")).search_logged_models(["1"])) == 1
    weights = work.glob("outputs/artifacts/**/weights.safetensors")
    assert [file.samefile(work / "run/model/weights.safetensors") for file in weights] == [True, True]


def test_a_store_without_logged_models_gets_the_model_as_an_artifact(work, new_run, monkeypatch):
    def unknown(*_):
        raise MlflowException("", error_code=ENDPOINT_NOT_FOUND)

    monkeypatch.setattr(MlflowClient, "search_logged_models", unknown)
    publish(new_run(work / "run"))
    assert state_of(work / "run")["published"] == "FINISHED"
    assert any(work.glob("outputs/artifacts/*/artifacts/model/weights.safetensors"))


def test_a_logged_and_registered_model_loads_after_a_move(work, new_run, irmanet, monkeypatch):
    publish(new_run(work / "outputs/run"))
    run, model = run_and_model(work / "outputs", work / "outputs/run")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", open_store(work / "outputs"))
    register_model(f"runs:/{run.info.run_id}/model", "annotator")
    moved = (work / "outputs").rename(work / "new place")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", open_store(moved))
    image = min(moved.glob("cache/demo/*/images/*"))
    irmanet("predict", moved / "run", image, "--out", "expected.csv")
    for uri in (f"runs:/{run.info.run_id}/model", model.model_uri, "models:/annotator/1"):
        answer = load_model(uri).predict(pd.DataFrame({"image": [image.read_bytes()]}))
        assert answer["prediction"][0] == read_csv(work / "expected.csv")[0]["prediction"]
    assert (
        f"irmanet predict '{moved}/run'" in run_and_model(moved, moved / "run")[0].data.tags[DESCRIPTION_TAG]
    )


def test_commands_take_the_paths_that_mlflow_shows(work, new_run, irmanet):
    root = work / "100% größer"
    (work / "outputs").rename(root)
    publish(new_run(work / "run", root))
    run, model = run_and_model(root, work / "run")
    image, shown = min(root.glob("cache/demo/*/images/*")), run.info.artifact_uri
    expected = irmanet("search", "run", image).out
    for path in (
        shown,
        f"{shown}/model",
        model.artifact_location,
        local_path(shown),
        (work / "run").as_uri(),
    ):
        assert irmanet("search", path, image).out == expected
    for command in ("resume", "runs"):
        assert "FINISHED" in irmanet(command, shown).out
    irmanet("report", shown, "--out", "report.csv")
    both = ("ensemble", shown, model.artifact_location, "--out", "both")
    assert "run/model is named twice" in irmanet(*both, expect=1).err
    shutil.rmtree("run")
    irmanet("predict", model.artifact_location, image)
    assert "Name the run's folder" in irmanet("predict", run.info.run_id, image, expect=1).err
