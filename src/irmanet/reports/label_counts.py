"""How the labels of one scheme fall on the sides of a split."""

from collections import Counter
from collections.abc import Sequence

from irmanet.data.splits import Split
from irmanet.irma import LabelSet
from irmanet.terminal import print_table


def print_label_counts(labels: Sequence[LabelSet | None], split: Split) -> None:
    sides = [[own for at in side if (own := labels[at])] for side in (split.train, split.val, split.test)]
    positives = [Counter(label for own in side for label in own.positive) for side in sides]
    unknown = Counter(label for side in sides for own in side for label in own.unknown)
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
