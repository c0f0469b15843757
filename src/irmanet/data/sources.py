"""The places that a data set can come from."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, NonNegativeInt, ValidationInfo, field_validator, model_validator

from irmanet.core.files import exclusive, replacing
from irmanet.core.settings import Location, Settings
from irmanet.data.demo import draw_demo
from irmanet.data.folders import FOLDER_COLUMN, read_folder
from irmanet.data.irma_files import read_irma
from irmanet.data.label_table import DEFAULT_COLUMN, read_label_table
from irmanet.data.patients import NO_COLUMN, with_patients_from_paths
from irmanet.data.records import Record
from irmanet.errors import IrmanetError
from irmanet.irma import CODE_COLUMN, Scheme

_DRAWING_VERSION = 1


class _Source(Settings):
    """``unlabelled`` is a folder or a table of further images to adapt to."""

    unlabelled: Location | None = None

    @property
    def finds_patients(self) -> bool:
        """Whether DICOM headers name the patients where no column does."""
        return False


class DemoSource(_Source):
    """Synthetic radiographs, drawn into the cache when they are first needed."""

    name: Literal["demo"]
    images: int = Field(ge=24, le=1_000_000)
    seed: NonNegativeInt
    skip_unreadable: bool = False

    def read(self, cache_root: Path, with_images: bool = True, format2: bool = False) -> list[Record]:
        folder = cache_root / "demo" / f"v{_DRAWING_VERSION}-{self.images}-images-seed-{self.seed}"
        with exclusive(folder):
            if not folder.exists():
                with replacing(folder) as partial:
                    draw_demo(partial, self.images, self.seed)
        return read_label_table(folder / "labels.csv")


class IrmaSource(_Source):
    """A copy of IRMA 2009, or a part of it."""

    name: Literal["irma"]
    root: Location
    skip_unreadable: bool = False

    def read(self, cache_root: Path, with_images: bool = True, format2: bool = False) -> list[Record]:
        return read_irma(self.root, with_images)

    def listed(self) -> list[Record]:
        return read_irma(self.root)


class _WithPatients(_Source):
    """A user's own data, whose patients the user may have to point out."""

    patient: str | None = None
    patient_pattern: str | None = None
    group: str | None = None

    @field_validator("patient_pattern")
    @classmethod
    def _has_a_group(cls, pattern: str | None) -> str | None:
        try:
            if pattern is None or re.compile(pattern).groups:
                return pattern
        except re.error as error:
            raise ValueError(f"this is no regular expression ({error})") from None
        raise ValueError("put the part that names the patient in round brackets")

    @model_validator(mode="after")
    def _names_patients_once(self) -> Self:
        if self.patient_pattern and (self.patient or NO_COLUMN).casefold() != NO_COLUMN:
            raise ValueError("give data.patient or data.patient_pattern, not both")
        return self

    @property
    def finds_patients(self) -> bool:
        return self.patient is None and self.patient_pattern is None

    def _with_patients(self, records: list[Record]) -> list[Record]:
        return with_patients_from_paths(records, self.patient_pattern) if self.patient_pattern else records


class TableSource(_WithPatients):
    """A table of images and labels, as its user or its publisher wrote it.

    Attributes:
        split: A column, or a list of the test images, whose path is kept from the table's folder.
        code_column: Where the IRMA codes are. It follows from the scheme.
    """

    name: Literal["table"]
    file: Location
    image: str = DEFAULT_COLUMN
    root: Location | None = None
    split: str | None = None
    encoding: str | None = None
    header: bool = True
    skip_unreadable: bool = False
    code_column: str | None = None

    @field_validator("split")
    @classmethod
    def _from_the_tables_folder(cls, split: str | None, info: ValidationInfo) -> str | None:
        """Rewrite a list's path, so that a stored config means the same from any working folder."""
        if not (split and re.search(r"[./\\]", split) and "file" in info.data):
            return split
        home, path = info.data["file"].parent, Path(split).expanduser()
        is_beside_table = not path.is_absolute() and (home / path).is_file()
        return os.path.relpath(path.resolve(), home) if path.is_file() and not is_beside_table else split

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("this is no encoding's name, such as cp1250, shift_jis or utf-16") from None
        return encoding

    def read(self, cache_root: Path, with_images: bool = True, format2: bool = False) -> list[Record]:
        return self.listed(with_images, format2)

    def listed(self, with_images: bool = True, format2: bool = False) -> list[Record]:
        records = read_label_table(
            self.file,
            NO_COLUMN if self.patient_pattern else self.patient,
            image=self.image,
            split=self.split,
            code_column=self.code_column,
            root=self.root,
            look_up=with_images,
            studies=True,
            encoding=self.encoding,
            header=self.header,
            format2=format2,
            group=self.group,
        )
        return self._with_patients(records)


class FolderSource(_WithPatients):
    """A folder for each class, or DICOM files with their labels in their headers.

    Attributes:
        exclude: Globs of files to leave out besides masks. An empty list keeps the masks too.
        class_folders: Whether the folders are classes even if they look like patients.
        columns: The labels to read. They follow from the scheme, so that no other header value is read.
    """

    name: Literal["folder"]
    root: Location
    patient: Literal["none"] | None = None
    exclude: tuple[str, ...] | None = None
    class_folders: bool = False
    skip_unreadable: bool = False
    columns: tuple[str, ...] = ()

    @field_validator("exclude", mode="before")
    @classmethod
    def _as_list(cls, globs: object) -> object:
        return [globs] if isinstance(globs, str) else globs

    def read(self, cache_root: Path, with_images: bool = True, format2: bool = False) -> list[Record]:
        return self.listed(format2=format2)

    def listed(self, need_labels: bool = True, format2: bool = False) -> list[Record]:
        return self._with_patients(
            read_folder(self.root, self.columns, need_labels, self.exclude, self.class_folders, format2)
        )


UserSource = IrmaSource | TableSource | FolderSource
Source = Annotated[DemoSource | UserSource, Field(discriminator="name")]
_AnySource = TypeVar("_AnySource", bound=_Source)


def matched(source: _AnySource, scheme: Scheme, also: Scheme | None = None) -> tuple[_AnySource, Scheme]:
    """Adapt a source to read the columns that the schemes need, and ``scheme`` to the source's records.

    IRMA codes from any column become the records' ``irma_code``, so no model depends on the column's name.
    """
    changes: dict[str, object] = {}
    if isinstance(source, FolderSource):
        for_codes = scheme.axes and scheme.column == FOLDER_COLUMN
        scheme = scheme.model_copy(update={"column": CODE_COLUMN}) if for_codes else scheme
        changes = {"columns": tuple(sorted({*scheme.table_columns, *(also.table_columns if also else ())}))}
    if scheme.axes and scheme.column != CODE_COLUMN:
        if not isinstance(source, TableSource):
            raise IrmanetError(f"scheme.column={scheme.column} holds no IRMA codes here. Add scheme=column.")
        changes, scheme = {"code_column": scheme.column}, scheme.model_copy(update={"column": CODE_COLUMN})
    return source.model_copy(update=changes), scheme
