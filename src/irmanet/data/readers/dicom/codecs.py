"""Faster decoders for compressed grey DICOM images. What they cannot decode falls back to pydicom's.

As a decoding plugin of pydicom's, this module has ``is_available`` and ``DECODER_DEPENDENCIES``.
"""

import io
from contextlib import suppress
from functools import cache

import imagecodecs
import numpy as np
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import get_decoder, pixel_array
from pydicom.pixels.decoders.base import DecodeRunner
from pydicom.pixels.utils import get_j2k_parameters

from irmanet.data.readers.decoding import halvings
from irmanet.data.readers.pictures import reduce_jpeg

# The standard fixes every bit of these codecs' output, so the choice of a decoder changes no pixel.
_EXACT = {
    uid.JPEGLSLossless: imagecodecs.jpegls_decode,
    uid.JPEGLSNearLossless: imagecodecs.jpegls_decode,
    uid.JPEGLossless: imagecodecs.jpeg8_decode,
    uid.JPEGLosslessSV1: imagecodecs.jpeg8_decode,
}
_JPEG_SYNTAXES = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes)
_END_OF_IMAGE = b"\xff\xd9"
_PLUGIN = "irmanet"
DECODER_DEPENDENCIES = dict.fromkeys(_EXACT, ("imagecodecs",))


def is_available(syntax: str) -> bool:
    return syntax in _EXACT


def decoded(dataset: Dataset) -> np.ndarray:
    """All stored values, as ``pixel_array`` gives them."""
    syntax = dataset.file_meta.TransferSyntaxUID
    # JPEG decoders would silently fill in a truncated frame.
    if syntax in _JPEG_SYNTAXES and _END_OF_IMAGE not in _frame(dataset):
        raise ValueError("the frame is cut short")
    if is_available(syntax) and dataset.SamplesPerPixel == 1:
        with suppress(RuntimeError, ValueError):
            return pixel_array(dataset, decoding_plugin=_plugin_for(syntax))
    return pixel_array(dataset, decoding_plugin="pylibjpeg" if is_available(syntax) else "")


def reduced(dataset: Dataset) -> np.ndarray | None:
    """Decode the stored values at a half, a quarter or an eighth of their size. None if the codec cannot."""
    syntax, shape = dataset.file_meta.get("TransferSyntaxUID"), (dataset.Rows, dataset.Columns)
    if not halvings(shape) or dataset.PixelRepresentation or syntax not in _REDUCING:
        return None
    with suppress(OSError, ValueError, SyntaxError):
        frame = _frame(dataset)
        with Image.open(io.BytesIO(frame), formats=("JPEG", "JPEG2000")) as image:
            if image.size == shape[::-1] and image.mode in ("L", "I;16"):
                return _REDUCING[syntax](image, frame)
    return None


def _frame(dataset: Dataset) -> bytes:
    return next(generate_frames(dataset.PixelData, number_of_frames=1))


@cache
def _plugin_for(syntax: str) -> str:
    get_decoder(syntax).add_plugin(_PLUGIN, (__name__, _decode_frame.__name__))
    return _PLUGIN


def _decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    values = _EXACT[runner.transfer_syntax](frame)
    if values.shape != (runner.rows, runner.columns) or 8 * values.itemsize != runner.bits_allocated:
        raise ValueError("the frame is not what the header says")
    return values.tobytes()


def _of_jpeg(image: Image.Image, frame: bytes) -> np.ndarray:
    reduce_jpeg(image)
    return np.asarray(image)


def _of_jpeg_2000(image: Image.Image, frame: bytes) -> np.ndarray | None:
    parameters = get_j2k_parameters(frame)
    if parameters.get("is_signed", True) or parameters["precision"] > 16:
        return None
    # Pillow rounds a reduced size to the nearest and the codec rounds up. Pillow fails if the two differ.
    levels = range(1, halvings(image.size) + 1)
    image.reduce = max(  # type: ignore[method-assign, assignment]
        level for level in levels if all(-side % 2**level <= 2**level // 2 for side in image.size)
    )
    image.load()
    values = np.asarray(image)
    return values >> 8 * values.itemsize - parameters["precision"]  # Pillow moves them to the high bits.


_REDUCING = {uid.JPEG2000: _of_jpeg_2000, uid.JPEG2000Lossless: _of_jpeg_2000, uid.JPEGBaseline8Bit: _of_jpeg}
