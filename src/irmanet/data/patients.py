"""Finding each image's patient: from a column of the table, from DICOM headers or from paths."""

import posixpath
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from irmanet.core.spelling import column_name, folded
from irmanet.core.terminal import log
from irmanet.data.readers.dicom.files import patient_id
from irmanet.data.records import Record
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

# As in CheXpert's and MURA's patient00001/study1/view1.jpg.
_PATIENT_FOLDER = re.compile(r"(?:^|/)((?:patient|subject|sub)[ _-]?\d+)/", re.IGNORECASE)


class UnknownPatientColumnError(IrmanetError):
    """Only the user can say which column names the patient, or that none does."""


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
    letters, patterns = _letters(column), (_PATIENT_ID, _PATIENT_NAME, _CASE_ID, _PERHAPS_PATIENT)
    return any(pattern.fullmatch(letters) for pattern in patterns) or bool(_PATIENT_AND_ID.fullmatch(column))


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
        f"in the same split, or data.patient={NO_COLUMN} if no column names the patient."
    )


def _listed(columns: Sequence[str]) -> str:
    return first_few([f"'{name}'" for name in columns])


def lack_patients(records: Sequence[Record]) -> bool:
    """Whether the records' table names no patients, or only cases."""
    return all(record.patient == record.case for record in records)


def with_dicom_patients(records: Sequence[Record], unless_all_alike: bool = False) -> list[Record]:
    """Add patients from DICOM headers. They are read each time, since the cache must hold no patient id.

    Args:
        unless_all_alike: Ignore the headers if all have the same id, as anonymisers leave it.
    """
    patients = [(name := patient_id(record.path)) and patient_in(name) for record in records]
    if unless_all_alike and len(set(patients) - {None}) < 2:
        patients = [None] * len(records)
    patients = [header or _without_header(r) for r, header in zip(records, patients, strict=True)]
    return [replace(r, patient=patient) for r, patient in zip(records, patients, strict=True)]


def with_patients_from_paths(records: Sequence[Record], pattern: str) -> list[Record]:
    """Add the patients that ``data.patient_pattern`` finds."""
    patients = found_in_paths(pattern, paths_of(records))
    if unmatched := [r.id for r, patient in zip(records, patients, strict=True) if patient is None]:
        if len(unmatched) == len(records):
            raise IrmanetError(f"data.patient_pattern={pattern} matches no path, such as {unmatched[0]}.")
        log(
            f"data.patient_pattern finds no patient in {len(unmatched)} paths, such as {unmatched[0]}. "
            "Each of these images counts as a separate patient."
        )
    return [replace(record, patient=patient) for record, patient in zip(records, patients, strict=True)]


def found_in_paths(pattern: str, paths: Sequence[tuple[str, str]]) -> list[str | None]:
    """Each image's patient: the pattern's first group in the image's id, or else in its path."""
    search = re.compile(pattern).search
    matches = (search(name) or search(path) for name, path in paths)
    return [patient_in(match[1]) if match and match[1] else None for match in matches]


def paths_of(records: Sequence[Record]) -> list[tuple[str, str]]:
    """Each record's id, and its file's path from the innermost folder that holds all files."""
    files = [record.path.absolute().as_posix() for record in records]
    top = posixpath.commonpath([file.rpartition("/")[0] + "/" for file in files]).rstrip("/")
    return [(record.id, file.removeprefix(f"{top}/")) for record, file in zip(records, files, strict=True)]


def _without_header(record: Record) -> str | None:
    """The case that the table names, or else the patient's folder, or else the study's."""
    if record.patient and record.patient != record.study:
        return record.patient
    folders = _PATIENT_FOLDER.findall(record.id)
    return patient_in(folders[-1]) if folders else record.patient
