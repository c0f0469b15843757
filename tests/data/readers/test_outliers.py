"""Hot lines and markers must not take a picture's contrast, and nothing else may be taken for them."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from irmanet.data import read_radiograph
from irmanet.data.readers.decoding import without_outliers
from tests.data.readers.image_files import TWELVE_BITS, dicom, save_dicom


def limb(height=150, width=120):
    """A synthetic 12-bit radiograph: a bone in soft tissue, with noise."""
    rows, columns = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    tissue, bone = (np.sqrt((1 - (columns / half) ** 2).clip(0)) for half in (0.7, 0.25))
    noise = np.random.default_rng(0).normal(0, 20, (height, width))
    return (500 + (1300 * tissue + 1100 * bone) * (1 - 0.2 * rows**2) + noise).astype(np.uint16)


def with_value(pixels, place, value=65535):
    changed = pixels.copy()
    changed[place] = value
    return changed


def with_soft_letter(pixels):
    letter = np.zeros(pixels.shape)
    letter[10:30, 10:13] = letter[27:30, 10:22] = 1
    cover = ndimage.gaussian_filter(letter, 1)
    return (pixels * (1 - cover) + 65535 * cover).astype(np.uint16)


def stretch(pixels):
    return (pixels - pixels.min()) / np.ptp(pixels)


LIMB, RANDOM = limb(), np.random.default_rng(1)
COLUMN, MARKER = np.s_[:, 40], np.s_[10:30, 8:24]
DEFECTS = {
    "column": with_value(LIMB, COLUMN),
    "row": with_value(LIMB, np.s_[70]),
    "three columns and a row": with_value(with_value(LIMB, np.s_[:, 40:43]), np.s_[9]),
    "half a column": with_value(LIMB, np.s_[:60, 40]),
    "column of 14 bits": with_value(LIMB, COLUMN, 16383),
    "column with too much gain": with_value(LIMB, np.s_[70], LIMB[70] * 9),
    "marker": with_value(LIMB, MARKER),
    "noisy marker": with_value(LIMB, MARKER, RANDOM.normal(50000, 200, (20, 16))),
    "two unlike markers": with_value(with_value(LIMB, MARKER), np.s_[120:135, 100:115], 21000),
    "letter with soft edges": with_soft_letter(LIMB),
    "cluster": with_value(LIMB, np.s_[50:60, 50:60], RANDOM.integers(20000, 65535, (10, 10))),
    "scattered pixels": with_value(LIMB, RANDOM.random(LIMB.shape) < 0.02),
}
SAVERS = {
    "a.dcm": save_dicom,
    "inverted.dcm": lambda path, pixels: save_dicom(path, ~pixels, "MONOCHROME1"),
    "signed.dcm": lambda path, pixels: save_dicom(path, (pixels.astype(int) - 32768).astype(np.int16)),
    "a.png": lambda path, pixels: Image.fromarray(pixels).save(path),
    "rgb.png": lambda path, pixels: path.write_bytes(imagecodecs.png_encode(np.dstack([pixels] * 3))),
    "a.tif": tifffile.imwrite,
    "float.tif": lambda path, pixels: tifffile.imwrite(path, pixels.astype(np.float32)),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("defect", DEFECTS)
def test_a_hot_line_or_a_marker_leaves_the_other_pixels_alone(tmp_path, defect, name):
    SAVERS[name](path := tmp_path / name, LIMB)
    expected = read_radiograph(path)
    SAVERS[name](path, DEFECTS[defect])
    assert np.abs(read_radiograph(path) - expected)[DEFECTS[defect] == LIMB].max() < 0.02


def test_a_hot_and_a_dead_column_together_leave_the_other_pixels_alone():
    pixels = with_value(with_value(LIMB + 30000, COLUMN), np.s_[:, 90], 0)
    assert np.abs(read_radiograph(dicom(pixels)) - stretch(LIMB)).mean() < 0.02


def test_a_hot_column_is_found_where_the_picture_takes_a_third_of_the_range():
    picture = np.add.outer(np.arange(100), np.arange(100)).astype(np.uint16) * 7
    picture[:, 40] = 4095
    assert without_outliers(picture, 4095).max() == 1386


def test_a_hot_column_is_found_in_noise():
    read = read_radiograph(with_value(TWELVE_BITS, np.s_[:, 2]))
    np.testing.assert_allclose(read[:, 3:], TWELVE_BITS[:, 3:] / 4095, atol=1e-6)


def test_a_hot_column_is_found_beside_padding():
    padded = np.pad(with_value(LIMB, COLUMN), 30)
    read = read_radiograph(dicom(padded, PixelPaddingValue=0))
    assert np.abs(read[30:-30, 30:-30] - stretch(LIMB)).mean() < 0.02


@pytest.mark.parametrize("place", [np.s_[:, 401], np.s_[100:190, 100:150]])
def test_a_hot_column_or_a_marker_is_found_in_a_large_image(place):
    large = limb(1600, 1100)
    assert np.abs(read_radiograph(dicom(with_value(large, place))) - stretch(large)).mean() < 0.01


def small_field(side, scatter, noise, blur=0):
    background = 100 + np.linspace(0, scatter, 240) + np.random.default_rng(0).normal(0, noise, (300, 240))
    field = np.pad(limb(side, side) * 4.0, [(90, 210 - side), (70, 170 - side)])
    return (background + ndimage.gaussian_filter(field, blur)).astype(np.uint16)


@settings(max_examples=20)
@given(st.integers(24, 110), st.sampled_from([0, 60]), st.sampled_from([0, 8]), st.sampled_from([0, 2]))
def test_a_small_exposed_field_keeps_its_whole_range(side, scatter, noise, blur):
    pixels = small_field(side, scatter, noise, blur)
    np.testing.assert_allclose(read_radiograph(dicom(pixels)), stretch(pixels), atol=1e-6)
    np.testing.assert_allclose(read_radiograph(dicom(~pixels, "MONOCHROME1")), stretch(pixels), atol=1e-6)
    np.testing.assert_allclose(read_radiograph(pixels), pixels / 16383, atol=1e-6)


@pytest.mark.parametrize("place", [np.s_[:, 20], MARKER])
def test_a_small_exposed_field_is_kept_beside_a_hot_column_or_a_marker(place):
    pixels = small_field(50, 0, 8)
    assert np.abs(read_radiograph(dicom(with_value(pixels, place))) - stretch(pixels))[90:140].mean() < 0.01


@pytest.mark.parametrize("place", [np.s_[40:110, 55:65], np.s_[:, 55:65], np.s_[70:76, 57:63]])
@pytest.mark.parametrize("level", [4095, 9000])
def test_metal_that_leaves_the_anatomy_visible_is_white(place, level):
    pixels = with_value(LIMB, place, level)
    np.testing.assert_allclose(read_radiograph(dicom(pixels)), stretch(pixels), atol=1e-6)
