"""A data set whose every label and image was read before training, and its counts by split and label."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from irmanet.core.files import exclusive, write_csv
from irmanet.core.fingerprints import digest, fingerprint
from irmanet.core.terminal import log, print_table, progress, show
from irmanet.data import label_checks
from irmanet.data.feature_table import read_features
from irmanet.data.groups import group_truths, with_groups
from irmanet.data.image_store import Hashes, ImageStore, with_exact_digests
from irmanet.data.patient_clues import NO_PATIENTS, ask_about_patients
from irmanet.data.patients import lack_patients, with_dicom_patients
from irmanet.data.readers.decoding import STANDARD, Resolution
from irmanet.data.readers.images import UnreadableImageError
from irmanet.data.records import LeftOut, Record, by_name, columns_in
from irmanet.data.sources import Source
from irmanet.data.splits import Split, SplitSettings, find_leaks, make_benchmark_splits, make_splits
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import CODE_COLUMN, LabelSet, Scheme
from irmanet.irma.schemes import AXIS_SCHEMES, positive_class

Identify = Callable[[Iterable[Path]], Iterable[Hashes | UnreadableImageError]]

_RARE_BELOW = 3
_IRMA_COLUMNS = {"05_class": "irma2005", "06_class": "irma2006"}


@dataclass(frozen=True)
class DataSet:
    """Records in the order of their names, with a row of ``features`` each if those were precomputed.

    Attributes:
        is_benchmark: Whether it is IRMA, whose split a user cannot fix and whose folds must stay comparable.
    """

    records: Sequence[Record]
    left_out: Sequence[LeftOut] = ()
    features: np.ndarray | None = None
    is_benchmark: bool = False

    @cached_property
    def content(self) -> str:
        """A digest of the images or the features, in order, which reduced decoding does not change."""
        if self.features is not None:
            return digest(self.features.tobytes())
        return fingerprint([record.content for record in self.records])

    @cached_property
    def as_read(self) -> str:
        """A digest of the working copies or the features that a method gets, which may be reduced."""
        if self.features is not None:
            return self.content
        return fingerprint([record.working_copy for record in self.records])

    def labels(self, scheme: Scheme) -> list[str | None]:
        """Each record's ``Scheme.label``, which is None where it is not labelled."""
        labels = [scheme.label(record.labels) for record in self.records]
        if all(label is None for label in labels):
            label_checks.require_columns(self.records, scheme)
            raise IrmanetError(f"No image has a known label in {first_few(scheme.table_columns)}.")
        return labels

    def label_sets(self, scheme: Scheme) -> list[LabelSet | None]:
        """Each record's positive and unknown labels, or None where it is not labelled."""
        return [scheme.label_set(record.labels) for record in self.records]

    def ambiguities(self, column: str) -> list[str]:
        return label_checks.ambiguities(self.records, column)

    def require_clear_labels(self, scheme: Scheme) -> None:
        label_checks.require_clear_labels(self.records, scheme)

    def require_learnable_labels(self, scheme: Scheme) -> None:
        """Check the labels for a new run. A trained model has its classes already, and needs fewer checks."""
        self.require_clear_labels(scheme)
        labels = self.labels(scheme)
        label_checks.refuse_lists_as_classes(self.records, scheme)
        label_checks.refuse_measurements_as_classes(self.records, scheme)
        if any(record.group for record in self.records):
            positive = positive_class(scheme, sorted({*filter(None, labels)}))
            group_truths(self.records, self.label_sets(scheme), scheme, positive)

    def splits(self, settings: SplitSettings, scheme: Scheme | None = None) -> list[Split]:
        if self.is_benchmark:
            return make_benchmark_splits(self.records, self.left_out, settings, scheme)
        return make_splits(self.records, settings, scheme)

    def checked_splits(self, source: Source, settings: SplitSettings, scheme: Scheme) -> list[Split]:
        """Split for a new training, unless the labels cannot be learnt or the patients are unclear."""
        self.require_learnable_labels(scheme)
        if source.finds_patients:
            ask_about_patients(self.records, scheme)
        return self.splits(settings, scheme)

    def without_leaks(self) -> "DataSet":
        """Leave out the images that share a patient or a picture with an image in a held-out split."""
        leaks = find_leaks(self.records)
        leaking = {leak.record.id for leak in leaks}
        records = [record for record in self.records if record.id not in leaking]
        return replace(self, records=records, left_out=[*self.left_out, *leaks])

    def only(self, names: Container[str], reason: str) -> "DataSet":
        """Keep only the named images, and record the rest as left out for ``reason``."""
        others = [LeftOut(record, reason) for record in self.records if record.id not in names]
        records = [record for record in self.records if record.id in names]
        return replace(self, records=records, left_out=[*self.left_out, *others])

    def with_features(self, file: Path | None) -> "DataSet":
        return replace(self, features=read_features(file, self.records)) if file else self


