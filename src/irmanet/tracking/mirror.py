"""What MLflow keeps of a run, and how it is taken out again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient, MlflowException
from mlflow.entities import LoggedModel, Run, ViewType
from mlflow.entities.model_registry import ModelVersion

from irmanet.errors import IrmanetError, first_few
from irmanet.runs.folder import RunFolder
from irmanet.runs.own_files import MODEL_FILES, RUN_FILES, delete, own_files, remove_if_empty
from irmanet.tracking.description import FOLDER_TAG
from irmanet.tracking.finding import forget, remembered
from irmanet.tracking.moves import local_path
from irmanet.tracking.store import ID_TAG, has_store, is_file, open_store, server_uri


@dataclass(frozen=True)
class Mirror:
    """A run has several MLflow runs if one was deleted there while it trained."""

    client: MlflowClient
    folder: RunFolder
    output_root: Path
    runs: list[Run]
    models: list[LoggedModel]

    @property
    def last_seen(self) -> list[Path]:
        known = [run.data.tags | remembered(run.info.run_id, self.output_root) for run in self.runs]
        return [Path(tags[FOLDER_TAG]) for tags in known if FOLDER_TAG in tags]

    @property
    def files(self) -> list[Path]:
        return [file for files in self._artifacts().values() for file in files]

    def _artifacts(self) -> dict[Path, list[Path]]:
        """Those on this machine, by folder. A server frees its own with ``mlflow gc``."""
        places: dict[str, tuple[str, ...]] = {run.info.artifact_uri: RUN_FILES for run in self.runs}
        places |= {model.artifact_location: MODEL_FILES for model in self.models}
        return {
            local_path(uri): own_files(local_path(uri), patterns)
            for uri, patterns in places.items()
            if is_file(self.client.tracking_uri) and is_file(uri)
        }

    def require_unregistered(self) -> None:
        """A registered version has no files of its own, only the place of these."""
        ids = [*(run.info.run_id for run in self.runs), *(model.model_id for model in self.models)]
        with _explained(self.folder):
            using = [
                f"{version.name} version {version.version}"
                for version in self._versions()
                if any(own == version.run_id or own in str(version.source) for own in ids)
                or local_path(str(version.source)).is_relative_to(self.folder.path)
            ]
        if using:
            raise IrmanetError(
                f"The model of {self.folder.path} is registered as {first_few(using)}. "
                "Delete that in MLflow's registry first."
            )

    def _versions(self) -> Iterator[ModelVersion]:
        page = self.client.search_model_versions()
        yield from page
        while page.token:
            page = self.client.search_model_versions(page_token=page.token)
            yield from page

    def remove(self) -> None:
        for folder, files in self._artifacts().items():
            delete(folder, files)
            remove_if_empty(folder)
            remove_if_empty(folder.parent)
        with _explained(self.folder):
            for model in self.models:
                self.client.delete_logged_model(model.model_id)
            for run in self.runs:
                if run.info.lifecycle_stage == "active":
                    self.client.delete_run(run.info.run_id)
                forget(run.info.run_id, self.output_root)


def mirror_of(folder: RunFolder, output_root: Path) -> Mirror | None:
    state = folder.state
    if not (state.started and (state.server or has_store(output_root))):
        return None
    with _explained(folder):
        uri = server_uri(state.server) or open_store(output_root)
        client = MlflowClient(uri)
        experiments = [one.experiment_id for one in client.search_experiments(ViewType.ALL)]
        runs = list(client.search_runs(experiments, f"tags.`{ID_TAG}` = '{state.id}'", ViewType.ALL))
        models = [model for run in runs for model in logged_models(client, run) or []]
    return Mirror(client, folder, output_root, runs, models) if runs else None


def logged_models(client: MlflowClient, run: Run) -> list[LoggedModel] | None:
    """Those that irmanet has logged for a run, finished or not. None on a server older than MLflow 3."""
    ours = f"tags.`{ID_TAG}` = '{run.data.tags[ID_TAG]}'"
    try:
        found = client.search_logged_models([run.info.experiment_id], ours)
    except MlflowException as error:
        if error.error_code == "ENDPOINT_NOT_FOUND":
            return None
        raise
    return [model for model in found if model.source_run_id == run.info.run_id]


@contextmanager
def _explained(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        raise IrmanetError(
            f"{folder.path} was not removed, since its MLflow run cannot be ({str(error)[:200]}). "
            "Try again when MLflow works, or delete the folder by hand."
        ) from error
