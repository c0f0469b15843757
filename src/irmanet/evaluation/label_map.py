"""Mapping another data set's labels onto a model's classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from irmanet.core.spelling import column_name, folded
from irmanet.core.terminal import log
from irmanet.data.readers.tables import read_table
from irmanet.data.records import Record
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import LabelSet, Scheme

_LISTED = 30


class Rule(NamedTuple):
    """A mapping from one of the data's labels to a class. An empty ``target`` leaves the label out.

    Attributes:
        place: The rule's line in a table; None if it was typed on the command line.
    """

    label: str
    target: str
    place: str | None = None

    def __str__(self) -> str:
        return self.place or f"--map {quote(f'{self.label}={self.target}')}"


def read_rules(typed: Sequence[str], file: Path | None) -> list[Rule]:
    """Read rules from ``LABEL=CLASS`` arguments and from a table with the columns ``label`` and ``class``."""
    rules = []
    for text in typed:
        label, equals, target = text.rpartition("=")
        if not (equals and label.strip()):
            raise IrmanetError(f"--map {text}: write LABEL=CLASS, or LABEL= to leave that label out.")
        rules.append(Rule(label, target.strip()))
    if file:
        table = read_table(file, "label")
        if "class" not in table.columns:
            raise IrmanetError(f"{file} needs the columns 'label' (in the data) and 'class' (of the model).")
        rules += [Rule(row["label"], row.cells.get("class", ""), row.place) for row in table.rows]
    return rules


@dataclass(frozen=True)
class LabelMap:
    """Reads labels under the ``data`` scheme, and maps them onto the ``classes`` of the ``model`` scheme."""

    data: Scheme
    model: Scheme
    classes: Sequence[str]
    rules: Sequence[Rule] = ()

    def truths(self, records: Sequence[Record]) -> list[LabelSet | str | None]:
        """Each record's labels, or the reason to leave it out, or None if it is not labelled."""
        sets = [self.data.label_set(record.labels) for record in records]
        if self.model.is_regression and self.rules:
            raise IrmanetError(
                f"{self.rules[0]}: this model predicts a number, so it has no classes to map to."
            )
        if self.data.is_ordered and self.model.is_ordered:  # Any value on the model's scale can be scored.
            return list(sets)
        present = sorted({*self.data.columns}.union(*(labels.positive for labels in sets if labels)))
        named = {label: self._targets.get(self._key(label), self._class(label) or label) for label in present}
        self._check(named)
        if not self.model.is_multilabel:
            return [labels and self._one_class(labels, named) for labels in sets]
        unlabelled = self._never_labelled(named)
        return [labels and self._labels(labels, named, unlabelled) for labels in sets]

    def _one_class(self, labels: LabelSet, named: dict[str, str]) -> LabelSet | str:
        classes = frozenset(named[label] for label in labels.positive) - {""}
        if len(classes) == 1:
            return LabelSet(classes)
        if labels.positive and not classes:
            return "its label is mapped to no class"
        return f"it has {len(classes)} labels, and the model gives one"

    def _labels(self, labels: LabelSet, named: dict[str, str], unlabelled: frozenset[str]) -> LabelSet | None:
        positive, unknown = (frozenset(named[label] for label in names) - {""} for names in labels)
        unknown = (unknown | unlabelled) - positive
        return LabelSet(positive, unknown) if positive or not unknown >= {*self.classes} else None

    def _never_labelled(self, named: dict[str, str]) -> frozenset[str]:
        """The classes that the data says nothing about."""
        absent = [name for name in self.classes if name not in named.values()]
        unknown = [name for name in absent if self.data.columns or self._targets.get(self._key(name)) == ""]
        if unknown:
            log(f"These labels of the model's are not scored: {first_few(unknown, limit=_LISTED)}.")
        if negative := [name for name in absent if name not in unknown]:
            log(
                f"No image has {first_few(negative)}, so predicting them counts as wrong. "
                f"If nobody looked for such a label, add {Rule(negative[0], '')}."
            )
        return frozenset(unknown)

    def _check(self, named: dict[str, str]) -> None:
        keys = {*map(self._key, [*named, *self.classes])}
        for rule in self.rules:
            if not rule.place and self._key(rule.label) not in keys:  # A table may serve several data sets.
                raise IrmanetError(f"{rule}: the data's labels are {first_few([*named], limit=_LISTED)}.")
        if not (new := sorted(set(named.values()) - {"", *self.classes})):
            return
        warning = f"The model was not trained on these classes, so they count as wrong: {first_few(new)}."
        advice = (
            f"Map each onto one of its classes ({first_few(self.classes, limit=_LISTED)}) as in "
            f"{Rule(new[0], self.classes[0])}, or leave it out with {Rule(new[0], '')}."
        )
        if self.data.axes and self.model.axes:
            log(warning)
        elif self.model.axes or self.model.is_ordered or not {*self.classes} & {*named.values()}:
            raise IrmanetError(f"The model does not know {first_few(new, limit=_LISTED)}. {advice}")
        else:
            log(f"{warning} {advice}")

    @cached_property
    def _targets(self) -> dict[str, str]:
        targets: dict[str, str] = {}
        for rule in self.rules:
            if (target := rule.target and self._class(rule.target)) is None:
                classes = first_few(self.classes, limit=_LISTED)
                raise IrmanetError(f"{rule}: the model has no class {rule.target!r}. It has {classes}.")
            if targets.setdefault(self._key(rule.label), target) != target:
                raise IrmanetError(f"{rule}: {rule.label!r} is mapped twice. Keep one rule for it.")
        return targets

    def _class(self, label: str) -> str | None:
        """Find a label's class: ``Hand`` matches ``hand``, and ``1`` matches ``01`` if no class is ``1``."""
        key = self._key(label)
        number = key.isdecimal() and not self.model.axes and f"number {key.lstrip('0')}"
        return self._spellings.get(key) or self._spellings.get(number or key)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        known = {self._key(label): label for label in self.classes}
        return known | {f"number {key.lstrip('0')}": label for key, label in known.items() if key.isdecimal()}

    def _key(self, label: str) -> str:
        return column_name(folded(label)) if self.data.columns or self.model.columns else folded(label)
