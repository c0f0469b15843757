"""A run's files and its model in MLflow: linked into a store on this machine, and uploaded to any other."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric
from mlflow.entities import Run as MlflowRun
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT

from irmanet.core.files import duplicate, files_at, write_text
from irmanet.core.terminal import log
from irmanet.errors import first_few
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import Run
from irmanet.runs.layout import File, RunState, uploads
from irmanet.runs.mlflow.mirror import is_refused, logged_models
from irmanet.runs.mlflow.privacy import Redaction
from irmanet.runs.mlflow.store import is_file, local_path
from irmanet.runs.mlflow.tags import ID_TAG, LONGEST_PARAM, accepted, accepted_name, model_name
from irmanet.runs.ranking import Ranking

_SECONDS_FOR_UPLOAD = 900
# The Models tab shows a column for every metric, so a model gets only the main ones.
_MODEL_METRICS = ("accuracy", "auroc", "f1", "kappa", "mae", "irma_error_mean", "axis_error_mean")


@dataclass(frozen=True)
class Artifacts:
    """Sends a run's files to its MLflow run. Sending again changes nothing."""

    client: MlflowClient
    run: MlflowRun
    folder: Run
    config: RunConfig

    def send(self, state: RunState) -> None:
        """Send the files. ``state`` is the run's, without what this store must not learn."""
        with _longer_timeout():
            if self._is_local(self.run.info.artifact_uri):
                self._link_files()
            else:
                self._upload_files()
            if self.folder.finished and self._may_have_model():
                self._log_model(state)

    def _may_have_model(self) -> bool:
        if self._is_local(self.run.info.artifact_uri) or self.config.tracking.upload_names:
            return True
        if keys := Redaction(self.folder, self.config).keys_in_model:
            log(
                f"The model is not sent to MLflow, since it holds the text of {first_few(keys)}, which may "
                "be a path or a password. Make that the class's default, or add tracking.upload_names=true."
            )
        return not keys

    def _is_local(self, location: str) -> bool:
        return is_file(self.client.tracking_uri) and is_file(location)

    def _files(self, names: bool, pictures: bool) -> list[str]:
        """List the files to send. Folders go file by file, so that what a user logged into them stays."""
        sources = [self.folder.path / name for name in uploads(names, pictures) if name != File.MODEL]
        paths = [path for source in sources for path in files_at(source)]
        files = [path.relative_to(self.folder.path).as_posix() for path in paths]
        # Skip files that the run did not write: a user's file may hold names, whatever it is called.
        recorded = {} if names else self.folder.record.read()
        return [name for name in files if not recorded or name in recorded["files"]]

    def _link_files(self) -> None:
        for name in self._files(names=True, pictures=True):
            duplicate(self.folder.path / name, local_path(self.run.info.artifact_uri) / name)

    def _upload_files(self) -> None:
        allowed, run_id = self.config.tracking, self.run.info.run_id
        for name in self._files(allowed.upload_names, allowed.upload_pictures):
            self.client.log_artifact(run_id, str(self.folder.path / name), name.rpartition("/")[0] or None)
        if not allowed.upload_names:
            settings = Redaction(self.folder, self.config).settings()
            with tempfile.TemporaryDirectory() as temporary:
                config = Path(temporary, File.CONFIG)
                write_text(config, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
                self.client.log_artifact(run_id, str(config))

    def _log_model(self, state: RunState) -> None:
        """Log the model under its run's name, with the run's choices and results."""
        info, files = self.run.info, self.folder.path / File.MODEL
        if not files.exists():
            return
        # Unless a logged model is called "model", MLflow looks for runs:/RUN_ID/model among the run's files.
        if self._is_local(info.artifact_uri):
            duplicate(files, local_path(info.artifact_uri) / File.MODEL)
        else:
            self.client.log_artifacts(info.run_id, str(files), File.MODEL.value)
        if (found := logged_models(self.client, self.run, state.id)) is None:
            return
        model = next(iter(found), None) or self.client.create_logged_model(
            info.experiment_id,
            model_name(info.run_name),
            info.run_id,
            tags={ID_TAG: state.id},
            params=accepted(state.choices | state.swept, LONGEST_PARAM),
        )
        results = [
            # With the time that the run has them at, or the run would get each a second time.
            Metric(accepted_name(name), value, state.ended or 0, 0, model_id=model.model_id)
            for name, value in self._results().items()
        ]
        # The tracker has reported any metric that a stricter server refuses.
        is_refused(self.client, info.run_id, {"metrics": results})
        if model.status != "READY":
            if self._is_local(model.artifact_location):
                duplicate(files, local_path(model.artifact_location))
            else:
                self.client.log_model_artifacts(model.model_id, str(files))
            self.client.finalize_logged_model(model.model_id, "READY")
        outputs = self.run.outputs.model_outputs if self.run.outputs else []
        if all(output.model_id != model.model_id for output in outputs):
            self.client.log_outputs(info.run_id, [LoggedModelOutput(model.model_id, step=0)])

    def _results(self) -> dict[str, float]:
        """Select the metrics that models are compared by. A trial's is the one that ranks it."""
        metrics = self.folder.metrics()
        if ranking := Ranking.of_trial(self.folder):
            return {name: value for name, value in metrics.items() if name == ranking.metric}
        names = (f"{split}/{name}" for name in _MODEL_METRICS for split in ("val", "test"))
        return {name: metrics[name] for name in names if name in metrics}


@contextmanager
def _longer_timeout() -> Iterator[None]:
    """Lengthen MLflow's single HTTP timeout, since a server that answers may be slow to store a model."""
    usual = MLFLOW_HTTP_REQUEST_TIMEOUT.get()
    MLFLOW_HTTP_REQUEST_TIMEOUT.set(max(usual, _SECONDS_FOR_UPLOAD))
    try:
        yield
    finally:
        MLFLOW_HTTP_REQUEST_TIMEOUT.set(usual)
