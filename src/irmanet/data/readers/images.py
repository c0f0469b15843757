"""Reading a radiograph from any supported file, array or PIL image, for training and prediction alike."""

import copy
import errno
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeGuard, TypeVar

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from irmanet.core.files import file_digest
from irmanet.data.readers.decoding import (
    MAX_PIXELS,
    Decoded,
    Resolution,
    UnsupportedImageError,
    require_readable_size,
    to_grey,
)
from irmanet.data.readers.dicom.discs import DICOMDIR
from irmanet.data.readers.dicom.files import if_dicom, is_dicom, number, open_dicom
from irmanet.data.readers.other_formats import other_format
from irmanet.data.readers.pictures import (
    is_deep_picture,
    is_deep_tiff,
    is_wholly_transparent,
    picture_pixels,
    read_picture,
    read_tiff,
)
from irmanet.errors import IrmanetError

if TYPE_CHECKING:
    from pydicom import Dataset
    from torch import Tensor

T = TypeVar("T")
LoadedImage: TypeAlias = "np.ndarray | Tensor | Image.Image | Dataset"
AnyImage: TypeAlias = "str | PathLike[str] | LoadedImage"

# Stored in journals and indexes. Raise it and the image store's VERSION when a file would give other pixels.
VERSION = 3
MIN_SIDE = 16
_MISSING, _CANNOT_BE_OPENED = "there is no such file", "it cannot be opened"
_NO_IMAGE = "not a PNG, JPEG, JPEG 2000, WebP, AVIF, GIF, TIFF, BMP, PGM or DICOM image"
_DISK_ERRORS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ENODEV, errno.EHOSTDOWN, errno.ETIMEDOUT)
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class UnreadableImageError(IrmanetError):
    """A file that cannot be read as a radiograph."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}.")
        self.path, self.reason = path, reason

    @property
    def is_missing(self) -> bool:
        return self.reason == _MISSING

    @property
    def is_unreachable(self) -> bool:
        """Whether the file is missing or could not be opened, so that its content is unknown."""
        return self.is_missing or self.reason.startswith(_CANNOT_BE_OPENED)

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        return type(self), (self.path, self.reason)


def read_radiograph(path: AnyImage) -> np.ndarray:
    """Read a DICOM, PNG, JPEG, TIFF or other picture file, whatever its extension, or an image in memory.

    Returns:
        ``(H, W)`` float32 in [0, 1], upright, with square pixels and bone white.

    Raises:
        UnreadableImageError: The file is missing, damaged, too large, has several frames or is no image.
        IrmanetError: Memory ran out.
    """
    return _decoded(path, None).pixels


def read_working_copy(image: AnyImage, reduced: bool = False) -> np.ndarray:
    """Read the standard working copy: uint8, at most ``WORKING_SIDE`` pixels long.

    Args:
        reduced: Whether a JPEG or JPEG 2000 codec may leave out detail that the working copy cannot hold.
            That is faster, and gives slightly other pixels, so nothing that identifies an image uses it.
    """
    return Copier(image).copy(Resolution(reduced=reduced)).pixels


def read_copies(image: AnyImage, resolutions: Sequence[Resolution]) -> list[np.ndarray]:
    """Read an ``(H, W)`` working copy for each resolution. Only some ensembles need more than one."""
    copier = Copier(image)
    return [copier.copy(resolution).pixels for resolution in resolutions]


def with_file_digest(read: Callable[[Path], T], wanted: bool, path: Path) -> tuple[T, str]:
    """Read a file and, if ``wanted``, hash it in the same process, so that it crosses a network once."""
    pixels = read(path)
    try:
        return pixels, file_digest(path) if wanted else ""
    except OSError as error:
        raise UnreadableImageError(path, _reason(error)) from None


class Copier:
    """Makes an image's working copies. It decodes the image again only if a codec has reduced it."""

    def __init__(self, image: AnyImage) -> None:
        self._image = image
        self._decoded: dict[float, Decoded] = {}  # By the side down to which the codec could reduce it.

    def copy(self, resolution: Resolution) -> Decoded:
        """Return a working copy, as uint8 or uint16, and the full shape if the codec reduced the image."""
        path, (pixels, full_shape) = name_of(self._image), self._decode(resolution)
        shape = full_shape or pixels.shape
        scale = min(1.0, resolution.side / max(shape))
        height, width = (round(side * scale) for side in shape)
        if min(height, width) < MIN_SIDE:
            raise UnreadableImageError(path, f"{width}x{height} pixels are too few; a side needs {MIN_SIDE}")
        with _within_memory(path):
            if scale < 1:
                pixels = np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
            levels = (pixels.clip(0, 1) * (2**resolution.bits - 1)).round()
            return Decoded(levels.astype(f"uint{resolution.bits}"), full_shape)

    def _decode(self, resolution: Resolution) -> Decoded:
        side = resolution.side if resolution.reduced else None
        least = side or math.inf
        for tried, decoded in self._decoded.items():
            # What a codec cannot reduce for one side, it cannot reduce for a longer side either.
            if tried == least or (tried < least and not decoded.full_shape):
                return decoded
        return self._decoded.setdefault(least, _decoded(self._image, side))


def has_more_than_8_bits(path: Path) -> bool:
    """Whether a file's header announces more than 8 bits for each sample. False if it is unreadable."""
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            if is_dicom(path):
                header = open_dicom(path, stop_before_pixels=True)
                return number(header, "BitsStored", number(header, "BitsAllocated", 8)) > 8
            return is_deep_tiff(path) if file.read(4) in _TIFF_STARTS else is_deep_picture(path)
    except Exception:  # The pixel reader reports it.
        return False


