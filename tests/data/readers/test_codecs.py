import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import pixel_array

from irmanet.data.readers.decoding import Resolution, each_value
from irmanet.data.readers.dicom import pixels
from irmanet.data.readers.images import Copier, UnreadableImageError, read_working_copy
from tests.data.readers.image_files import FULL_WINDOW, compressed, smooth

LOSSLESS = [uid.JPEGLSLossless, uid.JPEGLosslessSV1]


@given(st.sampled_from(["u1", "i1", "<u2", ">u2", "<i2", ">i2", "i4", "f4"]), st.integers(0, 99))
def test_a_table_gives_what_the_arithmetic_does(dtype, seed):
    values = np.random.default_rng(seed).integers(-(2**15), 2**15, (300, 230)).astype(dtype)
    assert np.array_equal(
        each_value(values, lambda value: value / 7 + 1), (values / 7 + 1).astype(np.float32)
    )


@given(st.sampled_from(LOSSLESS), st.integers(8, 16), st.booleans())
def test_the_faster_lossless_decoders_change_no_value(syntax, bits, signed):
    values = np.random.default_rng(bits).integers(2**bits, size=(33, 20))
    dataset = compressed(values, syntax, bits, PixelRepresentation=int(signed))
    expected = pixel_array(dataset, decoding_plugin="pylibjpeg")
    assert np.array_equal(pixels.decoded(dataset), expected)
    assert np.array_equal(pixel_array(dataset, decoding_plugin="irmanet"), expected)


@pytest.mark.parametrize("syntax", [*LOSSLESS, uid.JPEG2000Lossless, uid.JPEGBaseline8Bit])
@pytest.mark.parametrize("reduced", [False, True])
def test_a_frame_that_is_cut_short_is_refused(syntax, reduced):
    dataset = compressed(smooth(1100, 120, 8), syntax, 8, **FULL_WINDOW)
    frame = next(generate_frames(dataset.PixelData, number_of_frames=1))
    dataset.PixelData = encapsulate([frame[: len(frame) // 2]])
    with pytest.raises(UnreadableImageError, match="truncated"):
        read_working_copy(dataset, reduced)


@settings(max_examples=15)
@given(st.integers(1024, 4200), st.integers(140, 160), st.sampled_from([8, 9, 12, 16]))
def test_reduced_jpeg_2000_has_the_same_shape_and_nearly_the_same_pixels(height, width, bits):
    tags = {"WindowCenter": 2**bits // 2, "WindowWidth": 2**bits}
    dataset = compressed(smooth(height, width, bits), uid.JPEG2000Lossless, bits, "MONOCHROME1", **tags)
    reduced, full_shape = Copier(dataset).copy(Resolution(reduced=True))
    assert full_shape == (height, width)
    assert np.abs(reduced.astype(int) - read_working_copy(dataset)).mean() < 3


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_reduced_jpeg_is_upright_and_of_the_same_shape(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(smooth(2051, 203, 8)).convert("RGB").save(path := tmp_path / "a.jpg", exif=exif)
    reduced, full_shape = Copier(path).copy(Resolution(reduced=True))
    assert full_shape == ((2051, 203) if orientation == 1 else (203, 2051))
    assert np.abs(reduced.astype(int) - read_working_copy(path)).mean() < 3


SHUTTER = {
    "ShutterShape": "CIRCULAR",
    "CenterOfCircularShutter": [500, 50],
    "RadiusOfCircularShutter": 400,
}


@pytest.mark.parametrize(
    "tags",
    [
        {"PixelPaddingValue": 0},
        {"PixelSpacing": [1, 2]},
        {"PixelRepresentation": 1},
        SHUTTER,
        {"WindowWidth": None},
        {"WindowCenter": 60_000},
    ],
)
def test_what_reducing_would_spoil_is_decoded_in_full(tags):
    dataset = compressed(smooth(1100, 100, 11), uid.JPEG2000Lossless, 12, **FULL_WINDOW | tags)
    assert np.array_equal(read_working_copy(dataset, reduced=True), read_working_copy(dataset))


def test_real_radiographs_read_nearly_alike_when_reduced(real_data):
    paths = sorted((real_data / "dicom").glob("*J2K*"))
    differences = [read_working_copy(path, True).astype(int) - read_working_copy(path) for path in paths]
    assert [0 < np.abs(values).mean() < 2 for values in differences] == [True] * 3
