"""Mirrors a run's folder into MLflow. Every step can be repeated, so an outage only delays it."""

import json
import time
from contextlib import suppress
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag

from irmanet.config.keys import CIRCUMSTANCES, HARDWARE_KEYS, LENGTH_KEYS, LOCATION_KEYS
from irmanet.config.run_config import RunConfig
from irmanet.errors import IrmanetError
from irmanet.runs.curves import Point, read_curves
from irmanet.runs.folder import RunFolder, RunState
from irmanet.terminal import tell
from irmanet.tracking.artifacts import Artifacts
from irmanet.tracking.description import DESCRIPTION_TAG, FOLDER_TAG, described, run_name
from irmanet.tracking.finding import remember
from irmanet.tracking.privacy import Redaction
from irmanet.tracking.store import EXPERIMENT_KIND, ID_TAG, artifact_root, is_file, open_store, server_uri

_SECONDS_BETWEEN_UPDATES, _SECONDS_AFTER_OUTAGE = 10, 120


class Tracker:
    def __init__(self, folder: RunFolder, config: RunConfig) -> None:
        self._folder, self._config = folder, config
        self._sent: set[Point] = set()
        self._next_update = 0.0
        self._warned = False
        self._redaction = Redaction(folder, config)

    def publish(self) -> None:
        """Bring the MLflow run up to date, or say why that failed."""
        state = self._folder.state
        try:
            self._mirror(state)
        except Exception as error:  # Whatever is wrong with MLflow, the run's folder has everything.
            self._next_update = time.monotonic() + _SECONDS_AFTER_OUTAGE
            if not self._warned:
                tell(f"MLflow could not be updated ({_root_cause(error)}). The run's folder has it all.")
            self._warned = True
        else:
            self._next_update = time.monotonic() + _SECONDS_BETWEEN_UPDATES

    def publish_curves(self) -> None:
        """Like ``publish``, but not so often that training would notice."""
        if time.monotonic() >= self._next_update:
            self.publish()

    def _mirror(self, state: RunState) -> None:
        client = MlflowClient(server_uri(state.server) or open_store(self._config.output_root))
        with_names = is_file(client.tracking_uri) or self._config.tracking.upload_names
        state = state if with_names else self._redaction.state(state)
        run = self._run(client, state, with_names)
        if state.server:
            remember(run.info.run_id, self._folder, self._config.output_root)
        run_id, ended = run.info.run_id, state.status != "RUNNING"
        points = set(read_curves(self._folder.curves)) - self._sent
        # The store drops a point that it has already, since the time is the recorded one.
        metrics = [
            Metric(point.name, point.value, point.milliseconds, point.step) for point in sorted(points)
        ]
        metrics += [
            Metric(name, value, state.ended or 0, 0) for name, value in self._folder.metrics().items()
        ]
        params = [
            Param(key, value)
            for key, value in self._params(state, with_names).items()
            if key not in run.data.params
        ]
        tags = [
            RunTag(key, value)
            for key, value in self._tags(state, run, with_names).items()
            if run.data.tags.get(key) != value
        ]
        client.log_batch(run_id, metrics, params, tags)
        self._sent |= points
        if not run.inputs or not run.inputs.dataset_inputs:
            client.log_inputs(run_id, [_dataset(state)])
        if state.error is None and "error" in run.data.tags:
            client.delete_tag(run_id, "error")
        if ended or state.published != state.status:
            Artifacts(client, run, self._folder, self._config).send()
        if ended:
            client.set_terminated(run_id, state.status, state.ended)
        elif run.info.status != "RUNNING":
            client.update_run(run_id, "RUNNING")
        if (state.mlflow_run_id, state.published) != (run_id, state.status):
            self._folder.update(mlflow_run_id=run_id, published=state.status)

    def _run(self, client: MlflowClient, state: RunState, with_names: bool) -> Run:
        experiment = self._experiment(client)
        # Found by our own id, so a kill just after its creation does not lead to a second one.
        found = client.search_runs([experiment], f"tags.`{ID_TAG}` = '{state.id}'", max_results=1)
        if found:
            return found[0]
        self._sent.clear()
        name = run_name(state, self._folder.path if with_names else None, self._config.output_root)
        return client.create_run(experiment, state.started, {ID_TAG: state.id}, name)

    def _experiment(self, client: MlflowClient) -> str:
        name = self._config.tracking.experiment
        if client.get_experiment_by_name(name) is None:
            location = artifact_root(self._config.output_root) if is_file(client.tracking_uri) else None
            with suppress(MlflowException):  # Another job was faster; any other cause shows just below.
                client.create_experiment(name, location, dict([EXPERIMENT_KIND]))
        experiment = client.get_experiment_by_name(name)
        if experiment is None or experiment.lifecycle_stage != "active":
            raise IrmanetError(
                f"the experiment {name!r} is deleted or cannot be created; see tracking.experiment"
            )
        return experiment.experiment_id

    def _params(self, state: RunState, with_names: bool) -> dict[str, str]:
        """A parameter can never change, so those that resuming may change wait until the run is finished."""
        later = () if state.status == "FINISHED" else (*LENGTH_KEYS, *HARDWARE_KEYS, *LOCATION_KEYS)
        left_out = {*CIRCUMSTANCES, *later, *(() if with_names else self._redaction.keys)}
        values = {
            key: value
            for key, value in self._config.effective().items()
            if key not in left_out and not _repeats_choice(key, value, state)
        }
        return {key: str(value) for key, value in {**state.choices, **values}.items()}

    def _tags(self, state: RunState, run: Run, with_names: bool) -> dict[str, str]:
        place = str(self._folder.path) if with_names else None
        tags = {
            DESCRIPTION_TAG: described(run.data.tags, run.info.run_id, place, state.status == "FINISHED"),
            FOLDER_TAG: place,
            "sweep": state.sweep,
            "swept": " ".join(state.swept),
            "error": state.error and state.error[:2000],
            "data.skipped_images": str(state.data.left_out or ""),
            "data.fingerprint": state.data.fingerprint,
            **{f"version.{name}": number for name, number in state.versions.items()},
        }
        return {key: value for key, value in tags.items() if value}


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error).strip().partition("\n")[0][:200]


def _repeats_choice(key: str, value: Any, state: RunState) -> bool:
    group, _, rest = key.partition(".")
    return rest == "name" and state.choices.get(group) == value


def _dataset(state: RunState) -> DatasetInput:
    data = state.data
    source, profile = (
        json.dumps({"uri": data.name}),
        json.dumps({"num_rows": data.images, "left_out": data.left_out}),
    )
    dataset = Dataset(data.name, data.fingerprint, "local", source, profile=profile)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", "train and test")])