def _decoded(image: AnyImage, side: int | None) -> Decoded:
    """Decode an image. A codec may reduce it down to ``side`` pixels, if that is given."""
    path = name_of(image)
    with _within_memory(path):
        decode = (
            _decoder(path, side)
            if isinstance(image, str | PathLike)
            else partial(_loaded_pixels, image, side)
        )
        try:
            # Decoders' warnings quote header values, which may name a patient. So do their errors.
            with warnings.catch_warnings(action="ignore"):
                return decode()
        except MemoryError:
            raise
        except UnsupportedImageError as refusal:
            reason = str(refusal)
        except UnidentifiedImageError:
            reason = other_format(path) or _NO_IMAGE
        except Image.DecompressionBombError:
            reason = f"more than {MAX_PIXELS:,} pixels"
        except Exception as error:  # Damaged files make decoders raise anything, even SyntaxError.
            reason = "the image is truncated or damaged"
            if isinstance(error, OSError) and error.errno in (errno.ENOENT, *_DISK_ERRORS):
                reason = _reason(error)
    raise UnreadableImageError(path, reason)


def _reason(error: OSError) -> str:
    return _MISSING if error.errno == errno.ENOENT else f"{_CANNOT_BE_OPENED} ({error.strerror})"


def name_of(image: AnyImage) -> Path:
    return Path(image if isinstance(image, str | PathLike) else f"<{type(image).__name__}>")


@contextmanager
def _within_memory(path: Path) -> Iterator[None]:
    """Report a lack of memory as fatal: which images are skipped must not depend on the machine's load."""
    try:
        yield
    except MemoryError:
        raise IrmanetError(
            f"{path}: memory ran out while reading it. Free some memory, or save a smaller copy."
        ) from None


def _decoder(path: Path, side: int | None) -> Callable[[], Decoded]:
    """Choose a decoder by the file's first bytes. pydicom loads only when a file needs it."""
    try:
        if not path.is_file():
            raise UnreadableImageError(path, "it is a folder, not an image" if path.is_dir() else _MISSING)
        with path.open("rb") as file:
            start = file.read(4)
        dicom = is_dicom(path)
    except PermissionError:
        raise UnreadableImageError(path, "no permission to read it") from None
    except OSError as error:
        raise UnreadableImageError(path, _reason(error)) from None
    if not start:
        raise UnreadableImageError(path, "the file is empty")
    if dicom and path.name.casefold() != DICOMDIR:
        from irmanet.data.readers.dicom.pixels import dicom_pixels

        return lambda: dicom_pixels(open_dicom(path), side)
    return partial(read_tiff, path) if start in _TIFF_STARTS else partial(read_picture, path, side)


def is_loaded_image(value: object) -> bool:
    """Whether a value is one image in memory. Arrays and data sets are iterable, like a list of images."""
    is_array = hasattr(value, "__array__") and np.asarray(value).dtype.kind in "biuf"
    return is_array or isinstance(value, Image.Image) or _is_dicom_dataset(value)


def _is_dicom_dataset(value: object) -> TypeGuard["Dataset"]:
    pydicom = sys.modules.get("pydicom")  # Whoever has a data set has imported it, which takes a while.
    return pydicom is not None and isinstance(value, pydicom.Dataset)


def _loaded_pixels(image: LoadedImage, side: int | None) -> Decoded:
    """Convert an image in memory to grey in [0, 1], without changing the caller's object."""
    if isinstance(image, Image.Image):
        require_readable_size(1, image.height, image.width)
        return Decoded(picture_pixels(ImageOps.exif_transpose(image)))
    if _is_dicom_dataset(image):
        from pydicom import FileMetaDataset

        from irmanet.data.readers.dicom.pixels import dicom_pixels

        dataset = copy.deepcopy(image)
        dataset.file_meta = getattr(dataset, "file_meta", FileMetaDataset())
        return dicom_pixels(dataset, side)
    if not is_loaded_image(image):
        raise UnsupportedImageError("it is no path, array of numbers, PIL image or pydicom data set")
    return Decoded(_array_pixels(np.asarray(image)))


def _array_pixels(values: np.ndarray) -> np.ndarray:
    if values.ndim == 3 and 1 in (values.shape[0], values.shape[2]):
        values = values[0] if values.shape[0] == 1 else values[..., 0]
    if not values.size or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (3, 4))):
        raise UnsupportedImageError(
            f"an array has the shape (H, W), (H, W, 3) or (H, W, 4), and not {values.shape}; "
            "give several images as a list"
        )
    require_readable_size(1, *values.shape[:2])
    if values.dtype.kind == "b":
        values = values.astype(np.float32)
    if values.ndim == 2:
        return to_grey(values)
    return to_grey(values[..., :3], values[..., 3] if values.shape[2] == 4 else None)


def is_read_as_in_format1(path: Path) -> bool:
    """Whether format 1 read the same pixels: true of JPEG, BMP and 8-bit PNG, unless wholly transparent."""
    with path.open("rb") as file:
        start = file.read(25)
    if not (start.startswith(b"BM") or (start.startswith(b"\x89PNG") and start[24:] <= b"\x08")):
        return start.startswith(b"\xff\xd8")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            return not is_wholly_transparent(image)
    except Exception:  # A damaged file, which no version reads.
        return True


def is_read_as_in_version_2(path: Path) -> bool:
    """Whether ``VERSION`` 2 of the reader is sure to have read the same pixels from this kind of file."""

    def is_windowed() -> bool:
        from irmanet.data.readers.dicom.display import has_window

        header = open_dicom(path, stop_before_pixels=True)
        return header.SamplesPerPixel == 1 and has_window(header) and "PixelPaddingValue" not in header

    try:
        return bool(if_dicom(path, is_windowed)) if is_dicom(path) else is_read_as_in_format1(path)
    except OSError:  # The pixel reader reports it.
        return False
