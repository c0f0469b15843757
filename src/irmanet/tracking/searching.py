"""Searches of MLflow that go through every page of results and every experiment."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Run
from mlflow.store.entities import PagedList

from irmanet.runs.folder import RunState
from irmanet.tracking.store import ID_TAG

Found = TypeVar("Found")
_EXPERIMENTS_PER_SEARCH = 100  # Servers and databases limit how many one search may name.


def all_pages(search: Callable[..., PagedList[Found]]) -> Iterator[Found]:
    """Every result of a search that takes a ``page_token``."""
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page


def experiment_batches(client: MlflowClient, view: int) -> list[list[str]]:
    """The ids of all experiments, as many at a time as a search for runs takes."""
    ids = [experiment.experiment_id for experiment in all_pages(partial(client.search_experiments, view))]
    return [ids[at : at + _EXPERIMENTS_PER_SEARCH] for at in range(0, len(ids), _EXPERIMENTS_PER_SEARCH)]


def runs_of(client: MlflowClient, irmanet_id: str, view: int) -> Iterator[Run]:
    """The MLflow runs that mirror one of irmanet's, in any experiment."""
    for experiments in experiment_batches(client, view):
        yield from all_pages(partial(client.search_runs, experiments, tagged_with(irmanet_id), view))


def recorded_run(client: MlflowClient, state: RunState) -> Run | None:
    """The MLflow run whose id is in ``run.json``, deleted or not, if the store has it."""
    try:
        return client.get_run(state.mlflow_run_id) if state.mlflow_run_id else None
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def tagged_with(irmanet_id: str) -> str:
    """The filter for the runs and the models that mirror one of irmanet's runs."""
    return f"tags.`{ID_TAG}` = '{irmanet_id}'"
