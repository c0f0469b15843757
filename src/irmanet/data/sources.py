"""The places that a data set can come from."""

from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import Field, NonNegativeInt

from irmanet.data.demo import draw_demo
from irmanet.data.folders import FOLDER_COLUMN, read_folder
from irmanet.data.records import Record
from irmanet.data.tables.image_column import DEFAULT_COLUMN
from irmanet.data.tables.irma_layouts import read_irma
from irmanet.data.tables.label_table import read_label_table
from irmanet.errors import IrmanetError
from irmanet.files import exclusive, replacing
from irmanet.irma import CODE_COLUMN, Scheme
from irmanet.settings import Location, Settings

_DRAWING_VERSION = 1


class _Source(Settings):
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

    def read(self, cache_root: Path, with_images: bool = True) -> list[Record]:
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

    def read(self, cache_root: Path, with_images: bool = True) -> list[Record]:
        return read_irma(self.root, with_images)

    def listed(self) -> list[Record]:
        return read_irma(self.root)


class TableSource(_Source):
    """A table of images and labels, as its user or its publisher wrote it.

    Attributes:
        code_column: Where the IRMA codes are. It follows from the scheme.
    """

    name: Literal["table"]
    file: Location
    image: str = DEFAULT_COLUMN
    root: Location | None = None
    split: str | None = None
    patient: str | None = None
    skip_unreadable: bool = False
    code_column: str | None = None

    @property
    def finds_patients(self) -> bool:
        return self.patient is None

    def read(self, cache_root: Path, with_images: bool = True) -> list[Record]:
        return self.listed(with_images)

    def listed(self, with_images: bool = True) -> list[Record]:
        return read_label_table(
            self.file,
            self.patient,
            image=self.image,
            split=self.split,
            code_column=self.code_column,
            root=self.root,
            look_up=with_images,
        )


class FolderSource(_Source):
    """A folder for each class, or DICOM files with their labels in their headers.

    Attributes:
        columns: The labels to read. They follow from the scheme, so that no other value leaves a header.
    """

    name: Literal["folder"]
    root: Location
    patient: Literal["none"] | None = None
    skip_unreadable: bool = False
    columns: tuple[str, ...] = ()

    @property
    def finds_patients(self) -> bool:
        return self.patient is None

    def read(self, cache_root: Path, with_images: bool = True) -> list[Record]:
        return self.listed()

    def listed(self) -> list[Record]:
        return read_folder(self.root, self.columns)


UserSource = IrmaSource | TableSource | FolderSource
Source = Annotated[DemoSource | UserSource, Field(discriminator="name")]
_AnySource = TypeVar("_AnySource", bound=_Source)


def matched(source: _AnySource, scheme: Scheme, also: Scheme | None = None) -> tuple[_AnySource, Scheme]:
    """A source that reads what these schemes need, and the scheme as it applies to that source's records.

    IRMA codes become the records' ``irma_code`` wherever they stood, so a model does not depend on that.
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
