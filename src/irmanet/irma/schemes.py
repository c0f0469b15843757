"""Label schemes: whether a model predicts the whole code, one axis, any columns, a grade or a number."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
from pydantic import Field, SerializerFunctionWrapHandler, field_validator, model_serializer, model_validator

from irmanet.core.settings import Settings
from irmanet.core.spelling import column_name, folded
from irmanet.irma.code import AXES, WILDCARD, Axis
from irmanet.irma.numbers import as_label, number_in

CODE_COLUMN = "irma_code"
AxisScheme = Literal["technical", "directional", "anatomical", "biological"]
AXIS_SCHEMES: dict[str, Axis] = dict(zip(get_args(AxisScheme), AXES, strict=True))
LABEL_SEPARATOR = "|"
ROW_SEPARATOR = "\x1e"  # Joins the cells of an image whose rows differ, as with a row for each box.

POSITIVE = frozenset(("1", "true", "t", "yes", "y", "x", "positive", "pos", "present", "✓", "✔"))
NEGATIVE = frozenset(("0", "false", "f", "no", "n", "negative", "neg", "absent"))
UNKNOWN = frozenset(("", "-1", "\N{MINUS SIGN}1", "?", "u", "uncertain", "unknown"))
_SELF_EVIDENT = ("1", "yes", "true")
_THRESHOLD = re.compile(r"youden|((sensitivity|specificity):)?(0?\.\d*[1-9]\d*|[1-9](\.\d+)?e-\d+)")
DEFAULT_BINS = 32


class LabelSet(NamedTuple):
    """An image's labels under ``scheme=multilabel``. Every other label is negative."""

    positive: frozenset[str]
    unknown: frozenset[str] = frozenset()

    @property
    def joined(self) -> str:
        """The positive labels, sorted and joined by ``|``."""
        return LABEL_SEPARATOR.join(sorted(self.positive))


