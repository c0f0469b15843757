"""DICOM pixels as a viewer would show them. No header value reaches a message or a log.

As a decoding plugin of pydicom's, this module has ``is_available`` and ``DECODER_DEPENDENCIES``.
"""

import io
import re
from contextlib import suppress
from functools import cache

import imagecodecs
import numpy as np
from PIL import Image
from pydicom import Dataset, uid
from pydicom.pixels import apply_color_lut, get_decoder, pixel_array
from pydicom.pixels.decoders.base import DecodeRunner
from pydicom.pixels.utils import get_j2k_parameters

from irmanet.data.readers.decoding import (
    Decoded,
    UnsupportedImageError,
    grey,
    halvings,
    in_bands,
    require_readable_size,
    stretched,
)
from irmanet.data.readers.dicom import display
from irmanet.data.readers.dicom.files import PIXEL_KEYWORDS, is_other_object, number
from irmanet.data.readers.dicom.streams import first_frame, follow_stream
from irmanet.data.readers.pictures import reduce_jpeg

# The header of a JPEG scan of one or three components, up to the range of coefficients that it holds.
_SCAN_HEADER = re.compile(rb"(\xff\xda\0(?:\x08\x01.{2}|\x0c\x03.{6}))...", re.DOTALL)

# The standard fixes every bit of these codecs' output, so the choice of a decoder changes no pixel.
_EXACT = {
    uid.JPEGLSLossless: imagecodecs.jpegls_decode,
    uid.JPEGLSNearLossless: imagecodecs.jpegls_decode,
    uid.JPEGLossless: imagecodecs.jpeg8_decode,
    uid.JPEGLosslessSV1: imagecodecs.jpeg8_decode,
}
_JPEG_SYNTAXES = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes)
_REDUCIBLE = (uid.JPEG2000, uid.JPEG2000Lossless, uid.JPEGBaseline8Bit)
_GREY = ("MONOCHROME1", "MONOCHROME2")
_END_OF_IMAGE = b"\xff\xd9"
_PLUGIN = "irmanet"
DECODER_DEPENDENCIES = dict.fromkeys(_EXACT, ("imagecodecs",))


def dicom_pixels(dataset: Dataset, side: int | None = None) -> Decoded:
    """Convert a data set to grey in [0, 1], with square pixels. The data set may be modified.

    Args:
        side: The length down to which a codec may reduce the image. None decodes it in full.
    """
    if not any(keyword in dataset for keyword in PIXEL_KEYWORDS):
        if is_other_object(dataset):
            raise UnsupportedImageError("this DICOM file is a report or another object without an image")
        raise UnsupportedImageError("the DICOM file holds no image, or is truncated")
    require_readable_size(int(number(dataset, "NumberOfFrames", 1)), dataset.Rows, dataset.Columns)
    declared = dataset.get("PhotometricInterpretation")
    follow_stream(dataset)
    shuttered = display.behind_shutters(dataset)
    if side and not shuttered.any() and (smaller := _shown_reduced(dataset, side)) is not None:
        return Decoded(smaller, shuttered.shape)
    stored = _stored_values(dataset)
    if stored.ndim == 3 and declared in _GREY:  # It was compressed as colour, and keeps its window.
        stored, dataset.PhotometricInterpretation = grey(stored).round().astype(stored.dtype), declared
    shown = _shown(stored, dataset, ~shuttered)
    shown[shuttered] = np.clip(number(dataset, "ShutterPresentationValue", 0) / 0xFFFF, 0, 1)
    return Decoded(display.with_square_pixels(shown, dataset))


def _shown(stored: np.ndarray, dataset: Dataset, visible: np.ndarray) -> np.ndarray:
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        stored = apply_color_lut(stored, dataset)
    if stored.ndim == 2:
        return display.displayed(stored, dataset, visible)
    # Colour comes from a screen and not from a detector, so its few darkest pixels are no defects.
    luminance = in_bands(stored.shape, lambda rows: grey(stored[rows]))
    black, white = luminance.min(where=visible, initial=np.inf), luminance.max(where=visible, initial=-np.inf)
    return in_bands(stored.shape, lambda rows: stretched(luminance[rows], black, white))


def _stored_values(dataset: Dataset) -> np.ndarray:
    if not dataset.file_meta.get("TransferSyntaxUID"):
        dataset.file_meta.TransferSyntaxUID = _evident_syntax(dataset)
    syntax = dataset.file_meta.TransferSyntaxUID
    # Screenshots often lack it, and viewers then take the samples to be interleaved.
    dataset.PlanarConfiguration = int(number(dataset, "PlanarConfiguration", 0))
    if syntax in (*uid.UncompressedTransferSyntaxes, uid.RLELossless) and "PixelData" in dataset:
        return _below_high_bit(dataset)
    if syntax.is_transfer_syntax and syntax.is_compressed:
        # The codec's stream gives the sample layout. The header is void (part 5, 8.2), yet pydicom obeys it.
        dataset.PlanarConfiguration = 0
    try:
        return decoded(dataset)
    except NotImplementedError:
        raise UnsupportedImageError("its DICOM compression is not supported; save it uncompressed") from None
    except RuntimeError:
        if syntax not in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit):
            raise
    # A sequential scan always holds coefficients 0 to 63, but some encoders write zeros there.
    dataset.PixelData = _SCAN_HEADER.sub(lambda header: header[1] + bytes([0, 63, 0]), dataset.PixelData)
    return pixel_array(dataset)


