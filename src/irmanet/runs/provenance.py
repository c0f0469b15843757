"""What a run rests on: its data and the versions of its software."""

import platform
from collections.abc import Mapping
from importlib.metadata import version

from irmanet.data.dataset import DataSet
from irmanet.data.splits import Split
from irmanet.errors import IrmanetError, first_few
from irmanet.files import read_json
from irmanet.fingerprints import digest, fingerprint
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import DataSummary, RunFolder

_PACKAGES = (
    "irmanet",
    "torch",
    "torchvision",
    "pytorch-lightning",
    "timm",
    "kornia",
    "scikit-learn",
    "mlflow",
)
# Of the 14,410 names, codes and sides in ImageCLEF 2009's two label files.
_OFFICIAL_SPLIT = "a2c7e7c4553dc38477d768c44de011e3"


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}


def image_fingerprints(config: RunConfig, dataset: DataSet) -> dict[str, str]:
    """For each image, all of it that shapes the run. A patient's name is not kept, even hashed."""
    first_of_patient: dict[str, str] = {}
    prints = {}
    for at, (record, label) in enumerate(zip(dataset.records, dataset.labels(config.scheme), strict=True)):
        content = record.content if dataset.features is None else digest(dataset.features[at].tobytes())
        group = record.patient and first_of_patient.setdefault(record.patient, record.id)
        prints[record.id] = fingerprint(content, label, record.code, record.side, group)[:12]
    return prints


def summarise(config: RunConfig, dataset: DataSet, split: Split) -> DataSummary:
    records, source = dataset.records, config.data
    listed = [*records, *(item.record for item in dataset.left_out if item.leaks)]
    if source.name == "demo":
        name = "synthetic demo"
    else:
        name = source.root.name if source.name == "irma" else f"{source.file.parent.name}/{source.file.name}"
    return DataSummary(
        name=name,
        fingerprint=fingerprint(dataset.content, [(r.id, dict(r.labels), r.side) for r in records]),
        test_set=fingerprint(
            [(r.id, dict(r.labels), r.content) for r in map(records.__getitem__, split.test)]
        ),
        official=fingerprint(sorted((r.id, r.code or "", r.side or "") for r in listed)) == _OFFICIAL_SPLIT,
        images=len(records),
        left_out=len(dataset.left_out),
    )


def require_same_data(folder: RunFolder, now: Mapping[str, str]) -> None:
    """Refuse to go on with other data than the run began with, and name what differs."""
    before = read_json(folder.image_fingerprints)
    differences = {
        "changed": [name for name in now if before.get(name, now[name]) != now[name]],
        "added": [name for name in now if name not in before],
        "removed": [name for name in before if name not in now],
    }
    if named := [f"{kind}: {first_few(names, limit=5)}" for kind, names in differences.items() if names]:
        raise IrmanetError(
            f"The data has changed since {folder.path} was started (images or labels {'; '.join(named)}). "
            "Put it back, or train a new run."
        )