class Scheme(Settings):
    """A way to get an image's class, or its labels, from its row of the label table.

    Attributes:
        columns: For ``multilabel``, a yes-or-no column for each label. Labels take these exact names.
        separator: For ``multilabel``, what separates the labels in a cell of ``column``.
        empty: For ``multilabel``, what an empty cell means. None means unknown, if the table shows it.
        whole_cells: Whether a cell is one class even if it looks like a list.
        positive: In a task of two classes, the class that is the finding.
        threshold: The rule for a finding's operating point: ``youden``, ``sensitivity:SHARE``,
            ``specificity:SHARE``, or a probability.
        order: For ``ordinal``, the grades from lowest to highest, unless they are numbers.
        bins: For ``regression``, the most values to which the model gives a probability.
        zoom: For ``regression``, whether augmentation may change an image's scale.
    """

    name: Literal[AxisScheme, "irma", "irma2005", "irma2006", "column", "multilabel", "ordinal", "regression"]
    column: str = CODE_COLUMN
    columns: tuple[str, ...] = ()
    separator: str = LABEL_SEPARATOR
    empty: Literal["negative", "unknown"] | None = None
    whole_cells: bool = False
    positive: str | None = None
    threshold: str | None = None
    order: tuple[str, ...] = ()
    bins: int = Field(default=DEFAULT_BINS, ge=2, le=256)
    zoom: bool = False

    @field_validator("threshold")
    @classmethod
    def _is_a_rule(cls, rule: str | None) -> str | None:
        if rule is not None and not _THRESHOLD.fullmatch(rule.casefold()):
            raise ValueError("say youden, sensitivity:0.9, specificity:0.9, or a probability between 0 and 1")
        return rule and rule.casefold()

    @field_validator("order", mode="before")
    @classmethod
    def _grades_as_text(cls, order: Any) -> Any:
        return [str(grade) for grade in order] if isinstance(order, list | tuple) else order or ()

    @field_validator("positive", mode="before")
    @classmethod
    def _as_text(cls, label: Any) -> Any:
        """Convert a boolean back to text, since Hydra parses ``true`` as a boolean."""
        return str(label) if isinstance(label, bool) else label

    @field_validator("column", mode="before")
    @classmethod
    def _no_column(cls, column: Any) -> Any:
        return "" if column is None else column

    @field_validator("columns", mode="before")
    @classmethod
    def _no_columns(cls, columns: Any) -> Any:
        return () if columns is None else columns

    @model_validator(mode="before")
    @classmethod
    def _columns_replace_the_default(cls, values: Any) -> Any:
        return {"column": "", **values} if isinstance(values, dict) and values.get("columns") else values

    @model_validator(mode="after")
    def _names_its_labels(self) -> Self:
        if not self.is_multilabel:
            if self.columns or self.separator != LABEL_SEPARATOR or self.empty:
                raise ValueError("only scheme=multilabel has the keys columns, separator and empty")
            return self
        if bool(self.columns) == bool(self.column) or not self.separator:
            raise ValueError(
                "give either scheme.columns=[A,B], with a yes-or-no column for each label, or "
                "scheme.column=NAME and scheme.separator, with the labels listed in one cell"
            )
        if len({*map(column_name, self.columns)}) < len(self.columns):
            raise ValueError("a column is named twice")
        if any(LABEL_SEPARATOR in name for name in self.columns):
            raise ValueError(f"type the columns' names without '{LABEL_SEPARATOR}', which joins labels")
        return self

    @model_validator(mode="after")
    def _has_only_its_keys(self) -> Self:
        if self.order and (
            self.name != "ordinal" or len({*map(folded, self.order)}) < max(2, len(self.order))
        ):
            raise ValueError("scheme.order lists the grades of scheme=ordinal: two or more, each once")
        if self.is_ordered and (self.positive or self.threshold or self.whole_cells):
            raise ValueError("grades and numbers have no keys positive, threshold and whole_cells")
        return self

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Serialise only the keys that this scheme uses, since models and jobs are identified by them."""
        keys = [
            "name",
            "column",
            *(
                key
                for key in ("empty", "whole_cells", "positive", "threshold", "order")
                if getattr(self, key)
            ),
        ]
        keys += ["columns", "separator"] if self.is_multilabel else []
        keys += ["bins", "zoom"] if self.is_regression else []
        return {key: value for key, value in dump(self).items() if key in keys}

    @property
    def is_multilabel(self) -> bool:
        return self.name == "multilabel"

    @property
    def is_regression(self) -> bool:
        return self.name == "regression"

    @property
    def is_ordered(self) -> bool:
        """Whether the labels are grades or numbers, so that a mistake costs its distance."""
        return self.name in ("ordinal", "regression")

    @property
    def keeps_scale(self) -> bool:
        """Whether the label may be a size, so that training must not zoom."""
        return self.is_regression and not self.zoom

    @property
    def names_columns(self) -> bool:
        """Whether the user says which columns hold the labels."""
        return self.is_ordered or self.name in ("column", "multilabel")

    @property
    def title(self) -> str:
        """What a run's name and a report call the scheme."""
        if self.is_ordered:
            return f"{self.column}_{self.name}"
        return self.column if self.name == "column" else self.name

    @property
    def table_columns(self) -> tuple[str, ...]:
        """The columns that the scheme reads, by their normalised names."""
        return tuple(map(column_name, self.columns)) or (self.column,)

    @property
    def axis(self) -> Axis | None:
        """The axis whose paths are the classes, or None unless the scheme has exactly one axis."""
        return AXIS_SCHEMES.get(self.name)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The axes that a class spells out: all, one or none."""
        if self.name == "irma":
            return AXES
        return (self.axis,) if self.axis else ()

    def without_wildcards(self, answer: str) -> str:
        """Turn an answer into a class: each wildcard becomes ``0``, meaning "not specified further"."""
        return answer.replace(WILDCARD, "0") if self.axes else answer

    def label(self, row: Mapping[str, str]) -> str | None:
        """The class of an image, or None if it is not labelled under this scheme.

        Several labels are sorted and joined by ``|``, which gives ``""`` if none is positive.
        """
        if self.is_multilabel:
            labels = self.label_set(row)
            return None if labels is None else labels.joined
        value = row.get(self.column)
        if value and ROW_SEPARATOR in value:
            return None
        if value and self.is_ordered and (place := self.place_of(value)) is not None:
            return self.order[int(place)] if self.order else as_label(place)
        return value.split("-")[AXES.index(self.axis)] if value and self.axis else value

    def place_of(self, label: str) -> float | None:
        """Where a grade or a number lies on its scale: its position in ``order``, or else its number."""
        return _places(self.order).get(folded(label)) if self.order else number_in(label)

    def places(self, labels: Iterable[str]) -> np.ndarray:
        """``place_of`` each label."""
        return np.array([self.place_of(label) for label in labels], dtype=np.float64)

    def in_order(self, labels: Iterable[str]) -> list[str]:
        """Sort grades and numbers from lowest to highest, and other labels by name."""
        return sorted(labels, key=lambda label: (self.is_ordered and self.place_of(label), label))

    def label_set(self, row: Mapping[str, str]) -> LabelSet | None:
        """An image's positive and unknown labels, or None if nothing is known. A class is a set of one."""
        if not self.is_multilabel:
            return LabelSet(frozenset([label])) if (label := self.label(row)) else None
        empty_is_no = self.empty == "negative"
        if not self.columns:
            cell = row.get(self.column, "" if empty_is_no else None)
            return None if cell is None else LabelSet(frozenset(listed_labels(cell, self.separator)))
        marks = {
            name: marks_in(row.get(column_name(name), "0" if empty_is_no else "")) for name in self.columns
        }
        positive = frozenset(name for name, values in marks.items() if values & POSITIVE)
        unknown = frozenset(name for name, values in marks.items() if not values <= NEGATIVE) - positive
        return None if len(unknown) == len(marks) else LabelSet(positive, unknown)


