"""Printing a data set's image counts by split, scheme and label."""

from collections import Counter
from collections.abc import Iterator, Sequence

from irmanet.core.terminal import print_table, show
from irmanet.data.records import Record
from irmanet.data.splits import Split
from irmanet.errors import first_few
from irmanet.irma import CODE_COLUMN, LabelSet, Scheme

_RARE_BELOW = 3
_CODE_SCHEMES = ("technical", "directional", "anatomical", "biological", "irma")
_IRMA_COLUMNS = {"05_class": "irma2005", "06_class": "irma2006"}


def print_inventory(records: Sequence[Record], split: Split) -> None:
    """Counts for each scheme that the labels allow, and its rare and unseen classes."""
    rows, notes = [], []
    for name, scheme in _schemes(records):
        train, val, test = (
            Counter(label for at in side if (label := scheme.label(records[at].labels)))
            for side in (split.train, split.val, split.test)
        )
        rare = sorted(label for label, count in train.items() if count < _RARE_BELOW)
        unseen = sorted((val | test).keys() - train.keys())
        unlabelled = len(records) - (train + val + test).total()
        counts = [
            *(f"{side.total()} in {len(side)}" for side in (train, val, test)),
            unlabelled,
            len(rare),
            len(unseen),
        ]
        rows.append([name, *map(str, counts)])
        for kind, labels in (("rare", rare), ("unseen", unseen)):
            notes += [f"{name}, {kind}: {first_few(labels, limit=4)}"] if labels else []
    print_table(
        ["scheme", "train", "val", "test", "no label", "rare", "unseen"],
        rows,
        title="Images in classes, under the default split",
        note=f"Rare: fewer than {_RARE_BELOW} training images. Unseen: none, so its images count as wrong.",
    )
    if notes:
        show("Classes to look at:", *notes)


def _schemes(records: Sequence[Record]) -> Iterator[tuple[str, Scheme]]:
    columns = list(dict.fromkeys(column for record in records for column in record.labels))
    if CODE_COLUMN in columns:
        yield from ((name, Scheme.model_validate({"name": name})) for name in _CODE_SCHEMES)
    for column in columns:
        # IRMA's label files also hold each image's name, and its codes of earlier years.
        if column != "image_id" and CODE_COLUMN not in column:
            yield _IRMA_COLUMNS.get(column, column), Scheme(name="column", column=column)


def print_label_counts(labels: Sequence[LabelSet | None], split: Split) -> None:
    sides = [[image for at in side if (image := labels[at])] for side in (split.train, split.val, split.test)]
    positives = [Counter(label for image in side for label in image.positive) for side in sides]
    unknown = Counter(label for side in sides for image in side for label in image.unknown)
    rows = [
        [
            label,
            *(
                f"{n[label]} ({n[label] / (len(side) or 1):.0%})"
                for n, side in zip(positives, sides, strict=True)
            ),
            str(unknown[label]),
        ]
        for label in sorted(set(unknown).union(*positives))
    ]
    print_table(
        ["label", "train", "val", "test", "unknown"],
        [*rows, ["labelled images", *(str(len(side)) for side in sides), ""]],
        title="Images with each label, under the default split",
        note=f"{labels.count(None)} images are not labelled.",
    )
