"""Finds what is wrong with any job's data, weights or hardware before the first one starts."""

from dataclasses import dataclass

from irmanet.data.dataset import DataSet
from irmanet.data.splits import Split, make_splits
from irmanet.errors import first_few
from irmanet.fingerprints import fingerprint
from irmanet.irma import Terms
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import DataSummary
from irmanet.runs.provenance import image_fingerprints, summarise
from irmanet.runs.signals import stop_request
from irmanet.terminal import tell


@dataclass(frozen=True)
class CheckedData:
    summary: DataSummary
    images: dict[str, str]


class Preflight:
    """Checks jobs, and reads each data set only once for all of them and for their training.

    Args:
        runs_here: False where a cluster runs the jobs, whose hardware is not this machine's.
    """

    def __init__(self, runs_here: bool = True) -> None:
        self._runs_here = runs_here
        self._datasets: dict[str, DataSet] = {}
        self._checked: dict[str, CheckedData] = {}

    def dataset(self, config: RunConfig) -> DataSet:
        source = fingerprint(config.data, config.method.feature_file, config.cache_root)
        if source not in self._datasets:
            self._datasets[source] = config.open_dataset()
            stop_request.honour()  # An interrupted decoder looks like an unreadable image.
            if left_out := [str(item) for item in self._datasets[source].left_out]:
                tell(
                    "Going on without these images, which skipped.csv records:\n  "
                    + first_few(left_out, "\n  ")
                )
        return self._datasets[source]

    def check(self, config: RunConfig) -> CheckedData:
        if self._runs_here:
            config.trainer.require()
        Terms(config.code_table)
        dataset = self.dataset(config)
        key = fingerprint(config.data, config.method.feature_file, config.scheme, config.split)
        if key not in self._checked:
            splits = make_splits(dataset.records, config.split)
            for split in splits:
                config.study(dataset).classes(split)
            _tell_of_unseen(config, dataset, splits[0])
            self._checked[key] = CheckedData(
                summarise(config, dataset, splits[0]), image_fingerprints(config, dataset)
            )
        config.method.check(dataset, config.trainer, config.trainer.memory if self._runs_here else None)
        return self._checked[key]


def _tell_of_unseen(config: RunConfig, dataset: DataSet, split: Split) -> None:
    labels, known = dataset.labels(config.scheme), {None, *config.study(dataset).classes(split)}
    if unseen := sum(labels[at] not in known for at in split.test):
        tell(
            f"scheme={config.scheme.name}: {unseen} test images have an untrained class, and count as wrong."
        )