@lru_cache(maxsize=16)
def _places(order: tuple[str, ...]) -> dict[str, float]:
    return {folded(grade): float(place) for place, grade in enumerate(order)}


@lru_cache(maxsize=1024)
def marks_in(cell: str) -> frozenset[str]:
    """The normalised values of an image's rows in a yes-or-no column. ``1,00`` and ``1E+00`` are ``1``."""
    return frozenset(
        re.sub(r"^(-?[01])([.,]0*)?(e\+?0+)?$", r"\1", folded(m)) for m in cell.split(ROW_SEPARATOR)
    )


def listed_labels(cell: str, separator: str) -> list[str]:
    """The labels in ``a b``, ``a|b`` or, as pandas saves a list, ``['a', 'b']``."""
    labels = []
    for text in cell.split(ROW_SEPARATOR):
        if text.startswith("[") and text.endswith("]"):
            quoted = [single or double for single, double in re.findall(r"'([^']*)'|\"([^\"]*)\"", text)]
            parts = quoted or text[1:-1].replace(",", separator).split(separator)
        else:
            parts = text.split(separator)
        labels += [label.strip() for part in parts for label in part.split(LABEL_SEPARATOR)]
    return list(filter(None, labels))


def positive_class(scheme: Scheme, classes: Sequence[str]) -> str | None:
    """The positive class of a binary task: the class that the scheme names, or else 1, yes or true."""
    if scheme.is_multilabel or scheme.is_ordered or len(classes) != 2:
        return None
    if scheme.positive is not None:
        return class_named(scheme.positive, classes)
    spellings = [folded(label) for label in classes]
    if any(spelling.isdecimal() and int(spelling) > 1 for spelling in spellings):
        return None  # Beside 2, a 1 is a grade or a code, and as often the healthy class as not.
    evident = [label for label, spelling in zip(classes, spellings, strict=True) if spelling in _SELF_EVIDENT]
    return evident[0] if len(evident) == 1 else None


def class_named(name: str, classes: Sequence[str]) -> str | None:
    """The class with this name, or else the only class that differs from it just in case or a ``.0``."""
    alike = [name] if name in classes else [label for label in classes if folded(label) == folded(name)]
    return alike[0] if len(alike) == 1 else None


def lineages(scheme: Scheme, classes: Sequence[str]) -> np.ndarray:
    """``(levels, classes)``: an id for each class's ancestor at each level of each axis.

    Grades and bins have a level for each gap between two of them, which says on which side a class lies.
    """
    if scheme.is_ordered:
        places = scheme.places(classes)
        return (places > np.sort(places)[:-1, None]).astype(np.int64)
    levels = [
        np.unique([label.split("-")[at][:depth] for label in classes], return_inverse=True)[1]
        for at, axis in enumerate(scheme.axes)
        for depth in range(1, axis.length + 1)
    ]
    return np.array(levels, dtype=np.int64).reshape(-1, len(classes))
