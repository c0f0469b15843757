"""Finds, adds to and removes what MLflow keeps of a run, through its public client."""

import filecmp
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import LoggedModel, ViewType
from mlflow.entities import Run as MlflowRun

from irmanet.core.files import has_digest
from irmanet.errors import IrmanetError, first_few, first_line
from irmanet.runs.folder import Run
from irmanet.runs.layout import MODEL_FILES, RUN_FILES, File, RunState, leftovers, matching
from irmanet.runs.migration import is_older
from irmanet.runs.mlflow.finding import forget, remembered
from irmanet.runs.mlflow.store import artifact_path, has_store, is_file, local_path, open_store, server_uri
from irmanet.runs.mlflow.tags import FOLDER_TAG, ID_TAG

_EXPERIMENTS_PER_SEARCH = 100  # Servers and databases limit how many one search may name.
Batch = dict[str, list[Any]]  # Metrics, params and tags.


def _all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    """Every result of a search that takes a ``page_token``."""
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page


def experiment_batches(client: MlflowClient, view: int) -> list[list[str]]:
    """The ids of all experiments, as many at a time as a search for runs takes."""
    ids = [experiment.experiment_id for experiment in _all_pages(partial(client.search_experiments, view))]
    return [ids[at : at + _EXPERIMENTS_PER_SEARCH] for at in range(0, len(ids), _EXPERIMENTS_PER_SEARCH)]


def runs_of(client: MlflowClient, irmanet_id: str, view: int) -> Iterator[MlflowRun]:
    """The MLflow runs that mirror an irmanet run, in any experiment."""
    for experiments in experiment_batches(client, view):
        yield from _all_pages(partial(client.search_runs, experiments, _tagged_with(irmanet_id), view))


def recorded_run(client: MlflowClient, state: RunState) -> MlflowRun | None:
    """The MLflow run whose id is in ``run.json``, deleted or not, if the store has it."""
    with unless_missing():
        return client.get_run(state.mlflow_run_id) if state.mlflow_run_id else None
    return None


@contextmanager
def unless_missing() -> Iterator[None]:
    """Leave the block if MLflow does not have the run or the tag that it asks for."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise


def logged_models(client: MlflowClient, run: MlflowRun, irmanet_id: str) -> list[LoggedModel] | None:
    """List the models that irmanet logged for a run, finished or not. None on a server before MLflow 3."""
    search = partial(client.search_logged_models, [run.info.experiment_id], _tagged_with(irmanet_id))
    try:
        found = list(_all_pages(search))
    except MlflowException as error:
        if error.error_code == "ENDPOINT_NOT_FOUND":
            return None
        raise
    return [model for model in found if model.source_run_id == run.info.run_id]


def is_refused(client: MlflowClient, run_id: str, batch: Batch) -> bool:
    """Log a batch, and say whether MLflow refused it for its content."""
    try:
        client.log_batch(run_id, batch.get("metrics", ()), batch.get("params", ()), batch.get("tags", ()))
    except MlflowException as error:
        if error.error_code == "INVALID_PARAMETER_VALUE":
            return True
        raise
    return False


def _tagged_with(irmanet_id: str) -> str:
    """The filter for the runs and the models that mirror one of irmanet's runs."""
    return f"tags.`{ID_TAG}` = '{irmanet_id}'"


@dataclass(frozen=True)
class Mirror:
    """A run's MLflow runs and logged models. It has several runs if one was deleted while it trained."""

    client: MlflowClient
    folder: Run
    output_root: Path
    runs: list[MlflowRun]
    models: list[LoggedModel]

    @property
    def last_seen(self) -> list[Path]:
        """The folders that the runs were last mirrored from."""
        known = [run.data.tags | remembered(run.info.run_id, self.output_root) for run in self.runs]
        return [Path(tags[FOLDER_TAG]) for tags in known if FOLDER_TAG in tags]

    @property
    def is_on_this_machine(self) -> bool:
        return is_file(self.client.tracking_uri)

    def artifacts(self) -> dict[Path, list[Path]]:
        """List irmanet's artifacts on this machine, by folder. On a server, ``mlflow gc`` frees them."""
        sources: list[tuple[str, str, tuple[str, ...]]]
        sources = [(run.info.artifact_uri, "", RUN_FILES) for run in self.runs]
        sources += [(model.artifact_location, f"{File.MODEL}/", MODEL_FILES) for model in self.models]
        found = {}
        for uri, prefix, patterns in sources:
            if self.is_on_this_machine and is_file(uri):
                place = local_path(uri) if self.folder.state.server else artifact_path(uri, self.output_root)
                folder = place.resolve()
                found[folder] = self._mirrored(folder, prefix, patterns) + leftovers(folder, patterns)
        return found

    def _mirrored(self, folder: Path, prefix: str, patterns: tuple[str, ...]) -> list[Path]:
        """The artifacts that are, or were, the run's files below ``prefix``. Users may have logged others."""
        digests, unrecorded = self.folder.record.digests(), self.folder.unrecorded()
        named = matching(folder, patterns)

        def is_mirrored(file: Path) -> bool:
            name = prefix + file.relative_to(folder).as_posix()
            source = self.folder.path / name
            if source.is_file() and (source.samefile(file) or filecmp.cmp(source, file, shallow=False)):
                return source.resolve() != file
            if unrecorded:
                return file in named and is_older(file, unrecorded.end)
            return has_digest(file, digests.get(name, []))

        return list(filter(is_mirrored, matching(folder, ["**/*"])))

    def require_unregistered(self) -> None:
        """Refuse a run whose model is registered, since a registered version only points at its files."""
        ids = [*(run.info.run_id for run in self.runs), *(model.model_id for model in self.models)]
        with _explained(self.folder):
            using = [
                f"{version.name} version {version.version}"
                for version in _all_pages(self.client.search_model_versions)
                if any(mlflow_id == version.run_id or mlflow_id in str(version.source) for mlflow_id in ids)
                or local_path(str(version.source)).is_relative_to(self.folder.path)
            ]
        if using:
            raise IrmanetError(
                f"The model of {self.folder.path} is registered as {first_few(using)}. "
                "Delete that in MLflow's registry first."
            )

    def remove(self) -> None:
        """Delete the runs and the models in MLflow. Their artifacts are the caller's to delete."""
        with _explained(self.folder):
            for model in self.models:
                self.client.delete_logged_model(model.model_id)
            for run in self.runs:
                if run.info.lifecycle_stage == "active":
                    self.client.delete_run(run.info.run_id)
                forget(run.info.run_id, self.output_root)


def mirror_of(folder: Run, output_root: Path) -> Mirror | None:
    """Return what MLflow keeps of a run, deleted or not, or None if it keeps nothing."""
    state = folder.state
    if not (state.started and (state.server or has_store(output_root))):
        return None
    with _explained(folder):
        client = MlflowClient(server_uri(state.server) or open_store(output_root, follow_move=False))
        found = [recorded_run(client, state), *runs_of(client, state.id, ViewType.ALL)]
        runs = list({run.info.run_id: run for run in found if run}.values())
        models = [model for run in runs for model in logged_models(client, run, state.id) or []]
    return Mirror(client, folder, output_root, runs, models) if runs else None


@contextmanager
def _explained(folder: Run) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        raise IrmanetError(
            f"{folder.path} stays, since its MLflow run cannot be removed ({first_line(error)[:200]}). "
            "Try again when MLflow works, or delete the folder by hand."
        ) from error
