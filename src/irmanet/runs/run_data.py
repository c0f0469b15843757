"""The images and splits that a run began with: storing them, and reading them again when it goes on."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from irmanet.core.files import read_csv, read_json, require_format, write_csv, write_json
from irmanet.core.fingerprints import digest, fingerprint
from irmanet.core.signals import stop_request
from irmanet.core.terminal import log
from irmanet.data.dataset import DataSet, read_source
from irmanet.data.patients import NO_COLUMN, UnknownPatientColumnError
from irmanet.data.readers.decoding import STANDARD
from irmanet.data.readers.tables import is_text, read_text
from irmanet.data.seen import SeenImages
from irmanet.data.sources import Source
from irmanet.data.splits import Split, related_groups
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import Scheme
from irmanet.runs import format1, layout
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import Run
from irmanet.runs.layout import DataSummary, File

_FINGERPRINTS_FORMAT = 3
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
        return _image_prints(self.dataset, self.scheme)

    def log_new_readings(self) -> None:
        if self.read_differently:
            log(
                "These images now read differently than when the run began, and it goes on with them as they "
                f"read now: {first_few(self.read_differently, limit=50)}."
            )

    def save(self, run: Run) -> None:
        folds = {f"fold{number}": split for number, split in enumerate(self.splits, start=1)}
        _write_splits(run.path / File.SPLITS, self.dataset, folds)
        stored = {"format": _FINGERPRINTS_FORMAT, "listing": self.listing._asdict(), "images": self.prints}
        write_json(run.path / File.FINGERPRINTS, stored)

    def changes_since(self, stored: Mapping[str, Sequence[str]], with_labels: bool) -> str:
        """Name the images that were added, removed or changed since a run stored these hashes."""
        changed = []
        for name, now in self.prints.items():
            before = ImagePrint(*stored[name]) if name in stored else now
            if not now.is_same_image(before) or (with_labels and now.labels != before.labels):
                changed.append(name)
        added = [name for name in self.prints if name not in stored]
        return _described(added=added, removed=[n for n in stored if n not in self.prints], changed=changed)


class DataReader:
    """Reads each data set only once, for all the runs and new jobs that use it."""

    def __init__(self) -> None:
        self._datasets: dict[str, DataSet] = {}

    def read(self, config: RunConfig, format2: bool = False) -> DataSet:
        """Read a config's data set as it is now, without its table of features."""
        options = (config.cache_root, config.method.feature_file is None, config.read_reduced, format2)
        if (key := fingerprint(config.data, *options)) not in self._datasets:
            resolution = config.input.resolution(config.input.size or 0) if config.input else STANDARD
            self._datasets[key] = read_source(config.data, *options, resolution)
            stop_request.raise_if_stopped()  # An interrupted decoder looks like an unreadable image.
        return self._datasets[key]

    def data_of(self, run: Run, config: RunConfig) -> RunData:
        """Return the data that a run began with. Its split was accepted then, and is not judged again."""
        stored, refusals = read_json(run.path / File.FINGERPRINTS), []
        for listing in _listings(stored, config.data):
            try:
                return replace(self._recall(run, config, stored, listing), listing=listing)
            except IrmanetError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def bring_up_to_date(self, run: Run, config: RunConfig) -> RunData:
        """Like ``data_of``, but also migrate the run if need be. It must be unfinished and locked."""
        data, outdated = self.data_of(run, config), run.state.format == 1
        data.log_new_readings()
        if outdated:
            _log_leaks(data)
            format1.migrate_stages(run, config, len(data.dataset.records))
        if outdated or data.read_differently:
            data.save(run)
        if run.state.format < layout.FORMAT:
            run.update(format=layout.FORMAT)
        return data

    def _recall(self, run: Run, config: RunConfig, stored: dict[str, Any], listing: Listing) -> RunData:
        if listing.encoding:
            config = config.changed({"data.encoding": listing.encoding})
        if isinstance(images := stored.get("images"), dict):
            require_format(run.path / File.FINGERPRINTS, stored, _FINGERPRINTS_FORMAT)
            return recall(run, images, self._same_images(run, config, images, listing.format2), config.scheme)
        dataset = self._same_images(run, config, stored, format2=True)
        comparison = format1.compare(stored, dataset, config)
        _refuse_differences(run, changed=comparison.changed)
        if config.split.folds == 1 and (run.path / File.SPLIT).exists():
            splits = read_splits(run.path / File.SPLIT)
        else:
            splits = format1.splits(dataset.records, comparison, config.split)
        return RunData(dataset, config.scheme, splits, comparison.read_differently)

    def _same_images(self, run: Run, config: RunConfig, names: Collection[str], format2: bool) -> DataSet:
        try:
            readable = self.read(config, format2)
        except UnknownPatientColumnError:  # The folds are stored, so they do not depend on the answer.
            readable = self.read(config.changed({"data.patient": NO_COLUMN}), format2)
        dataset = readable.only(names, "left out when the run began")
        present = {record.id for record in dataset.records}
        extra = [item.record.id for item in dataset.left_out if item.record.id not in names]
        _refuse_differences(
            run,
            added=extra if len(extra) > run.state.data.left_out else [],
            removed=[name for name in names if name not in present],
        )
        key = fingerprint(source_key(config), extra, format2)
        if key not in self._datasets:
            self._datasets[key] = dataset.with_features(config.method.feature_file)
        return self._datasets[key]


