"""Mirrors a run's folder into MLflow. Every step can be repeated, so an outage only delays it.

Runs and experiments are found by their ids, since users can rename both.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag, ViewType
from mlflow.entities import Run as MlflowRun
from mlflow.utils.mlflow_tags import MLFLOW_GIT_COMMIT, MLFLOW_GIT_DIRTY

from irmanet.core.fingerprints import fingerprint
from irmanet.core.settings import CIRCUMSTANCES, HARDWARE_KEYS, LENGTH_KEYS, LOCATION_KEYS
from irmanet.core.terminal import log
from irmanet.errors import IrmanetError, first_few, first_line
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import DAMAGE, Run, runs_in
from irmanet.runs.layout import BATCH_PICTURE, File, RunState
from irmanet.runs.mlflow import tags
from irmanet.runs.mlflow.artifacts import Artifacts
from irmanet.runs.mlflow.finding import remember
from irmanet.runs.mlflow.mirror import Batch, is_refused, recorded_run, runs_of
from irmanet.runs.mlflow.privacy import Redaction
from irmanet.runs.mlflow.store import artifact_root, is_file, open_store, server_uri
from irmanet.runs.mlflow.winner import mark_best_trial
from irmanet.runs.provenance import read_environment
from irmanet.runs.ranking import Ranking
from irmanet.training.curves import read_curves

_SECONDS_BETWEEN_UPDATES, _SECONDS_AFTER_OUTAGE = 10, 120
_NOTHING_LOST = "All results are still in the run's folder."
# A resumed run may no longer have these.
_CHANGING_TAGS = {"error", "device.name", MLFLOW_GIT_COMMIT, MLFLOW_GIT_DIRTY}


@dataclass(frozen=True)
class _Placement:
    """Finds a run's MLflow run, or creates it in the experiment that the run belongs to."""

    client: MlflowClient
    folder: Run
    config: RunConfig

    def existing_run(self) -> MlflowRun | None:
        """The MLflow run that mirrors this run so far, unless it was deleted."""
        state = self.folder.state
        if (run := recorded_run(self.client, state)) and run.info.lifecycle_stage == "active":
            return run
        # A kill may have come between creating the MLflow run and recording its id.
        return next(runs_of(self.client, state.id, ViewType.ACTIVE_ONLY), None)

    def new_run(self, name: str) -> MlflowRun:
        state, experiment = self.folder.state, self._inherited_experiment() or self._named_experiment()
        ids = {tags.ID_TAG: state.id, tags.EXPERIMENT_TAG: experiment}
        return self.client.create_run(experiment, state.started, ids, name)

    def _inherited_experiment(self) -> str | None:
        """The experiment that a related run was created in, even if it has been renamed since."""
        for relative in self._relatives():
            if run := recorded_run(self.client, relative.state):
                experiment = run.data.tags.get(tags.EXPERIMENT_TAG, run.info.experiment_id)
                with suppress(MlflowException):
                    if self.client.get_experiment(experiment).lifecycle_stage == "active":
                        return experiment
        return None

    def _relatives(self) -> Iterator[Run]:
        """The run itself, the other jobs of its sweep, and the run that it extends."""
        yield self.folder
        state, continues = self.folder.state, self.config.continues
        for other in runs_in(self.folder.path.parent) if state.sweep or continues else ():
            related = False
            with suppress(*DAMAGE):
                theirs = other.state
                related = bool(
                    theirs.mlflow_run_id
                    and theirs.server == state.server
                    and ((state.sweep and theirs.sweep) or (continues and continues.run == theirs.id))
                    and other.config.tracking.experiment == self.config.tracking.experiment
                )
            if related:
                yield other

    def _named_experiment(self) -> str:
        client, name = self.client, self.config.tracking.experiment
        if client.get_experiment_by_name(name) is None:
            location = artifact_root(self.config.output_root) if is_file(client.tracking_uri) else None
            with suppress(MlflowException):  # Another job was faster; any other cause shows just below.
                client.create_experiment(name, location, dict([tags.EXPERIMENT_KIND]))
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            raise IrmanetError(f"the experiment {name!r} cannot be created; see tracking.experiment")
        if experiment.lifecycle_stage != "active":
            raise IrmanetError(
                f"the experiment {name!r} is deleted; restore it with `mlflow experiments restore "
                f"--experiment-id {experiment.experiment_id}`, or give new runs another tracking.experiment"
            )
        return experiment.experiment_id


