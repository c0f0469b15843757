"""Which column of a table names the patient."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path

from irmanet.data.readers.tables import column_name, folded
from irmanet.errors import IrmanetError, first_few

NO_COLUMN = "none"

_PERSON = (
    r"(?:patient(?:en|in|e)?|pa[cz]iente?|pacjent|subject|subj|participant|proband(?:en)?|person|individual"
    r"|volunteer|donor|animal|пациента?)"
)
_NUMBER = r"(?:[gu]?u?id|ident|identifier|n[or]|num|number|nummer|numero)"
_ID = rf"(?:{_NUMBER}|code|key|hash|pseudonym|index|idx|ref|mrn)"
_MASKED = (
    r"(?:anon|anonymous|anonymi[sz]ed|pseudo|pseudonymi[sz]ed|deid|deidentified|hash|hashed|masked|unique)"
)
_RECORD = rf"(?:mrn{_ID}?|(?:medicalrecord|medrec|chart|nhs)(?:n[or]|num|number)|medicalrecordid)"
_EXAM = r"(?:study|exam|examination|accession|acc|visit|encounter|admission|hadm|series|record)"

# Matched against a column name's letters and digits alone, as `PatientID` has no separator to go by.
_PATIENT_ID = re.compile(
    rf"{_MASKED}?(?:{_PERSON}s?{_ID}|{_ID}(?:of|d[eou]|del)?{_PERSON}|(?:pat|pt|sub){_NUMBER}|pid|{_RECORD}"
    rf"|patient|pa[cz]iente|subject|subj|participant|proband|pseudonym){_MASKED}?|{_MASKED}id"
)
_PATIENT_NAME = re.compile(rf"{_MASKED}?(?:(?:{_PERSON}|pat|pt)s?(?:full)?name|nameof{_PERSON}|fullname|фио)")
_CASE_ID = re.compile(rf"{_MASKED}?(?:case|fall){_ID}{_MASKED}?")
_PERHAPS_PATIENT = re.compile(
    rf".*{_PERSON}(?:{_NUMBER}|name)s?(?:[xy]|\d+|orig|original|old|new)?|mrn.*|.*mrn"
    rf"|(?:{_PERSON}s?)?(?:(?:first|given|last|family|sur|nach|vor)name|initials)|{_PERSON}{_EXAM}{_ID}"
)
# These columns may also hold labels, such as case and control, or the names of classes.
_PERHAPS_LABEL = re.compile(
    rf"{_MASKED}?{_EXAM}(?:instance)?{_NUMBER}{_MASKED}?|{_PERSON}s?|accession|case|pat|pt|name|u?id|[es]id"
    r"|hospital(?:n[or]|num|number)"
)
# Matched against the column name with its separators: `patient_covid` does not end in the word `id`.
_PLAIN = re.compile(r"(patient|subject)_?(id|no\.?|nr\.?|number)?")
_PATIENT_AND_ID = re.compile(rf"(?=(.*[\W_])?{_PERSON}([\W_]|id))(.*[\W_]|{_PERSON}){_NUMBER}([\W_].*)?")


class UnknownPatientColumnError(IrmanetError):
    """Only the user can tell which column names the patient, or that none does."""


def find_patient_column(file: Path, columns: Mapping[str, Sequence[str]], choice: str | None) -> str | None:
    """The column that keeps a patient's images together, if there is one.

    Args:
        file: The table, for messages.
        columns: The filled cells of each column, one for each image.
        choice: The user's ``data.patient``.
    """
    if choice is not None:
        return None if choice.casefold() == NO_COLUMN else _chosen(file, list(columns), choice)
    distinct = {name: len({patient_in(cell) for cell in set(cells)}) for name, cells in columns.items()}
    # One value for all is what anonymisers leave behind.
    varied = [name for name in columns if distinct[name] > 1]
    for found in (
        [name for name in columns if distinct[name] and _PLAIN.fullmatch(name)],
        *(_matching(pattern, varied) for pattern in (_PATIENT_ID, _PATIENT_NAME)),
    ):
        if len(found) > 1:
            raise _ask(file, found, "each could name the patient")
        if found:
            return found[0]
    # A column whose value differs for each image groups no images, so its meaning does not matter.
    repeating = [name for name in varied if distinct[name] < len(columns[name]) and _is_candidate(name)]
    cases = _matching(_CASE_ID, varied)
    if len(cases) == 1 and not any(names_patients(name) for name in repeating if name not in cases):
        return cases[0]
    if repeating:
        raise _ask(file, repeating, "images that share a value there may be of one patient")
    return None


def names_patients(column: str) -> bool:
    """Whether a column's values could identify people, and so must not be printed or stored."""
    patterns = (_PATIENT_ID, _PATIENT_NAME, _CASE_ID, _PERHAPS_PATIENT)
    return any(pattern.fullmatch(_letters(column)) for pattern in patterns) or bool(
        _PATIENT_AND_ID.fullmatch(column)
    )


def names_cases(column: str) -> bool:
    """Whether a column holds case ids. One patient may have several cases."""
    return bool(_CASE_ID.fullmatch(_letters(column)))


def patient_in(cell: str) -> str:
    """Normalise a patient id, so that its different spellings are equal."""
    # Spreadsheets drop leading zeros. Merging two patients by mistake is safe; splitting a patient is not.
    return folded(cell).lstrip("0") or "0"


def _letters(column: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", re.sub("#|n°", "no", column)))


def _matching(pattern: re.Pattern[str], columns: Sequence[str]) -> list[str]:
    return [name for name in columns if pattern.fullmatch(_letters(name))]


def _is_candidate(column: str) -> bool:
    return names_patients(column) or bool(_PERHAPS_LABEL.fullmatch(_letters(column)))


def _chosen(file: Path, columns: Sequence[str], choice: str) -> str:
    name = column_name(choice)
    alike = [name] if name in columns else [other for other in columns if _letters(other) == _letters(name)]
    if len(alike) == 1:
        return alike[0]
    likely = list(dict.fromkeys([*alike, *get_close_matches(name, columns), *filter(_is_candidate, columns)]))
    raise UnknownPatientColumnError(
        f"{file} has no column '{choice}'. Give data.patient=COLUMN with one of "
        f"{_listed(likely or columns)}, or data.patient={NO_COLUMN}."
    )


def _ask(file: Path, columns: Sequence[str], reason: str) -> UnknownPatientColumnError:
    return UnknownPatientColumnError(
        f"{file} has {_listed(columns)}, and {reason}. Give data.patient=COLUMN to keep such images "
        f"on one side of the split, or data.patient={NO_COLUMN} if no column names the patient."
    )


def _listed(columns: Sequence[str]) -> str:
    return first_few([f"'{name}'" for name in columns])