def read_source(
    source: Source,
    cache_root: Path,
    with_images: bool = True,
    reduced: bool = False,
    format2: bool = False,
    resolution: Resolution = STANDARD,
) -> DataSet:
    """Read a source, and store its readable images in the cache. Unreadable images are not refused yet.

    Args:
        format2: Whether to list it as the releases up to format 2 did, for one of their runs.
        resolution: That of the working copies which will be needed, so that a file is decoded only once.
    """
    store = ImageStore(cache_root)
    records = source.read(cache_root, with_images, format2)
    if not with_images:
        records = with_groups(by_name(records), getattr(source, "group", None))
        return DataSet(records, is_benchmark=source.name == "irma")
    with exclusive(store.root):
        return read_dataset(source, records, partial(store.admit, reduced=reduced, resolution=resolution))


def read_dataset(source: Source, listed: Sequence[Record], identify: Identify) -> DataSet:
    """Read the images and the patients of what a source lists."""
    records, unreadable = read_images(by_name(listed), identify)
    if source.finds_patients and lack_patients(listed):
        records = with_dicom_patients(records, unless_all_alike=True)
    return DataSet(
        with_groups(records, getattr(source, "group", None)), unreadable, is_benchmark=source.name == "irma"
    )


def require_sound(dataset: DataSet, skip_unreadable: bool) -> DataSet:
    """Return the data set for a new run. Refuse unreadable images unless skipped, and leaks outside IRMA."""
    if not skip_unreadable:
        total = len(dataset.records) + len(dataset.left_out)
        refuse_unreadable(dataset.left_out, total, "data.skip_unreadable=true")
    sound = dataset.without_leaks()
    if (leaks := [item for item in sound.left_out if item.leaks]) and not dataset.is_benchmark:
        raise IrmanetError(
            f"The split leaks, which would make every result too good:\n  {_listed(leaks)}\n"
            "Move related images into the same split. For a table, data.split=none draws a new split."
        )
    return sound


def ready_to_train(
    dataset: DataSet, source: Source, feature_file: Path | None, record: str = "skipped.csv"
) -> DataSet:
    """Return the sound data set with its features, and warn of skipped images and unknown patients.

    Args:
        record: Where the user finds all skipped images later.
    """
    sound = require_sound(dataset, source.skip_unreadable).with_features(feature_file)
    if sound.left_out:
        log(f"Going on without these images, which {record} records:\n  {_listed(sound.left_out)}")
    if source.name != "demo" and not any(image.patient for image in sound.records):
        log(NO_PATIENTS)
    return sound


def read_images(records: Sequence[Record], identify: Identify) -> tuple[list[Record], list[LeftOut]]:
    """The readable records with their hashes filled in, and the unreadable records with the reason."""
    readable, unreadable = [], []
    with progress("reading images", len(records)) as bar:
        for record, result in zip(records, identify(record.path for record in records), strict=True):
            if isinstance(result, UnreadableImageError):
                unreadable.append(LeftOut(record, result.reason))
            else:
                readable.append(replace(record, **result._asdict()))
            bar.update()
    return with_exact_digests(readable), unreadable