def _evident_syntax(dataset: Dataset) -> uid.UID:
    """Infer a missing transfer syntax from the encoding that pydicom found while parsing."""
    if "PixelData" in dataset and dataset["PixelData"].is_undefined_length:
        raise UnsupportedImageError("the DICOM file does not say how it is compressed; export it again")
    _, little_endian = dataset.original_encoding
    return uid.ExplicitVRBigEndian if little_endian is False else uid.ExplicitVRLittleEndian


def _below_high_bit(dataset: Dataset) -> np.ndarray:
    """Read the bits that end at HighBit. Old editions allow any position, but pydicom takes the lowest."""
    bits = dataset.BitsStored
    shift = int(number(dataset, "HighBit", 0)) + 1 - bits
    if not 0 < shift <= dataset.BitsAllocated - bits:
        return pixel_array(dataset)
    words = pixel_array(dataset, bits_stored=bits + shift)
    # If the data fits the lowest bits and uses them, the header is wrong.
    if int(words.max()) - int(words.min()) < 2**bits and (words % 2**shift).any():
        return pixel_array(dataset)
    return words >> shift


def decoded(dataset: Dataset) -> np.ndarray:
    """Decode all stored values, as ``pixel_array`` gives them but with the faster decoder if there is one."""
    syntax = dataset.file_meta.TransferSyntaxUID
    # JPEG decoders would silently fill in a truncated frame.
    if syntax in _JPEG_SYNTAXES and _END_OF_IMAGE not in first_frame(dataset):
        raise ValueError("the frame is cut short")
    if is_available(syntax) and dataset.SamplesPerPixel == 1:
        with suppress(RuntimeError, ValueError):
            return pixel_array(dataset, decoding_plugin=_plugin_for(syntax))
    return pixel_array(dataset, decoding_plugin="pylibjpeg" if is_available(syntax) else "")


def is_available(syntax: str) -> bool:
    return syntax in _EXACT


@cache
def _plugin_for(syntax: str) -> str:
    get_decoder(syntax).add_plugin(_PLUGIN, (__name__, _decode_frame.__name__))
    return _PLUGIN


def _decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    values = _EXACT[runner.transfer_syntax](frame)
    if values.shape != (runner.rows, runner.columns) or 8 * values.itemsize != runner.bits_allocated:
        raise ValueError("the frame is not what the header says")
    return values.tobytes()


def _shown_reduced(dataset: Dataset, side: int) -> np.ndarray | None:
    """Decode at a reduced size. None where blending would spoil a palette, padding or min-max range."""
    is_grey = dataset.PhotometricInterpretation in _GREY
    if not (is_grey and display.has_window(dataset)) or "PixelPaddingValue" in dataset:
        return None
    stored = _reduced_values(dataset, side) if display.pixel_aspect(dataset) == 1 else None
    shown = None if stored is None else display.windowed(stored, dataset, np.ones(stored.shape, bool))
    return None if shown is None else display.with_bone_white(shown, dataset)


def _reduced_values(dataset: Dataset, side: int) -> np.ndarray | None:
    """Decode the stored values at a half, a quarter or an eighth of their size. None if the codec cannot."""
    syntax, shape = dataset.file_meta.get("TransferSyntaxUID"), (dataset.Rows, dataset.Columns)
    if not halvings(shape, side) or dataset.PixelRepresentation or syntax not in _REDUCIBLE:
        return None
    with suppress(OSError, ValueError, SyntaxError):
        frame = first_frame(dataset)
        with Image.open(io.BytesIO(frame), formats=("JPEG", "JPEG2000")) as image:
            if image.size == shape[::-1] and image.mode in ("L", "I;16"):
                if syntax != uid.JPEGBaseline8Bit:
                    return _reduced_jpeg_2000(image, frame, side)
                reduce_jpeg(image, side)
                return np.asarray(image)
    return None


def _reduced_jpeg_2000(image: Image.Image, frame: bytes, side: int) -> np.ndarray | None:
    parameters = get_j2k_parameters(frame)
    if parameters.get("is_signed", True) or parameters["precision"] > 16:
        return None
    # Pillow rounds a reduced size to the nearest and the codec rounds up. Pillow fails if the two differ.
    levels = range(1, halvings(image.size, side) + 1)
    image.reduce = max(  # type: ignore[method-assign, assignment]
        level for level in levels if all(-length % 2**level <= 2**level // 2 for length in image.size)
    )
    image.load()
    values = np.asarray(image)
    return values >> 8 * values.itemsize - parameters["precision"]  # Pillow moves them to the high bits.