class Tracker:
    """Keeps one run's MLflow run up to date with its folder."""

    def __init__(self, folder: Run, config: RunConfig) -> None:
        self._folder, self._config = folder, config
        self._sent: set[tuple[str, int]] = set()
        self._is_new = folder.state.status == "SCHEDULED"  # Then no experiment need be searched for it.
        self._next_update = 0.0
        self._picture_sent: int | None = None  # The time of the batch's picture that MLflow has.
        self._warned = False
        self._refused: set[str] = set()
        self._redaction = Redaction(folder, config)

    def publish(self) -> None:
        """Bring the MLflow run up to date, or say why that failed."""
        state = self._folder.state
        try:
            self._mirror(state)
        except Exception as error:  # Whatever is wrong with MLflow, the run's folder has everything.
            self._next_update = time.monotonic() + _SECONDS_AFTER_OUTAGE
            if not self._warned:
                log(f"MLflow could not be updated ({_root_cause(error)}). {_NOTHING_LOST}")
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
        run_id, ended = run.info.run_id, state.status != "RUNNING"
        if state.server:
            remember(run_id, self._folder, self._config.output_root)
        self._send_values(client, run, state, with_names)
        if not run.inputs or not run.inputs.dataset_inputs:
            client.log_inputs(run_id, [_dataset(state)])
        drawn = (
            picture.stat().st_mtime_ns if (picture := self._folder.path / BATCH_PICTURE).exists() else None
        )
        if ended or state.published != state.status or drawn != self._picture_sent:
            Artifacts(client, run, self._folder, self._config).send(state)
            self._picture_sent = drawn
        if state.status == "FINISHED" and (ranking := Ranking.of_trial(self._folder)):
            mark_best_trial(client, ranking, self._folder, run)
        if ended:
            # MLflow has no status for a pruned trial, and shows KILLED as it does a failure.
            status = "FINISHED" if state.status == "PRUNED" else state.status
            client.set_terminated(run_id, status, state.ended)
        elif run.info.status != "RUNNING":
            client.update_run(run_id, "RUNNING")
        if (state.mlflow_run_id, state.published) != (run_id, state.status):
            self._folder.update(mlflow_run_id=run_id, published=state.status)

    def _run(self, client: MlflowClient, state: RunState, with_names: bool) -> MlflowRun:
        placement, is_new, self._is_new = _Placement(client, self._folder, self._config), self._is_new, False
        if not is_new and (run := placement.existing_run()):
            return run
        self._sent.clear()
        name = tags.run_name(state, self._folder.path if with_names else None, self._config.output_root)
        return placement.new_run(tags.accepted_text(name, tags.LONGEST_NAME))

    def _send_values(self, client: MlflowClient, run: MlflowRun, state: RunState, with_names: bool) -> None:
        """Log the metrics, parameters and tags that the MLflow run lacks."""
        curves = read_curves(self._folder.path / File.CURVES)
        points = sorted(p for p in curves if (p.name, p.step) not in self._sent)
        # The store drops a duplicate point, since each point is sent with its recorded time.
        values = [(point.name, point.value, point.milliseconds, point.step) for point in points]
        values += [(name, value, state.ended or 0, 0) for name, value in self._folder.metrics().items()]
        params = tags.accepted(self._params(state, with_names), tags.LONGEST_PARAM)
        texts = tags.accepted(self._tags(state, run, with_names), tags.LONGEST_TAG)
        for outdated in _CHANGING_TAGS & run.data.tags.keys() - texts.keys():
            client.delete_tag(run.info.run_id, outdated)
        batch: Batch = {
            "metrics": [
                Metric(tags.accepted_name(name), value, at, step) for name, value, at, step in values
            ],
            "params": [Param(key, value) for key, value in params.items() if key not in run.data.params],
            "tags": [RunTag(key, value) for key, value in texts.items() if run.data.tags.get(key) != value],
        }
        self._log(client, run.info.run_id, batch)
        self._sent |= {(point.name, point.step) for point in points}

    def _log(self, client: MlflowClient, run_id: str, batch: Batch) -> None:
        """Log a batch. If a stricter server refuses it, log each name separately so the rest arrives."""
        if not is_refused(client, run_id, batch):
            return
        by_name = defaultdict(list)
        for kind, entries in batch.items():
            for entry in entries:
                by_name[kind, entry.key].append(entry)
        refused = {
            name for (kind, name), entries in by_name.items() if is_refused(client, run_id, {kind: entries})
        }
        if unreported := sorted(refused - self._refused):
            log(f"MLflow refuses {first_few(unreported)}. {_NOTHING_LOST}")
        self._refused |= refused

    def _params(self, state: RunState, with_names: bool) -> dict[str, str]:
        """Return the parameters. MLflow's are immutable, so what resuming may change waits for the finish."""
        is_over = state.status in ("FINISHED", "PRUNED")
        later = () if is_over else (*LENGTH_KEYS, *HARDWARE_KEYS, *LOCATION_KEYS)
        left_out = {*CIRCUMSTANCES, *later, *(() if with_names else self._redaction.keys)}
        values = {
            key: value
            for key, value in self._config.effective().items()
            if key not in left_out and not _repeats_choice(key, value, state)
        }
        return {key: str(value) for key, value in {**state.choices, **values}.items()}

    def _tags(self, state: RunState, run: MlflowRun, with_names: bool) -> dict[str, str]:
        place = str(self._folder.path) if with_names else None
        step = tags.next_step(self._folder, with_folder=with_names)
        environment = read_environment(self._folder)
        git = environment.get("git") or {}
        texts = {
            tags.DESCRIPTION_TAG: tags.described(run.data.tags, run.info.run_id, place, step),
            tags.FOLDER_TAG: place,
            tags.ID_TAG: state.id,  # A user can delete any tag.
            "status": state.status if state.status == "PRUNED" else None,
            "sweep": state.sweep,
            "swept": " ".join(state.swept),
            "error": state.error and state.error[:2000],
            "data.skipped_images": str(state.data.left_out or ""),
            "data.fingerprint": state.data.fingerprint,
            # Tags, since resuming can change them.
            "device": state.device,
            "device.name": state.gpu,
            "device.cpu": environment.get("hardware", {}).get("cpu"),
            "precision": state.precision,
            "device.earlier": ", ".join(state.earlier_hardware),
            MLFLOW_GIT_COMMIT: git.get("commit"),
            MLFLOW_GIT_DIRTY: None if git.get("clean") is None else str(not git["clean"]).lower(),
            **{f"version.{name}": number for name, number in state.versions.items()},
        }
        if ranking := Ranking.of_trial(self._folder):
            texts[tags.TUNING_TAG] = fingerprint(str(ranking.home))[:8]
            texts[tags.METRIC_TAG] = tags.accepted_name(ranking.metric)
            texts[tags.DIRECTION_TAG] = "minimize" if ranking.minimises else "maximize"
        return {key: value for key, value in texts.items() if value}


def _root_cause(error: BaseException) -> str:
    if isinstance(error, IrmanetError):
        return str(error).rstrip(".")
    while cause := error.__cause__ or error.__context__:
        error = cause
    return first_line(error)[:200]


def _repeats_choice(key: str, value: Any, state: RunState) -> bool:
    group, _, rest = key.partition(".")
    return rest == "name" and state.choices.get(group) == value


def _dataset(state: RunState) -> DatasetInput:
    data = state.data
    source = json.dumps({"uri": data.name})
    profile = json.dumps({"num_rows": data.images, "left_out": data.left_out})
    name = tags.accepted_text(data.name, tags.LONGEST_DATASET_NAME)
    dataset = Dataset(name, data.fingerprint, "local", source, profile=profile)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", "train and test")])
