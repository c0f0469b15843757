"""An archive's images, read and embedded as ``experiment=best`` does, and into the same cache."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from irmanet.core.files import state_of
from irmanet.core.spelling import column_name
from irmanet.core.terminal import progress
from irmanet.data.dataset import DataSet, read_images
from irmanet.data.folders import FOLDER_COLUMN
from irmanet.data.image_store import Hashes, ImageStore, count_pixels
from irmanet.data.readers.dicom.files import is_dicom
from irmanet.data.readers.images import UnreadableImageError
from irmanet.data.readers.parallel import read_each
from irmanet.data.readers.tables import read_table
from irmanet.data.records import Record, by_name, spread
from irmanet.data.sources import FolderSource, TableSource, UserSource
from irmanet.errors import IrmanetError
from irmanet.irma import CODE_COLUMN, Scheme
from irmanet.methods.discriminant import Discriminant
from irmanet.methods.frozen_features import ImageFeatures, View

# An image's working copy and field take ten times the disk of all else, so a larger archive keeps neither.
_MOST_TO_KEEP_PIXELS = 4096
_UNSTORED_AT_ONCE = 160
_UPRIGHT_SIZE = 98  # Enough to see which way is up, for a third of the work.
_THUMBNAIL = 192
_FILES_TO_PROBE = 20


@dataclass(frozen=True)
class Recipe:
    """The settings with which ``train experiment=best`` reads and embeds images, and where it caches them."""

    method: Discriminant
    seed: int
    read_reduced: bool
    device: torch.device
    cache_root: Path

    @property
    def field_size(self) -> int:
        """The field's side in pixels, for comparing images."""
        return self.method.size

    @property
    def upright_size(self) -> int:
        """The field's side in pixels, for detecting rotation and inversion."""
        return min(self.field_size, _UPRIGHT_SIZE)


class Archive:
    """Reads each new or changed file, and computes field features and thumbnails when they are needed.

    Args:
        sizes: The sizes at which every image's field features will be needed. An archive that is too large
            to keep its pixels computes these features while it reads.

    Attributes:
        records: The readable images, with their hashes.
    """

    def __init__(self, listed: Sequence[Record], recipe: Recipe, sizes: Sequence[int]) -> None:
        self.recipe, self._sizes = recipe, sizes
        self._store = ImageStore(recipe.cache_root, keeps_pixels=len(listed) <= _MOST_TO_KEEP_PIXELS)
        self.records, self.unreadable = read_images(listed, self._identify)

    def features(self, size: int, positions: Sequence[int], alterations: Sequence[int] | int = 0) -> Tensor:
        """Return records' field features, each altered as in ``ALTERATIONS``, in float16 to save memory."""
        pairs = zip(positions, np.broadcast_to(alterations, len(positions)).tolist(), strict=True)
        views = [View(str(self.records[at].working_copy), size, number) for at, number in pairs]
        return self._features.of(
            views, "embedding images", torch.float16, self._features.backbone.field_width
        )

    @property
    def final_width(self) -> int:
        """The width of the backbone's final embedding, which is the last part of the field features."""
        return self._features.backbone.final_width

    def thumbnails(self, records: Sequence[Record], side: int = _THUMBNAIL) -> list[bytes]:
        """Return a JPEG of each record."""

        def jpegs(contents: list[str]) -> Iterator[bytes]:
            return (jpeg(Image.fromarray(pixels), side) for pixels in self._store.working_copies(contents))

        contents = [str(record.working_copy) for record in records]
        return self._store.cached(contents, lambda content: (f"thumbnails-{side}", content), jpegs)

    def file_sizes(self, records: Sequence[Record]) -> list[tuple[int, int]]:
        """Return the number of pixels and of bytes in each record's file."""

        def counts(missing: list[Record]) -> Iterator[bytes]:
            paths = [record.path for record in missing]
            with (
                progress("measuring copies", len(paths)) as bar,
                closing(read_each(count_pixels, paths)) as read,
            ):
                for count in read:
                    if isinstance(count, UnreadableImageError):  # It was readable a moment ago.
                        raise count
                    bar.update()
                    yield str(count).encode()

        pixels = self._store.cached(records, lambda record: ("pixel-counts", str(record.file)), counts)
        return [(int(count), state_of(r.path).size or 0) for count, r in zip(pixels, records, strict=True)]

    def _identify(self, paths: Iterable[Path]) -> Iterator[Hashes | UnreadableImageError]:
        for result in self._store.admit_changed(list(paths), self.recipe.read_reduced):
            yield result
            if len(self._store.unstored) >= _UNSTORED_AT_ONCE:
                self._embed_unstored()
        self._embed_unstored()

    def _embed_unstored(self) -> None:
        if views := [View(content, size) for content in self._store.unstored for size in self._sizes]:
            self._features.of(views, "embedding images")
        self._store.unstored.clear()

    @cached_property
    def _features(self) -> ImageFeatures:
        with torch.random.fork_rng(devices=[]):
            return self.recipe.method.features(self._store, self.recipe.seed, self.recipe.device)


def jpeg(picture: Image.Image, side: int) -> bytes:
    """Shrink a picture to at most ``side`` pixels, and encode it."""
    picture.thumbnail((side, side))
    picture.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return buffer.getvalue()


def labelled_images(
    source: UserSource, scheme: Scheme | None, with_labels: bool
) -> tuple[list[Record], Scheme | None]:
    """Return a data set's records and its scheme: the named scheme, or else an obvious one, or None."""
    if scheme and not with_labels:
        raise IrmanetError("--no-labels contradicts the scheme that is named. Leave one of them out.")
    if isinstance(source, FolderSource) and scheme is None:
        records = source.listed(need_labels=False)
    else:
        records = source.listed()
    if scheme := scheme or (_obvious_scheme(source, records) if with_labels else None):
        DataSet(records).require_learnable_labels(scheme)
    return by_name(records), scheme


def _obvious_scheme(source: UserSource, records: Sequence[Record]) -> Scheme | None:
    if isinstance(source, FolderSource) and _holds_dicom(records):
        return None  # An export's folders are patients or studies.
    filled = {column for record in records for column in record.labels}
    if CODE_COLUMN in filled:
        return Scheme(name="irma")
    if isinstance(source, TableSource) and FOLDER_COLUMN in _columns(source, records[0]):
        filled &= {FOLDER_COLUMN}  # This column holds the labels, even if it is still empty.
    return Scheme(name="column", column=filled.pop()) if len(filled) == 1 else None


def _columns(source: TableSource, record: Record) -> list[str]:
    encoding = source.encoding or record.guessed_encoding
    return read_table(source.file, column_name(source.image), encoding=encoding, header=source.header).columns


def _holds_dicom(records: Sequence[Record]) -> bool:
    for record in spread(records, _FILES_TO_PROBE):
        with suppress(OSError):
            if record.path.is_file() and is_dicom(record.path):
                return True
    return False
