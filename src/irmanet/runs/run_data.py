"""The images and folds that a run began with, and its provenance. No later release changes them."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from irmanet.core.files import read_csv, write_csv, write_json
from irmanet.core.fingerprints import digest, fingerprint
from irmanet.core.terminal import log
from irmanet.data.dataset import DataSet
from irmanet.data.readers.tables import is_workbook, read_text
from irmanet.data.sources import Source
from irmanet.data.splits import Split
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import Scheme
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import DataSummary, RunFolder

FORMAT = 3
_SIDES = ("train", "val", "test")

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


class ImagePrint(NamedTuple):
    """Hashes of an image's bytes, its pixels or features, its labels, and its reduced pixels if it has any.

    No hash is made from a patient's id.
    """

    file: str | None
    content: str | None
    labels: str
    reduced: str | None = None

    def is_same_image(self, before: "ImagePrint") -> bool:
        """Whether its file or its pixels are as they were."""
        return (self.file is not None and self.file == before.file) or self.content == before.content


class Listing(NamedTuple):
    """How a run's table or folder was read, so that it is read alike when the run goes on.

    Attributes:
        format2: Whether it was read by the rules of the releases up to format 2.
        encoding: The encoding that was assumed for a table that is not Unicode.
    """

    format2: bool = False
    encoding: str | None = None


@dataclass(frozen=True)
class RunData:
    """A run's data set and each fold's split.

    Attributes:
        read_differently: The images that are unchanged, but that now give the model different pixels.
    """

    dataset: DataSet
    scheme: Scheme
    splits: Sequence[Split]
    read_differently: Sequence[str] = ()
    listing: Listing = field(default_factory=Listing)

    @cached_property
    def prints(self) -> dict[str, ImagePrint]:
        return image_prints(self.dataset, self.scheme)

    def log_new_readings(self) -> None:
        if self.read_differently:
            log(
                "These images now read differently than when the run began, and it goes on with them as they "
                f"read now: {first_few(self.read_differently, limit=50)}."
            )

    def save(self, folder: RunFolder) -> None:
        sides = zip(*(split.sides(len(self.dataset.records)) for split in self.splits), strict=True)
        header = ("image_id", *(f"fold{number + 1}" for number in range(len(self.splits))))
        write_csv(folder.splits, header, ((name, *row) for name, row in zip(self.prints, sides, strict=True)))
        stored = {"format": FORMAT, "listing": self.listing._asdict(), "images": self.prints}
        write_json(folder.image_fingerprints, stored)


def image_prints(dataset: DataSet, scheme: Scheme) -> dict[str, ImagePrint]:
    first_of_patient: dict[str, str] = {}
    prints = {}
    for at, record in enumerate(dataset.records):
        content = record.content if dataset.features is None else digest(dataset.features[at].tobytes())
        group = record.patient and first_of_patient.setdefault(record.patient, record.id)
        label_set = scheme.label_set(record.labels)
        unknown = sorted(label_set.unknown) if label_set else []
        labels = fingerprint(scheme.label(record.labels), record.code, record.side, group, *unknown)[:12]
        prints[record.id] = ImagePrint(record.file, content, labels, record.reduced)
    return prints


def recall(folder: RunFolder, stored: Mapping[str, list[str]], dataset: DataSet, scheme: Scheme) -> RunData:
    """A run's data as it is stored, unless an image or its labels have changed."""
    changed, read_differently = [], []
    for name, now in image_prints(dataset, scheme).items():
        before = ImagePrint(*stored[name])
        if now.labels != before.labels or not now.is_same_image(before):
            changed.append(name)
        elif (now.content, now.reduced) != (before.content, before.reduced):
            read_differently.append(name)
    refuse_differences(folder, changed=changed)
    rows = read_csv(folder.splits)
    folds = [column for column in rows[0] if column != "image_id"]
    splits = [split_of([row[fold] for row in rows]) for fold in folds]
    return RunData(dataset, scheme, splits, read_differently)


def listings(stored: Mapping[str, Any], source: Source) -> list[Listing]:
    """The ways in which a run may have read its data, given its ``fingerprints.json``.

    A run goes on with the class names that it began with, even garbled ones: its weights are in their order.
    """
    listing = Listing(**stored["listing"]) if isinstance(stored.get("listing"), dict) else Listing(True)
    if source.name != "table" or source.encoding or is_workbook(source.file):
        return [listing]
    if read_text(source.file).is_unicode:
        return [listing._replace(encoding=None)]
    # The releases up to format 2 took one of these two, and did not record which.
    encodings = [listing.encoding] if listing.encoding else ["cp1252", "cp1251"]
    return [listing._replace(encoding=encoding) for encoding in encodings]


def differences(
    stored: Mapping[str, Sequence[str]], data: RunData, with_labels: bool
) -> dict[str, list[str]]:
    """The images that were added, removed or changed since a run stored these hashes."""
    changed = []
    for name, now in data.prints.items():
        if name in stored:
            before = ImagePrint(*stored[name])
            if not now.is_same_image(before) or (with_labels and now.labels != before.labels):
                changed.append(name)
    return {
        "added": [name for name in data.prints if name not in stored],
        "removed": [name for name in stored if name not in data.prints],
        "changed": changed,
    }


def split_of(sides: Sequence[str]) -> Split:
    """Build a split from each record's "train", "val" or "test" label."""
    return Split(*(np.flatnonzero(np.array(sides) == side) for side in _SIDES))


def refuse_differences(folder: RunFolder, **differences: Sequence[str]) -> None:
    """Refuse to go on with other data than the run began with, and name what differs."""
    if named := described(differences):
        raise IrmanetError(
            f"The data has changed since {folder.path} was started ({named}). "
            "Put it back, or train a new run."
        )


def described(differences: Mapping[str, Sequence[str]]) -> str:
    """Name a few images of each kind of difference. Empty if there is none."""
    named = [f"{kind}: {first_few(names, limit=5)}" for kind, names in differences.items() if names]
    return f"images or labels {'; '.join(named)}" if named else ""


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
