"""The one reader of radiographs, for training and for use."""

import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from irmanet.errors import IrmanetError

MAX_PIXELS = 80_000_000  # The largest mammograms have about 30 million.
WORKING_SIDE = 512  # IRMA's images are at most this long, and the papers' filters are tuned to that.
MIN_SIDE = 16
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "PPM")
_DEPTHS = (8, 10, 12, 14, 16)
_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)
_WHITE_IS_ZERO = 0


class UnreadableImageError(IrmanetError):
    """A file that gives no radiograph."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}.")
        self.path, self.reason = path, reason


class UnsupportedImageError(Exception):
    """Raised by a decoder with a reason that is safe to show."""


def read_radiograph(path: str | Path) -> np.ndarray:
    """Read a PNG, JPEG, TIFF, BMP, PGM or DICOM file, whatever its extension.

    Returns:
        ``(H, W)`` float32 in [0, 1], upright, with bone white.

    Raises:
        UnreadableImageError: The file is missing, damaged, too large, has several frames or is no image.
    """
    path = Path(path)
    try:
        if not path.is_file():
            raise UnsupportedImageError("there is no such file")
        with path.open("rb") as file:
            start = file.read(132)
        if not start:
            raise UnsupportedImageError("the file is empty")
        # Decoders' warnings quote header values, which may name a patient. So do their errors.
        with warnings.catch_warnings(action="ignore"):
            if start[128:] == b"DICM":
                from irmanet.data.dicom import read_dicom

                return read_dicom(path)
            return _read_picture(path)
    except UnsupportedImageError as refusal:
        reason = str(refusal)
    except UnidentifiedImageError:
        reason = "not a PNG, JPEG, TIFF, BMP, PGM or DICOM image"
    except Image.DecompressionBombError:
        reason = f"more than {MAX_PIXELS:,} pixels"
    except PermissionError:
        reason = "no permission to read it"
    except Exception:  # Damaged files make decoders raise anything from SyntaxError to struct.error.
        reason = "the image is truncated or damaged"
    raise UnreadableImageError(path, reason)


def read_working_copy(path: str | Path) -> np.ndarray:
    """What every method starts from: the radiograph in bytes, at most ``WORKING_SIDE`` pixels long."""
    pixels = read_radiograph(path)
    scale = min(1.0, WORKING_SIDE / max(pixels.shape))
    height, width = (round(side * scale) for side in pixels.shape)
    if min(height, width) < MIN_SIDE:
        raise UnreadableImageError(
            Path(path), f"{width}x{height} pixels are too few; a side needs {MIN_SIDE}"
        )
    if scale < 1:
        pixels = np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
    return (pixels.clip(0, 1) * 255).round().astype(np.uint8)


def require_one_frame(frames: int, height: int, width: int) -> None:
    """Refuse by the header, before anything is decoded."""
    if frames > 1:
        raise UnsupportedImageError("the file has several frames; save each as a file of its own")
    if height * width > MAX_PIXELS:
        raise UnsupportedImageError(f"more than {MAX_PIXELS:,} pixels")


def stretched(values: np.ndarray) -> np.ndarray:
    """Map the least value to 0 and the greatest to 1."""
    values = values.astype(np.float32)
    return (values - values.min()) / (np.ptp(values) or 1)


def grey(channels: np.ndarray) -> np.ndarray:
    """The luminance of ``(H, W, 3)``; exact where the channels agree, as in grey images saved as RGB."""
    green = channels[..., 1].astype(np.float32)
    return green + (channels - green[..., None]) @ _LUMA


def _read_picture(path: Path) -> np.ndarray:
    # Given a path, Pillow maps a plain TIFF into memory, and scrambles one that its tags say is turned.
    with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
        # A camera's JPEG may carry a preview as a second frame.
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        require_one_frame(frames, image.height, image.width)
        tags = image.getexif() if image.format == "TIFF" else {}
        if _has_deep_colour(image):
            import imagecodecs

            deep = Image.fromarray(_flatten(imagecodecs.imread(path)))
            deep.getexif().update(
                {ExifTags.Base.Orientation: image.getexif().get(ExifTags.Base.Orientation, 1)}
            )
            return np.array(ImageOps.exif_transpose(deep))
        upright = ImageOps.exif_transpose(image)
    if upright.mode == "L" or upright.mode.startswith(("I", "F")):
        pixels = _scale(np.asarray(upright))
        # Pillow undoes this inversion for bytes only.
        inverted = upright.mode != "L" and tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
        return 1 - pixels if inverted else pixels
    return _flatten(np.asarray(upright.convert("RGBA")))


def _has_deep_colour(image: Image.Image) -> bool:
    """Pillow keeps only the high byte of 16-bit colour or alpha, which leaves 12-bit data nearly black."""
    return len(image.getbands()) > 1 and any(";16" in str(tile.args) for tile in getattr(image, "tile", []))


def _flatten(channels: np.ndarray) -> np.ndarray:
    """Grey or RGB, perhaps with alpha, as grey over black."""
    count = channels.shape[-1]
    pixels = _scale(channels[..., 0]) if count == 2 else grey(_scale(channels[..., :3]))
    return (pixels if count == 3 else pixels * _scale(channels[..., -1])).clip(0, 1)


def _scale(values: np.ndarray) -> np.ndarray:
    """A 16-bit file does not say how many bits its data has, so take the fewest that hold it."""
    least, greatest = values.min(), values.max()
    if not np.isfinite([least, greatest]).all():
        raise UnsupportedImageError("some pixels are not numbers")
    whites = [1] if values.dtype.kind == "f" else [2**depth - 1 for depth in _DEPTHS]
    if least < 0 or greatest > whites[-1]:
        return stretched(values)
    return values.astype(np.float32) / min(white for white in whites if white >= greatest)
