"""A run's provenance: a summary of its data, and the versions of its software."""

import platform
from importlib.metadata import version

from irmanet.core.fingerprints import fingerprint
from irmanet.data.dataset import DataSet
from irmanet.data.splits import Split
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import DataSummary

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
# The fingerprint of the 14,410 names, codes and splits in ImageCLEF 2009's two label files.
_OFFICIAL_SPLIT = "a2c7e7c4553dc38477d768c44de011e3"


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}


def summarise(config: RunConfig, dataset: DataSet, split: Split) -> DataSummary:
    records, source = dataset.records, config.data
    listed = [*records, *(item.record for item in dataset.left_out if item.leaks)]
    if source.name == "demo":
        name = "synthetic demo"
    elif source.name == "table":
        name = f"{source.file.parent.name}/{source.file.name}"
    else:
        name = source.root.name
    test = [(r.id, dict(r.labels), r.content) for r in map(records.__getitem__, split.test)]
    return DataSummary(
        name=name,
        fingerprint=fingerprint(dataset.content, [(r.id, dict(r.labels), r.side) for r in records]),
        test_set=fingerprint(test or dataset.content),  # Without one, runs on other data must still differ.
        official=fingerprint(sorted((r.id, r.code or "", r.side or "") for r in listed)) == _OFFICIAL_SPLIT,
        images=len(records),
        left_out=len(dataset.left_out),
    )
