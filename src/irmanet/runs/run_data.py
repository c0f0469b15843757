"""The images and folds that a run began with. They are stored, so no later release changes them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from irmanet.data.dataset import DataSet
from irmanet.data.splits import Split
from irmanet.errors import IrmanetError, first_few
from irmanet.files import read_csv, write_csv, write_json
from irmanet.fingerprints import digest, fingerprint
from irmanet.irma import Scheme
from irmanet.runs.folder import FORMAT, RunFolder
from irmanet.terminal import tell

_SIDES = ("train", "val", "test")


class ImagePrint(NamedTuple):
    """Hashes of an image's bytes, its pixels or features, its labels, and its reduced pixels if it has any.

    None is of a patient's id.
    """

    file: str | None
    content: str | None
    labels: str
    reduced: str | None = None


@dataclass(frozen=True)
class RunData:
    """A run's data set and each fold's split.

    Attributes:
        read_differently: The images that are as they were, but that now give the model other pixels.
    """

    dataset: DataSet
    scheme: Scheme
    splits: Sequence[Split]
    read_differently: Sequence[str] = ()

    @cached_property
    def prints(self) -> dict[str, ImagePrint]:
        return image_prints(self.dataset, self.scheme)

    def tell_of_new_readings(self) -> None:
        if self.read_differently:
            tell(
                "These images now read differently than when the run began, and it goes on with them as they "
                f"read now: {first_few(self.read_differently, limit=50)}."
            )

    def save(self, folder: RunFolder) -> None:
        sides = zip(*(split.sides(len(self.dataset.records)) for split in self.splits), strict=True)
        header = ("image_id", *(f"fold{number + 1}" for number in range(len(self.splits))))
        write_csv(folder.splits, header, ((name, *row) for name, row in zip(self.prints, sides, strict=True)))
        write_json(folder.image_fingerprints, {"format": FORMAT, "images": self.prints})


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
    dataset = max(
        spellings(dataset),
        key=lambda own: sum(
            now.labels == ImagePrint(*stored[name]).labels for name, now in image_prints(own, scheme).items()
        ),
    )
    changed, read_differently = [], []
    for name, now in image_prints(dataset, scheme).items():
        before = ImagePrint(*stored[name])
        same_file = now.file is not None and now.file == before.file
        if now.labels != before.labels or not (same_file or now.content == before.content):
            changed.append(name)
        elif (now.content, now.reduced) != (before.content, before.reduced):
            read_differently.append(name)
    refuse_differences(folder, changed=changed)
    rows = read_csv(folder.splits)
    folds = [column for column in rows[0] if column != "image_id"]
    splits = [split_of([row[fold] for row in rows]) for fold in folds]
    return RunData(dataset, scheme, splits, read_differently)


def spellings(dataset: DataSet) -> list[DataSet]:
    """The data set, and the same with Windows-1251 labels taken for Windows-1252, as format 1 took them.

    A run goes on with the class names that it began with, since its weights are in their order.
    """

    def misread(text: str) -> str:
        with suppress(UnicodeError):
            return text.encode("cp1251").decode("cp1252")
        return text

    records = [
        replace(r, labels={misread(column): misread(label) for column, label in r.labels.items()})
        for r in dataset.records
    ]
    return [dataset] if records == dataset.records else [dataset, replace(dataset, records=records)]


def split_of(sides: Sequence[str]) -> Split:
    """From the side of each record."""
    return Split(*(np.flatnonzero(np.array(sides) == side) for side in _SIDES))


def refuse_differences(folder: RunFolder, **differences: Sequence[str]) -> None:
    """Refuse to go on with other data than the run began with, and name what differs."""
    if named := [f"{kind}: {first_few(names, limit=5)}" for kind, names in differences.items() if names]:
        raise IrmanetError(
            f"The data has changed since {folder.path} was started (images or labels {'; '.join(named)}). "
            "Put it back, or train a new run."
        )
