from functools import partial

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from irmanet.data import read_radiograph
from irmanet.data.readers.images import is_read_as_in_format1, read_working_copy
from tests.data.readers.image_files import GREY, WIDE, dicom, smooth

SLOPES = smooth(40, 24, 8)
COLOUR = np.dstack([SLOPES, SLOPES // 2, SLOPES // 3 + 50])
JPEG_2000 = partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True, mct=False)
CODECS = {
    "JPEGBaseline8Bit": (partial(imagecodecs.jpeg8_encode, level=100), "YBR_FULL_422"),
    "JPEGExtended12Bit": (partial(imagecodecs.jpeg8_encode, level=100), "YBR_FULL_422"),
    "JPEGLosslessSV1": (partial(imagecodecs.jpeg8_encode, lossless=True, predictor=1), "RGB"),
    "JPEGLSLossless": (imagecodecs.jpegls_encode, "RGB"),
    "JPEG2000Lossless": (JPEG_2000, "RGB"),
}


@pytest.mark.parametrize("planar", [0, 1])
@pytest.mark.parametrize("syntax", [*CODECS, "RLELossless", "ExplicitVRLittleEndian"])
def test_colour_dicom_reads_alike_with_either_planar_configuration(tmp_path, syntax, planar):
    dataset = dicom(COLOUR, "RGB")
    if syntax in CODECS:
        encode, dataset.PhotometricInterpretation = CODECS[syntax]
        dataset.PixelData = encapsulate([bytes(encode(COLOUR))])
        dataset.file_meta.TransferSyntaxUID = getattr(uid, syntax)
    elif syntax == "RLELossless":
        dataset.compress(uid.RLELossless)
    elif planar:
        dataset.PixelData = COLOUR.transpose(2, 0, 1).tobytes()
    dataset.PlanarConfiguration = planar
    dataset.save_as(tmp_path / "a", enforce_file_format=True)
    assert np.abs(read_radiograph(tmp_path / "a") - read_radiograph(dicom(COLOUR, "RGB"))).mean() < 0.01


CLEAR = np.dstack([GREY, GREY, GREY, 0 * GREY])
CLEAR_16 = CLEAR.astype(np.uint16) * 257
TRANSPARENT = {
    "rgba.png": Image.fromarray(CLEAR).save,
    "la.png": Image.fromarray(CLEAR[..., 2:]).save,
    "palette.png": partial(Image.fromarray(GREY).convert("P").save, transparency=bytes(256)),
    "rgba16.png": lambda path: path.write_bytes(imagecodecs.png_encode(CLEAR_16)),
    "la16.png": lambda path: path.write_bytes(imagecodecs.png_encode(np.dstack([WIDE, 0 * WIDE]))),
    "rgba.tif": Image.fromarray(CLEAR).save,
    "la.tif": Image.fromarray(CLEAR[..., 2:]).save,
    "rgba16.tif": lambda path: tifffile.imwrite(path, CLEAR_16, photometric="rgb", extrasamples=[2]),
}


@pytest.mark.parametrize("name", TRANSPARENT)
def test_a_file_whose_alpha_is_0_throughout_is_read_from_its_colours(tmp_path, name):
    TRANSPARENT[name](tmp_path / name)
    np.testing.assert_array_equal(read_working_copy(tmp_path / name), GREY)
    assert not is_read_as_in_format1(tmp_path / name)


@pytest.mark.parametrize(
    "image", [CLEAR, CLEAR / 255, Image.fromarray(CLEAR)], ids=["bytes", "floats", "PIL"]
)
def test_an_image_in_memory_whose_alpha_is_0_throughout_is_read_from_its_colours(image):
    np.testing.assert_array_equal(read_working_copy(image), GREY)


def test_the_transparent_half_of_a_large_image_stays_black():
    pixels = np.full((1200, 500, 2), 255, np.uint8)
    pixels[:600, :, 1] = 0
    np.testing.assert_array_equal(read_radiograph(Image.fromarray(pixels)), pixels[..., 1] / 255)
