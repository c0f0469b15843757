"""One synthetic picture, and ways to save it."""

from functools import partial

import imagecodecs
import numpy as np
import openjpeg
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

GREY = np.random.default_rng(0).integers(0, 256, (40, 24), dtype=np.uint8)
GREY[20, 10:12] = 0, 255
WIDE = GREY.astype(np.uint16) * 257
TWELVE_BITS = (GREY / 255 * 4095).round().astype(np.uint16)
FULL_WINDOW = {"WindowCenter": 2048, "WindowWidth": 4096}


def dicom(pixels, photometric="MONOCHROME2", **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.ComputedRadiographyImageStorage, uid.generate_uid()
    dataset.PatientName = "Secret^Name"
    dataset.set_pixel_data(pixels, photometric, 8 * pixels.itemsize)
    for keyword, value in tags.items():
        if keyword.startswith("PixelPadding"):
            dataset.add_new(keyword, "SS" if value < 0 else "US", value)
        else:
            setattr(dataset, keyword, value)
    return dataset


def save_dicom(path, pixels, photometric="MONOCHROME2", compress=False, **tags):
    dataset = dicom(pixels, photometric, **tags)
    if compress:
        dataset.compress(uid.RLELossless)
    dataset.save_as(path, enforce_file_format=True)


def save_without_image(path, sop_class, bare=False):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = sop_class, uid.generate_uid()
    dataset.ContentLabel = "SYNTHETIC"
    dataset.save_as(path, implicit_vr=True, enforce_file_format=not bare)


def lut(entries, first=0, bits=16, dtype="<u2"):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries) % 2**16, first, bits])
    item.add_new("LUTData", "OW", np.round(entries).astype(dtype).tobytes())
    return [item]


def ramp(first=0, bits=16, dtype="<u2"):
    return lut(np.linspace(0, 2**bits - 1, 4096), first, bits, dtype)


def replace_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def smooth(height, width, bits):
    """Slopes that no turn or mirror image keeps."""
    rows, columns = np.ogrid[:height, :width]
    values = (0.7 * rows / height + 0.3 * columns / width) * (2**bits - 1)
    return values.astype(np.uint8 if bits <= 8 else np.uint16)


def compressed(values, syntax, bits, photometric="MONOCHROME2", **tags):
    values = values.astype(np.uint8 if bits <= 8 else np.uint16)
    encode = {
        uid.JPEGLSLossless: imagecodecs.jpegls_encode,
        uid.JPEGLosslessSV1: partial(
            imagecodecs.jpeg8_encode, lossless=True, predictor=1, bitspersample=bits
        ),
        uid.JPEG2000Lossless: partial(openjpeg.encode, bits_stored=bits),
        uid.JPEGBaseline8Bit: imagecodecs.jpeg8_encode,
    }[syntax]
    dataset = dicom(values, photometric, BitsStored=bits, HighBit=bits - 1, **tags)
    dataset.PixelData, dataset.file_meta.TransferSyntaxUID = encapsulate([bytes(encode(values))]), syntax
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    return dataset