def source_key(config: RunConfig) -> str:
    """Hash the settings that decide which images and features a job reads."""
    return fingerprint(config.data, config.method.feature_file, config.cache_root, config.read_reduced)


def _image_prints(dataset: DataSet, scheme: Scheme) -> dict[str, ImagePrint]:
    first_of_patient: dict[str, str] = {}
    first_of_group: dict[str, str] = {}
    prints = {}
    for at, record in enumerate(dataset.records):
        content = record.content if dataset.features is None else digest(dataset.features[at].tobytes())
        group = record.patient and first_of_patient.setdefault(record.patient, record.id)
        label_set = scheme.label_set(record.labels)
        others = sorted(label_set.unknown) if label_set else []
        others += [first_of_group.setdefault(record.group, record.id)] if record.group else []
        labels = fingerprint(scheme.label(record.labels), record.code, record.split, group, *others)[:12]
        prints[record.id] = ImagePrint(record.file, content, labels, record.reduced)
    return prints


def recall(run: Run, stored: Mapping[str, list[str]], dataset: DataSet, scheme: Scheme) -> RunData:
    """A run's data as it is stored, unless an image or its labels have changed."""
    changed, read_differently = [], []
    for name, now in _image_prints(dataset, scheme).items():
        before = ImagePrint(*stored[name])
        if now.labels != before.labels or not now.is_same_image(before):
            changed.append(name)
        elif (now.content, now.reduced) != (before.content, before.reduced):
            read_differently.append(name)
    _refuse_differences(run, changed=changed)
    return RunData(dataset, scheme, read_splits(run.path / File.SPLITS), read_differently)


def _listings(stored: Mapping[str, Any], source: Source) -> list[Listing]:
    """The ways in which a run may have read its data, given its ``fingerprints.json``.

    A run goes on with the class names that it began with, even garbled ones: its weights are in their order.
    """
    listing = Listing(**stored["listing"]) if isinstance(stored.get("listing"), dict) else Listing(True)
    if source.name != "table" or source.encoding or not is_text(source.file):
        return [listing]
    if read_text(source.file).is_unicode:
        return [listing._replace(encoding=None)]
    # The releases up to format 2 took one of these two, and did not record which.
    encodings = [listing.encoding] if listing.encoding else ["cp1252", "cp1251"]
    return [listing._replace(encoding=encoding) for encoding in encodings]


def _refuse_differences(run: Run, **differences: Sequence[str]) -> None:
    """Refuse to go on with other data than the run began with, and name what differs."""
    if named := _described(**differences):
        raise IrmanetError(
            f"The data has changed since {run.path} was started ({named}). Put it back, or train a new run."
        )


def _described(**differences: Sequence[str]) -> str:
    """Name a few images of each kind of difference. Empty if there is none."""
    named = [f"{kind}: {first_few(names, limit=5)}" for kind, names in differences.items() if names]
    return f"images or labels {'; '.join(named)}" if named else ""


def _log_leaks(data: RunData) -> None:
    test, groups = set(data.splits[0].test.tolist()), related_groups(data.dataset.records)
    if leaking := sum(len(test.intersection(group)) for group in groups if not test.issuperset(group)):
        log(
            f"The run keeps the split that it had, in which {leaking} test images share a patient or a "
            "picture with training. Its metrics are therefore optimistic; a new run would avoid the overlap."
        )


def read_splits(table: Path) -> list[Split]:
    """Read the one split of ``split.csv``, or each fold's split from ``splits.csv``."""
    rows = read_csv(table)
    columns = [
        np.array([row[name] for row in rows]) for name in rows[0] if re.fullmatch(r"split|fold\d+", name)
    ]
    return [
        Split(*(np.flatnonzero(column == name) for name in ("train", "val", "test"))) for column in columns
    ]


def _write_splits(table: Path, dataset: DataSet, splits: Mapping[str, Split]) -> None:
    columns = (split.names(len(dataset.records)) for split in splits.values())
    write_csv(table, ("image_id", *splits), zip((r.id for r in dataset.records), *columns, strict=True))


def write_split(folder: Path, dataset: DataSet, split: Split) -> None:
    _write_splits(folder / File.SPLIT, dataset, {"split": split})


def write_seen(
    folder: Path, config: RunConfig, dataset: DataSet, split: Split, inherited: Iterable[SeenImages]
) -> None:
    """Record the images that a model has seen, with those that its initial weights or members had seen."""
    seen = [dataset.records[at] for at in (*split.train, *split.val)]
    SeenImages.of(seen, inherited, getattr(config.data, "group", None)).save(folder / File.INDEX)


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
        fingerprint=fingerprint(dataset.content, [(r.id, dict(r.labels), r.split) for r in records]),
        test_set=fingerprint(test or dataset.content),  # Without one, runs on other data must still differ.
        official=fingerprint(sorted((r.id, r.code or "", r.split or "") for r in listed)) == _OFFICIAL_SPLIT,
        images=len(records),
        left_out=len(dataset.left_out),
    )
