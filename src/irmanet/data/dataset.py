"""A data set whose every label and image was read before anything is trained on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from irmanet.data.feature_table import read_features
from irmanet.data.image_store import ImageStore
from irmanet.data.images import UnreadableImageError
from irmanet.data.records import Record, by_name
from irmanet.data.sources import Source
from irmanet.data.splits import related_groups
from irmanet.errors import IrmanetError, first_few
from irmanet.files import exclusive, write_csv
from irmanet.fingerprints import digest, fingerprint
from irmanet.irma import Scheme
from irmanet.terminal import progress


@dataclass(frozen=True)
class LeftOut:
    """An image that is listed but not used."""

    record: Record
    reason: str
    leaks: bool = False

    def __str__(self) -> str:
        return f"{self.record.place}: {self.record.path}: {self.reason}"


@dataclass(frozen=True)
class DataSet:
    """Records in the order of their names, with a row of ``features`` each if those were precomputed."""

    records: Sequence[Record]
    left_out: Sequence[LeftOut] = ()
    features: np.ndarray | None = None

    @cached_property
    def content(self) -> str:
        """Identifies what a method sees: the pixels or the features, in order."""
        if self.features is not None:
            return digest(self.features.tobytes())
        return fingerprint([record.content for record in self.records])

    def labels(self, scheme: Scheme) -> list[str | None]:
        """Each record's class, or None where it has none."""
        labels = [scheme.label(record.labels) for record in self.records]
        if not any(labels):
            columns = sorted({column for record in self.records for column in record.labels})
            raise IrmanetError(
                f"scheme={scheme.name} needs labels in a column '{scheme.column}', but the data has only "
                f"{first_few(columns) or 'empty ones'}. Choose one with scheme=column scheme.column=NAME."
            )
        return labels


def open_dataset(source: Source, cache_root: Path, feature_file: Path | None = None) -> DataSet:
    """Read a source and check it. With a table of features, no image file is needed."""
    records = listed = by_name(source.read(cache_root, with_images=feature_file is None))
    unreadable: list[LeftOut] = []
    if feature_file is None:
        store = ImageStore(cache_root)
        with exclusive(store.root):
            records, unreadable = read_images(records, store.admit)
    if not source.skip_unreadable:
        refuse_unreadable(unreadable, len(listed), "data.skip_unreadable=true")
    leaking = find_leaks(records)
    # IRMA's split is given and cannot be mended by its user, so there the training copy gives way.
    if leaking and source.name != "irma":
        raise IrmanetError(
            f"The split leaks, which would flatter every result:\n  {_listed(leaking)}\n"
            "Move these to one side, or delete the column 'split' to get a seeded split."
        )
    dropped = {leak.record.id for leak in leaking}
    records = [record for record in records if record.id not in dropped]
    features = read_features(feature_file, records) if feature_file else None
    return DataSet(records, [*unreadable, *leaking], features)


def read_images(
    records: Sequence[Record], identify: Callable[[Path], str]
) -> tuple[list[Record], list[LeftOut]]:
    """The readable records with their content filled in, and the others with the reason."""
    readable, unreadable = [], []
    with progress("reading images", len(records)) as bar:
        for record in records:
            try:
                readable.append(replace(record, content=identify(record.path)))
            except UnreadableImageError as error:
                unreadable.append(LeftOut(record, error.reason))
            bar.update()
    return readable, unreadable


def refuse_unreadable(unreadable: Sequence[LeftOut], total: int, switch: str) -> None:
    if unreadable:
        raise IrmanetError(
            f"{len(unreadable)} of {total} images cannot be read:\n  {_listed(unreadable)}\n"
            f"Mend them, or go on without them by adding {switch}."
        )


def write_left_out(folder: Path, left_out: Sequence[LeftOut]) -> None:
    if left_out:
        write_csv(folder / "skipped.csv", ("image_id", "reason"), ((x.record.id, x.reason) for x in left_out))


def find_leaks(records: Sequence[Record]) -> list[LeftOut]:
    """The images that share a patient or their pixels with one that is held out from them."""
    leaks = []
    for group in related_groups(records):
        members = [records[position] for position in group]
        held_out = max(members, key=lambda record: (None, "train", "val", "test").index(record.side))
        for record in members:
            if record.side != held_out.side:
                shared = "picture" if record.content and record.content == held_out.content else "patient"
                reason = f"in {record.side}, but the same {shared} as {held_out.id} in {held_out.side}"
                leaks.append(LeftOut(record, reason, leaks=True))
    return leaks


def _listed(problems: Sequence[LeftOut]) -> str:
    return first_few([str(problem) for problem in problems], "\n  ")
