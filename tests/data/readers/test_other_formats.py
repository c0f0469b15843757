"""Pictures in newer formats, DICOM whose header is wrong, patients' discs, and what stays unread."""

import gzip
import io

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from irmanet.data import UnreadableImageError, read_radiograph
from irmanet.data.folders import users_files
from irmanet.data.readers.files import files_to_read
from tests.data.readers.image_files import GREY, TWELVE_BITS, compressed, dicom, save_dicom, smooth

SLOPE = smooth(64, 48, 8)
COLOUR = np.dstack([SLOPE, SLOPE // 2, SLOPE // 3])
SYNTAXES = [uid.JPEGBaseline8Bit, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless]


def assert_shows(image, expected):
    pixels = read_radiograph(image)
    assert pixels.shape == expected.shape
    assert np.abs(pixels - expected).mean() < 0.01


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("kind", ["WEBP", "JPEG2000", "GIF", "AVIF"])
def test_a_picture_is_read_whatever_its_name_unless_it_is_cut_short(tmp_path, kind, mode):
    Image.fromarray(SLOPE).convert(mode).save(path := tmp_path / "scan.jpg", kind, quality=95)
    assert_shows(path, SLOPE / 255)
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(UnreadableImageError):
        read_radiograph(path)


@pytest.mark.parametrize("container", ["jp2", "j2k"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("bits", [12, 16])
def test_jpeg_2000_keeps_its_twelve_bits(tmp_path, container, channels, bits):
    values = np.dstack([TWELVE_BITS] * channels).squeeze()
    encoded = imagecodecs.jpeg2k_encode(values, codecformat=container, bitspersample=bits, reversible=True)
    (tmp_path / "scan").write_bytes(encoded)
    np.testing.assert_allclose(read_radiograph(tmp_path / "scan"), TWELVE_BITS / 4095, atol=1e-6)


@pytest.mark.parametrize("empty", [False, True])
def test_colour_without_planar_configuration_is_interleaved(empty):
    dataset = dicom(COLOUR, "RGB", PlanarConfiguration=None)
    if not empty:
        del dataset.PlanarConfiguration
    assert_shows(dataset, read_radiograph(dicom(COLOUR, "RGB")))


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize(
    "header",
    [
        {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB"},
        {"SamplesPerPixel": 3, "PhotometricInterpretation": "YBR_FULL_422"},
        {"Rows": 48, "Columns": 64},
        {"Rows": 60},
        {"BitsAllocated": 16, "BitsStored": 12, "HighBit": 11},
    ],
)
def test_the_stream_overrides_the_header(syntax, header):
    dataset = compressed(SLOPE, syntax, 8)
    expected = read_radiograph(dataset)
    dataset.update(header)
    assert_shows(dataset, expected)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_the_stream_overrides_the_transfer_syntax(syntax):
    dataset = compressed(SLOPE, syntax, 8)
    expected = read_radiograph(dataset)
    dataset.file_meta.TransferSyntaxUID = SYNTAXES[SYNTAXES.index(syntax) - 1]
    assert_shows(dataset, expected)


def test_a_window_for_twelve_bits_does_not_darken_an_eight_bit_jpeg():
    dataset = compressed(SLOPE, uid.JPEGBaseline8Bit, 8)
    expected = read_radiograph(dataset)
    dataset.update({"BitsAllocated": 16, "BitsStored": 12, "WindowCenter": 600, "WindowWidth": 1200})
    assert_shows(dataset, expected)


def test_a_colour_jpeg_under_a_grey_header_keeps_its_window_and_polarity():
    dataset = compressed(SLOPE, uid.JPEGBaseline8Bit, 8, "MONOCHROME1", WindowCenter=100, WindowWidth=120)
    expected = read_radiograph(dataset)
    Image.fromarray(SLOPE).convert("RGB").save(frame := io.BytesIO(), "JPEG", quality=95)
    dataset.PixelData = encapsulate([frame.getvalue()])
    assert_shows(dataset, expected)


NIFTI = (348).to_bytes(4, "little") + bytes(340) + b"n+1\0" + bytes(100)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("study", b"PK\x03\x04" + bytes(30), "a ZIP archive; unpack it first"),
        ("scan.dcm.gz", gzip.compress(b"DICM"), "a compressed file; unpack it first"),
        ("scan.nii.gz", gzip.compress(NIFTI), "a NIfTI .* nibabel"),
        ("scan.img", NIFTI, "a NIfTI"),
        ("JPCLN001.IMG", TWELVE_BITS.tobytes(), "raw pixels .* numpy.fromfile"),
        ("scan.png", b"<!DOCTYPE html>", "a web page"),
        ("scan.png", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(7),
)
def test_what_stays_unread_is_named_with_the_way_out(tmp_path, name, content, reason):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UnreadableImageError, match=reason):
        read_radiograph(tmp_path / name)


@pytest.fixture
def disc(tmp_path):
    """Its names are in lower case, as Linux mounts them, and its second image is damaged."""
    for folder in ("dicom", "viewer"):
        (tmp_path / "disc" / folder).mkdir(parents=True)
    disc, directory = tmp_path / "disc", pydicom.Dataset()
    directory.SOPClassUID, directory.SOPInstanceUID = uid.MediaStorageDirectoryStorage, uid.generate_uid()
    directory.DirectoryRecordSequence = [pydicom.Dataset() for _ in range(3)]
    for number in (1, 2):
        directory.DirectoryRecordSequence[number].ReferencedFileID = ["DICOM", f"IM{number}"]
    directory.save_as(disc / "dicomdir", implicit_vr=True, enforce_file_format=True)
    for name in ("im1", "added"):
        save_dicom(disc / "dicom" / name, GREY)
    for name in ("dicom/im2", "viewer/license", "viewer/logo.png", "viewer/data.pak", "run.exe"):
        (disc / name).touch()
    return disc


def test_only_dicom_counts_on_a_disc_and_a_damaged_image_is_still_reported(disc, capsys):
    (disc.parent / "photo.png").touch()
    assert [file.name for file in files_to_read([disc.parent])] == ["added", "im1", "im2", "photo.png"]
    assert "Passing over 1 other pictures" in capsys.readouterr().err
    assert disc / "viewer/logo.png" in users_files(disc, format2=True)
    with pytest.raises(UnreadableImageError, match="name the folder that holds it"):
        read_radiograph(disc / "dicomdir")


def test_a_dicomdir_that_was_left_after_converting_hides_nothing(disc):
    for file in list((disc / "dicom").iterdir()):
        file.unlink()
        file.with_suffix(".png").touch()
    assert disc / "dicom/im1.png" in files_to_read([disc])
