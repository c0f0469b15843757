"""Refusing labels that would be learnt as something else than the table's author meant."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from shlex import quote

from irmanet.core.spelling import folded
from irmanet.core.terminal import log
from irmanet.data.records import Record, columns_in
from irmanet.errors import IrmanetError, first_few
from irmanet.irma.numbers import number_in
from irmanet.irma.schemes import NEGATIVE, POSITIVE, ROW_SEPARATOR, UNKNOWN, Scheme, listed_labels, marks_in

# JSON, what Python or R prints for anything but a list of names, or a vector of noughts and ones.
_STRUCTURE = re.compile(
    r"""\{.*\}|\[\s*[\[{(].*\]|c?\(['"].*\)|\[(null|None|nan)\]|\[\s*([01](\.0?)?[,\s]+){2,}[01](\.0?)?\s*\]""",
    re.DOTALL,
)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_MEASURED = re.compile(r"(\b|_|bone|patient)(age|weight|height|length|width|angle|bmi|months|years)(\b|_)")
_MANY_NUMBERS, _FEW_IMAGES, _MOST_GRADES = 12, 20, 128
_NO_FINDING = re.compile(r"no[ _-]?findings?|normal|none|negative|healthy")
# With fewer "no" cells than this for each "yes" and each empty cell, empty cells may still mean no.
_LEAST_FOR_A_YES, _LEAST_FOR_AN_EMPTY_CELL = 0.1, 0.05


def require_clear_labels(records: Sequence[Record], scheme: Scheme) -> None:
    """Refuse labels that are ambiguous, and say how the others were read where that could surprise."""
    log_how_labels_were_read(records, scheme)
    if scheme.is_ordered:
        problems = list(_off_the_scale(records, scheme))
    elif scheme.columns:
        problems = list(_bad_marks(records, scheme))
    elif scheme.is_multilabel:
        problems = list(_structures(records, scheme)) or list(_respelt_labels(records, scheme))
    else:
        problems = list(_structures(records, scheme)) or ambiguities(records, scheme.column)
    if problems:
        raise IrmanetError(first_few(problems, "\n", limit=5))
    if scheme.is_multilabel and not scheme.empty:
        _ask_about_empty_cells(records, scheme)


def log_how_labels_were_read(records: Sequence[Record], scheme: Scheme) -> None:
    """Name the labels that depend on a guessed encoding, and the words that were read as an empty cell."""
    meaning = "negative" if scheme.empty == "negative" else "unlabelled"
    for column in scheme.table_columns:
        words = Counter(record.placeholders[column] for record in records if column in record.placeholders)
        for word, count in words.most_common(3):
            log(
                f"{count} images with {word!r} in the column '{column}' count as {meaning}, as with an empty "
                "cell. If that is a label, give it another name."
            )
        if records and (encoding := records[0].guessed_encoding):
            labels = [cell for cell in _first_with_each_cell(records, column) if not cell.isascii()]
            if labels:
                log(f"In {encoding}, the column '{column}' has {first_few(labels)}.")


def ambiguities(records: Sequence[Record], column: str) -> list[str]:
    """The reasons why this column cannot be the class until the table is changed."""
    return list(dict.fromkeys(r.ambiguities[column] for r in records if column in r.ambiguities))


def refuse_lists_as_classes(records: Sequence[Record], scheme: Scheme) -> None:
    """Refuse a class that looks like a list of other classes, such as ``13 20`` beside ``13`` and ``20``."""
    if scheme.axes or scheme.columns or scheme.whole_cells or scheme.is_ordered:
        return
    cells = _first_with_each_cell(records, scheme.column)
    if scheme.is_multilabel:
        cells = {label: r for cell, r in cells.items() for label in listed_labels(cell, scheme.separator)}
        if scheme.separator != "|" or any("|" in r.labels[scheme.column] for r in cells.values()):
            return
    for separator in "|;, ":
        if cell := _first_list(list(cells), separator):
            raise IrmanetError(
                f"{cells[cell].place}: {cell!r} in the column '{scheme.column}' looks like a list of labels. "
                f"If it is, give scheme=multilabel scheme.column={scheme.column} "
                f"scheme.separator='{separator}'. If it is one class, give scheme=column "
                f"scheme.column={scheme.column} scheme.whole_cells=true."
            )


def refuse_measurements_as_classes(records: Sequence[Record], scheme: Scheme) -> None:
    """Refuse a column of many different numbers as classes, or of very many as grades."""
    if scheme.name not in ("column", "ordinal") or scheme.whole_cells or scheme.order:
        return
    cells = Counter(label for record in records if (label := scheme.label(record.labels)))
    numbers = [number for cell in cells if (number := number_in(cell)) is not None]
    column = f"scheme.column={quote(scheme.column)}"
    if scheme.is_ordered and len(numbers) > _MOST_GRADES:
        raise IrmanetError(
            f"The column '{scheme.column}' has {len(numbers)} different numbers, and scheme=ordinal takes at "
            f"most {_MOST_GRADES} grades. Give scheme=regression {column}."
        )
    # A few cells of a measurement may hold text, such as ">89".
    if scheme.is_ordered or len(numbers) < max(_MANY_NUMBERS, 0.9 * len(cells)):
        return
    are_whole = all(number.is_integer() for number in numbers)
    are_class_numbers = 0 <= min(numbers) <= 2 and max(numbers) <= 2 * len(numbers)
    are_rare = cells.total() < _FEW_IMAGES * len(numbers)
    if not are_whole or _MEASURED.search(scheme.column) or (are_rare and not are_class_numbers):
        raise IrmanetError(
            f"The column '{scheme.column}' looks like a measurement: it has {len(numbers)} different numbers "
            f"from {min(numbers):g} to {max(numbers):g}, for {cells.total()} images. To predict a number, "
            f"give scheme=regression {column}; for grades, scheme=ordinal. If they are classes, add "
            "scheme.whole_cells=true."
        )


def require_columns(records: Sequence[Record], scheme: Scheme) -> None:
    present = columns_in(records)
    if missing := [column for column in scheme.table_columns if column not in present]:
        advice = (
            ""
            if scheme.is_multilabel or scheme.is_ordered
            else " Choose one with scheme=column scheme.column=NAME."
        )
        raise IrmanetError(
            f"scheme={scheme.name} needs labels in a column '{missing[0]}', but the data has only "
            f"{first_few(sorted(present), limit=30) or 'empty ones'}.{advice}"
        )


def _off_the_scale(records: Sequence[Record], scheme: Scheme) -> Iterator[str]:
    """Yield a message for each cell that is no grade or number, or that could be two."""
    column, cells = scheme.column, _first_with_each_cell(records, scheme.column)
    yield from (r.ambiguities[column] for r in records if ROW_SEPARATOR in r.labels.get(column, ""))
    if scheme.order:
        advice = f"is not in scheme.order ({first_few(scheme.order, limit=30)}). Add it there, or fix it"
    elif scheme.is_regression:
        advice = "is not a number. Write the number alone, or leave the cell empty"
    else:
        advice = (
            "is not a number. List the grades from lowest to highest, as in 'scheme.order=[none,mild,severe]'"
        )
    for cell, record in cells.items():
        if scheme.place_of(cell) is None:
            yield f"{record.place}: {cell!r} in the column '{column}' {advice}."
    commas = [cell for cell in cells if "," in cell and not scheme.order]
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        yield (
            f"{cells[commas[0]].place}: the comma of {commas[0]!r} in the column '{column}' could mark "
            "thousands or decimals. Write the numbers without a comma."
        )


def _structures(records: Sequence[Record], scheme: Scheme) -> Iterator[str]:
    for cell, record in _first_with_each_cell(records, scheme.column).items():
        if not scheme.whole_cells and _STRUCTURE.fullmatch(cell):
            yield (
                f"{record.place}: the cell in the column '{scheme.column}' holds JSON or the like, "
                "and it is not clear which part is the label. Write the labels alone, with | between several."
            )
            return


def _ask_about_empty_cells(records: Sequence[Record], scheme: Scheme) -> None:
    """Refuse empty cells, unless the table has another way to say no: then they plainly mean unknown."""
    require_columns(records, scheme)
    empty = {column: sum(column not in r.labels for r in records) for column in scheme.table_columns}
    if unclear := [
        f"'{column}' ({count})"
        for column, count in empty.items()
        if count and not _says_no(records, column, scheme)
    ]:
        raise IrmanetError(
            f"There are empty cells in {first_few(unclear)}, and the table does not show what they mean. Add "
            "scheme.empty=negative if such an image does not have the label, or scheme.empty=unknown if it "
            "was not labelled."
        )


def _says_no(records: Sequence[Record], column: str, scheme: Scheme) -> bool:
    cells = Counter(record.labels[column] for record in records if column in record.labels)
    if not scheme.columns:
        return any(cell == "[]" or _NO_FINDING.fullmatch(folded(cell)) for cell in cells)
    yes = sum(count for cell, count in cells.items() if marks_in(cell) & POSITIVE)
    no = sum(count for cell, count in cells.items() if marks_in(cell) <= NEGATIVE)
    return no >= max(_LEAST_FOR_A_YES * yes, _LEAST_FOR_AN_EMPTY_CELL * (len(records) - cells.total()))


def _first_list(cells: Sequence[str], separator: str) -> str | None:
    """The first cell that looks like several labels with this separator between them."""
    alone = {folded(cell) for cell in cells}
    orders: dict[frozenset[str], list[str]] = {}
    for cell in cells:
        parts = [folded(part) for part in listed_labels(cell, separator)]
        if len(set(parts)) < 2:
            continue
        # Names of classes often hold a space or a comma, and seldom a bar or a semicolon.
        enough = any if separator in "|;" else all
        reordered = separator != " " and orders.setdefault(frozenset(parts), parts) != parts
        if reordered or enough(part in alone for part in parts) or cell.startswith(("['", '["')):
            return cell
    return None


def _bad_marks(records: Sequence[Record], scheme: Scheme) -> Iterator[str]:
    require_columns(records, scheme)
    for column in scheme.table_columns:
        for cell, record in _first_with_each_cell(records, column).items():
            if marks_in(cell) - POSITIVE - NEGATIVE - UNKNOWN:
                yield (
                    f"{record.place}: {cell!r} in the column '{column}' is neither yes (1), no (0) nor "
                    "unknown (-1). Fix it, or leave the column out of scheme.columns."
                )
                break


def _respelt_labels(records: Sequence[Record], scheme: Scheme) -> Iterator[str]:
    spellings: dict[str, str] = {}
    for cell, record in _first_with_each_cell(records, scheme.column).items():
        for label in listed_labels(cell, scheme.separator):
            if (other := spellings.setdefault(folded(label), label)) != label:
                yield (
                    f"{record.place}: {label!r} in the column '{scheme.column}' is {other!r} in other rows. "
                    "Spell them alike."
                )


def _first_with_each_cell(records: Sequence[Record], column: str) -> dict[str, Record]:
    cells: dict[str, Record] = {}
    for record in records:
        for cell in filter(None, record.labels.get(column, "").split(ROW_SEPARATOR)):
            cells.setdefault(cell, record)
    return cells