def refuse_unreadable(unreadable: Sequence[LeftOut], total: int, switch: str) -> None:
    if unreadable:
        raise IrmanetError(
            f"{len(unreadable)} of {total} images cannot be read:\n  {_listed(unreadable)}\n"
            f"Fix them, or add {switch} to go on without them."
        )


def write_left_out(folder: Path, left_out: Sequence[LeftOut]) -> None:
    if left_out:
        write_csv(folder / "skipped.csv", ("image_id", "reason"), ((x.record.id, x.reason) for x in left_out))


def _listed(problems: Sequence[LeftOut]) -> str:
    return first_few([str(problem) for problem in problems], "\n  ")


def print_inventory(records: Sequence[Record], split: Split) -> None:
    """Print the counts of each scheme that the labels allow, and its rare and unseen classes."""
    rows, notes = [], []
    for name, scheme in _schemes(records):
        train, val, test = (
            Counter(label for at in part if (label := scheme.label(records[at].labels)))
            for part in split.parts
        )
        rare = sorted(label for label, count in train.items() if count < _RARE_BELOW)
        unseen = sorted((val | test).keys() - train.keys())
        unlabelled = len(records) - (train + val + test).total()
        sizes = [f"{part.total()} in {len(part)}" for part in (train, val, test)]
        rows.append([name, *sizes, str(unlabelled), str(len(rare)), str(len(unseen))])
        for kind, labels in (("rare", rare), ("unseen", unseen)):
            notes += [f"{name}, {kind}: {first_few(labels, limit=4)}"] if labels else []
    print_table(
        ["scheme", "train", "val", "test", "no label", "rare", "unseen"],
        rows,
        title="Images in classes, under the default split",
        note=f"A rare class has fewer than {_RARE_BELOW} training images. An unseen class has none, "
        "so its images count as wrong.",
    )
    if notes:
        show("Rare and unseen classes:", *notes)


def _schemes(records: Sequence[Record]) -> Iterator[tuple[str, Scheme]]:
    columns = columns_in(records)
    if CODE_COLUMN in columns:
        yield from ((name, Scheme.model_validate({"name": name})) for name in (*AXIS_SCHEMES, "irma"))
    for column in columns:
        # IRMA's label files also hold each image's name, and its codes of earlier years.
        if column != "image_id" and CODE_COLUMN not in column:
            yield _IRMA_COLUMNS.get(column, column), Scheme(name="column", column=column)


def print_number_summary(labels: Sequence[str | None], scheme: Scheme, split: Split) -> None:
    """Print how many numbers each split has, and their range."""
    rows = []
    for name, part in zip(("train", "val", "test"), split.parts, strict=True):
        numbers = scheme.places(label for at in part if (label := labels[at]))
        summary = [f"{one:g}" for one in np.quantile(numbers, (0, 0.5, 1))] if len(numbers) else [""] * 3
        rows.append([name, str(len(numbers)), *summary])
    print_table(
        ["split", "labelled images", "least", "median", "most"],
        rows,
        title="The numbers, under the default split",
        note=f"{labels.count(None)} images are not labelled.",
    )


def print_label_counts(labels: Sequence[LabelSet | None], scheme: Scheme, split: Split) -> None:
    """Print how many images of each split have each label, and for how many the label is unknown."""
    parts = [[image for at in part if (image := labels[at])] for part in split.parts]
    positives = [Counter(label for image in part for label in image.positive) for part in parts]
    unknown = Counter(label for part in parts for image in part for label in image.unknown)
    rows = []
    for label in scheme.in_order(set(unknown).union(*positives)):
        counts = zip((found[label] for found in positives), map(len, parts), strict=True)
        rows.append([label, *(f"{n} ({n / (total or 1):.0%})" for n, total in counts), str(unknown[label])])
    print_table(
        ["label", "train", "val", "test", "unknown"],
        [*rows, ["labelled images", *(str(len(part)) for part in parts), ""]],
        title="Images with each label, under the default split",
        note=f"{labels.count(None)} images are not labelled.",
    )
