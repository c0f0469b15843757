"""Keeps the tag of the best trial on exactly one of a tuning's MLflow runs."""

from mlflow import MlflowClient
from mlflow.entities import Run as MlflowRun

from irmanet.runs.folder import Run, runs_in
from irmanet.runs.listing import id_of
from irmanet.runs.mlflow.mirror import recorded_run, unless_missing
from irmanet.runs.mlflow.tags import BEST_TAG, ID_TAG
from irmanet.runs.ranking import Ranking


def mark_best_trial(client: MlflowClient, ranking: Ranking, ended: Run, mirror: MlflowRun) -> None:
    """Move the tag to the best trial, now that the trial ``ended`` has its results in ``mirror``."""
    marked = None
    # Trials can end at the same time. Whichever writes last then finds that it must write again.
    while (best := ranking.best()) and best != marked:
        is_this_one = best.state.id == ended.state.id
        _move_tag(client, ranking, mirror if is_this_one else recorded_run(client, best.state), mirror)
        marked = best


def _move_tag(client: MlflowClient, ranking: Ranking, best: MlflowRun | None, sibling: MlflowRun) -> None:
    best_id, trials = best and best.info.run_id, {id_of(run.path) for run in runs_in(ranking.home)}
    for run in client.search_runs([sibling.info.experiment_id], f"tags.`{BEST_TAG}` = 'true'"):
        if run.data.tags.get(ID_TAG) in trials and run.info.run_id != best_id:
            with unless_missing():
                client.delete_tag(run.info.run_id, BEST_TAG)
    if best and best.info.lifecycle_stage == "active":
        client.set_tag(best.info.run_id, BEST_TAG, "true")
