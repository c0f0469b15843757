"""The places that a data set can come from."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from irmanet.data.demo import draw_demo
from irmanet.data.records import Record
from irmanet.data.tables.irma_layouts import read_irma
from irmanet.data.tables.label_table import read_label_table
from irmanet.files import exclusive, replacing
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
    """A user's table of image paths and labels."""

    name: Literal["table"]
    file: Location
    patient: str | None = None
    skip_unreadable: bool = False

    @property
    def finds_patients(self) -> bool:
        return self.patient is None

    def read(self, cache_root: Path, with_images: bool = True) -> list[Record]:
        return self.listed()

    def listed(self) -> list[Record]:
        return read_label_table(self.file, self.patient)


UserSource = IrmaSource | TableSource
Source = Annotated[DemoSource | UserSource, Field(discriminator="name")]
