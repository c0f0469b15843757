"""Correcting a DICOM header by its JPEG, JPEG-LS or JPEG 2000 stream, which overrides it (part 5, 8.2)."""

import struct
from typing import NamedTuple

import openjpeg
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames

from irmanet.data.readers.decoding import require_readable_size

_JPEG_2000_STARTS = (b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ")
_LOSSY = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
# The transfer syntaxes that a JPEG may have, by the marker that starts its frame.
_SYNTAXES = {
    **dict.fromkeys((0xC0, 0xC1, 0xC2), _LOSSY),
    0xC3: (uid.JPEGLosslessSV1, uid.JPEGLossless),
    0xF7: (uid.JPEGLSLossless, uid.JPEGLSNearLossless),
}
_ALL_SYNTAXES = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes)
_WINDOW_KEYWORDS = ("WindowCenter", "WindowWidth", "VOILUTSequence")


class _Stream(NamedTuple):
    """What a stream says of itself, and the transfer syntaxes that fit it."""

    syntaxes: tuple[uid.UID, ...]
    bits: int
    rows: int
    columns: int
    samples: int


def first_frame(dataset: Dataset) -> bytes:
    return next(generate_frames(dataset.PixelData, number_of_frames=1))


def follow_stream(dataset: Dataset) -> None:
    """Give the header its stream's codec, size, samples and bits. pydicom would obey the header."""
    syntax = dataset.file_meta.get("TransferSyntaxUID")
    if syntax not in _ALL_SYNTAXES or not (stream := _described(first_frame(dataset))):
        return
    if syntax not in stream.syntaxes:
        syntax = dataset.file_meta.TransferSyntaxUID = stream.syntaxes[0]
    # A JPEG may give 0 rows here, and their number after its data.
    dataset.Rows, dataset.Columns = stream.rows or dataset.Rows, stream.columns
    require_readable_size(1, dataset.Rows, dataset.Columns)
    dataset.SamplesPerPixel = stream.samples
    is_colour = str(dataset.get("PhotometricInterpretation")).startswith(("RGB", "YBR"))
    if is_colour and stream.samples == 1:
        dataset.PhotometricInterpretation = "MONOCHROME2"
    elif not is_colour and stream.samples == 3:
        dataset.PhotometricInterpretation = "YBR_FULL" if syntax in _LOSSY else "RGB"
    allocated = 8 if stream.bits <= 8 else 16
    if stream.bits <= 16 and dataset.BitsAllocated != allocated:
        if syntax in _LOSSY and stream.bits != dataset.BitsStored:
            for keyword in _WINDOW_KEYWORDS:  # They were meant for the values before compression.
                dataset.pop(keyword, None)
        # pydicom itself widens the samples of the other codecs.
        if syntax in uid.JPEGTransferSyntaxes or dataset.BitsAllocated < allocated:
            dataset.BitsAllocated, dataset.BitsStored = allocated, stream.bits
            dataset.HighBit = stream.bits - 1


def _described(frame: bytes) -> _Stream | None:
    """Read a stream's own header. libjpeg would decode the whole image for that."""
    if frame.startswith(_JPEG_2000_STARTS):
        found = openjpeg.get_parameters(frame)
        values = (int(found[key]) for key in ("precision", "rows", "columns", "samples_per_pixel"))
        return _Stream((uid.JPEG2000, *uid.JPEG2000TransferSyntaxes), *values)
    at = 2
    while frame[at : at + 1] == b"\xff":
        marker, length = struct.unpack_from(">xBH", frame, at)
        if marker in _SYNTAXES:
            return _Stream(_SYNTAXES[marker], *struct.unpack_from(">BHHB", frame, at + 4))
        at += 1 if marker == 0xFF else 2 + length  # A marker may be padded with 0xFF.
    return None
