"""Which MLflow run mirrors a run, and which experiment a new one joins.

Both go by ids, since users can rename experiments and runs.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Run, ViewType

from irmanet.config.run_config import RunConfig
from irmanet.errors import IrmanetError
from irmanet.runs.folder import RunFolder, runs_in
from irmanet.runs.listing import DAMAGE
from irmanet.tracking.searching import recorded_run, runs_of
from irmanet.tracking.store import EXPERIMENT_KIND, ID_TAG, artifact_root, is_file

# The experiment that a run was created in, which differs from its present one if it was moved.
EXPERIMENT_TAG = "irmanet.experiment"


@dataclass(frozen=True)
class Placement:
    client: MlflowClient
    folder: RunFolder
    config: RunConfig

    def existing_run(self) -> Run | None:
        """The MLflow run that mirrors this run so far, unless it was deleted."""
        state = self.folder.state
        if (run := recorded_run(self.client, state)) and run.info.lifecycle_stage == "active":
            return run
        # A kill may have come between creating the MLflow run and recording its id.
        return next(runs_of(self.client, state.id, ViewType.ACTIVE_ONLY), None)

    def new_run(self, name: str) -> Run:
        state, experiment = self.folder.state, self._inherited_experiment() or self._named_experiment()
        tags = {ID_TAG: state.id, EXPERIMENT_TAG: experiment}
        return self.client.create_run(experiment, state.started, tags, name)

    def _inherited_experiment(self) -> str | None:
        for relative in self._relatives():
            if run := recorded_run(self.client, relative.state):
                experiment = run.data.tags.get(EXPERIMENT_TAG, run.info.experiment_id)
                with suppress(MlflowException):
                    if self.client.get_experiment(experiment).lifecycle_stage == "active":
                        return experiment
        return None

    def _relatives(self) -> Iterator[RunFolder]:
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
                    and other.config()["tracking"]["experiment"] == self.config.tracking.experiment
                )
            if related:
                yield other

    def _named_experiment(self) -> str:
        client, name = self.client, self.config.tracking.experiment
        if client.get_experiment_by_name(name) is None:
            location = artifact_root(self.config.output_root) if is_file(client.tracking_uri) else None
            with suppress(MlflowException):  # Another job was faster; any other cause shows just below.
                client.create_experiment(name, location, dict([EXPERIMENT_KIND]))
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            raise IrmanetError(f"the experiment {name!r} cannot be created; see tracking.experiment")
        if experiment.lifecycle_stage != "active":
            raise IrmanetError(
                f"the experiment {name!r} is deleted; restore it with `mlflow experiments restore "
                f"--experiment-id {experiment.experiment_id}`, or give new runs another tracking.experiment"
            )
        return experiment.experiment_id
