import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom.uid import ComputedRadiographyImageStorage, RLELossless, generate_uid

from irmanet.data import UnreadableImageError, read_radiograph
from irmanet.data.images import read_working_copy

GREY = np.random.default_rng(0).integers(0, 256, (40, 24), dtype=np.uint8)
GREY[0, :2] = 0, 255
WIDE = GREY.astype(np.uint16) * 257
TWELVE_BITS = (GREY / 255 * 4095).round().astype(np.uint16)


def save_dicom(path, pixels, photometric="MONOCHROME2", compress=False, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = ComputedRadiographyImageStorage, generate_uid()
    dataset.PatientName = "Secret^Name"
    dataset.set_pixel_data(pixels, photometric, 8 * pixels.itemsize)
    dataset.update(tags)
    if compress:
        dataset.compress(RLELossless)
    dataset.save_as(path, enforce_file_format=True)


def save_turned(path, pixels):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(path, exif=exif)


def save_palette(path):
    image = Image.fromarray(255 - GREY).convert("P")
    image.putpalette([255 - level for level in range(256) for _ in range(3)])
    image.save(path)


def voi_table(first=1000, bits=16):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", [4096, first, bits])
    item.add_new("LUTData", "OW", np.linspace(0, 2**bits - 1, 4096).round().astype("<u2").tobytes())
    return [item]


FORMS = {
    **{name: Image.fromarray(GREY).save for name in ("a.png", "a.PNG", "a.tif", "a.bmp", "a.pgm")},
    **{f"16.{suffix}": Image.fromarray(WIDE).save for suffix in ("png", "tiff", "pgm")},
    **{f"12.{suffix}": Image.fromarray(TWELVE_BITS).save for suffix in ("png", "tiff", "pgm")},
    **{f"{mode}.png": Image.fromarray(GREY).convert(mode).save for mode in ("RGB", "RGBA", "LA")},
    "maxval.pgm": lambda path: path.write_bytes(b"P5 24 40 4095\n" + TWELVE_BITS.astype(">u2").tobytes()),
    "rgb12.png": lambda path: path.write_bytes(imagecodecs.png_encode(np.dstack([TWELVE_BITS] * 3))),
    "alpha16.png": lambda path: path.write_bytes(imagecodecs.png_encode(np.dstack([WIDE, WIDE * 0 + 65535]))),
    "rgb12.tif": lambda path: tifffile.imwrite(path, np.dstack([TWELVE_BITS] * 3), photometric="rgb"),
    "big-endian.tif": lambda path: tifffile.imwrite(path, WIDE, byteorder=">"),
    "float.tif": lambda path: tifffile.imwrite(path, GREY.astype(np.float32) / 255),
    "inverse8.tif": lambda path: tifffile.imwrite(path, ~GREY, photometric="miniswhite"),
    "inverse16.tif": lambda path: tifffile.imwrite(path, ~WIDE, photometric="miniswhite"),
    "palette.png": save_palette,
    "turned.png": lambda path: save_turned(path, GREY),
    "turned.tif": lambda path: save_turned(path, GREY),
    "turned16.png": lambda path: save_turned(path, WIDE),
    "png-named.jpg": lambda path: Image.fromarray(GREY).save(path, "PNG"),
    "plain.dcm": lambda path: save_dicom(path, TWELVE_BITS),
    "no-extension": lambda path: save_dicom(path, GREY, compress=True),
    "negative.DCM": lambda path: save_dicom(
        path, 4095 - TWELVE_BITS, "MONOCHROME1", PresentationLUTShape="INVERSE"
    ),
    "rgb.dcm": lambda path: save_dicom(path, np.dstack([GREY] * 3), "RGB"),
    "window.dcm": lambda path: save_dicom(
        path,
        GREY.astype(np.int16) - 100,
        RescaleSlope=2,
        RescaleIntercept=200,
        WindowCenter=255.5,
        WindowWidth=511,
    ),
    "table.dcm": lambda path: save_dicom(path, TWELVE_BITS + 1000, VOILUTSequence=voi_table()),
    "table-from-0.dcm": lambda path: save_dicom(path, TWELVE_BITS, VOILUTSequence=voi_table(0, 12)),
    "table-of-bytes.dcm": lambda path: save_dicom(path, TWELVE_BITS, VOILUTSequence=voi_table(0, 8)),
    "window-beside.dcm": lambda path: save_dicom(path, GREY, WindowCenter=9000, WindowWidth=10),
    "empty-tags.dcm": lambda path: save_dicom(
        path,
        GREY,
        RescaleSlope=None,
        RescaleIntercept=None,
        VOILUTFunction="",
        WindowCenter=128,
        WindowWidth=256,
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_lossless_form_reads_alike(tmp_path, name):
    FORMS[name](tmp_path / name)
    assert read_radiograph(tmp_path / name).dtype == np.float32
    np.testing.assert_array_equal(read_working_copy(tmp_path / name), GREY)


def test_a_window_clips_what_lies_outside_it(tmp_path):
    save_dicom(tmp_path / "a", GREY, WindowCenter=[128, 10], WindowWidth=[101, 5])
    np.testing.assert_allclose(
        read_radiograph(tmp_path / "a"), ((GREY - 127.5) / 100 + 0.5).clip(0, 1), atol=1e-6
    )


def test_a_large_original_gives_nearly_its_small_copy(tmp_path):
    large = Image.fromarray(GREY).resize((2400, 4000), Image.Resampling.BICUBIC)
    grain = np.random.default_rng(0).integers(-20, 21, (4000, 2400))
    large = Image.fromarray((np.asarray(large) + grain).clip(0, 255).astype(np.uint8))
    large.save(tmp_path / "large.bmp")
    large.resize((307, 512), Image.Resampling.LANCZOS).save(tmp_path / "small.png")
    difference = read_working_copy(tmp_path / "large.bmp").astype(int) - read_working_copy(
        tmp_path / "small.png"
    )
    assert np.abs(difference).mean() < 1


def truncated(save):
    def write(path):
        save(path)
        path.write_bytes(path.read_bytes()[:-300])

    return write


REFUSALS = {
    "missing.png": (lambda path: None, "no such file"),
    "empty.png": (lambda path: path.touch(), "empty"),
    "text.png": (lambda path: path.write_text("a report"), "not a PNG"),
    "cut.png": (truncated(Image.fromarray(GREY).save), "truncated"),
    "cut.jpg": (truncated(Image.fromarray(GREY).save), "truncated"),
    "cut.dcm": (truncated(lambda path: save_dicom(path, WIDE)), "truncated"),
    "pages.tif": (lambda path: tifffile.imwrite(path, np.stack([GREY] * 2)), "several frames"),
    "frames.dcm": (lambda path: save_dicom(path, np.stack([GREY] * 2)), "several frames"),
    "huge.pgm": (lambda path: path.write_bytes(b"P5 9000 9000 255\n"), "more than 80,000,000 pixels"),
    "vast.pgm": (lambda path: path.write_bytes(b"P5 90000 90000 255\n"), "more than 80,000,000 pixels"),
    "huge.dcm": (
        lambda path: save_dicom(path, GREY, Rows=60000, Columns=60000),
        "more than 80,000,000 pixels",
    ),
    "nan.tif": (lambda path: tifffile.imwrite(path, np.full((20, 20), np.nan, np.float32)), "not numbers"),
    "sliver.png": (Image.fromarray(GREY[:, :4]).save, "too few"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_bad_file_is_refused_with_its_reason(tmp_path, name):
    write, reason = REFUSALS[name]
    write(tmp_path / name)
    with pytest.raises(UnreadableImageError, match=reason):
        read_working_copy(tmp_path / name)


def test_no_header_value_reaches_a_message_or_a_log(tmp_path, caplog, recwarn):
    save_dicom(tmp_path / "a.dcm", GREY, WindowCenter=123456, WindowWidth=9)
    (tmp_path / "a.dcm").write_bytes((tmp_path / "a.dcm").read_bytes().replace(b"123456", b"Secret"))
    with pytest.raises(UnreadableImageError) as refusal:
        read_radiograph(tmp_path / "a.dcm")
    assert refusal.value.__context__ is None
    assert "Secret" not in f"{refusal.value}{caplog.text}{[str(warning.message) for warning in recwarn]}"


def test_real_dicom_files_read_with_bone_white_and_copies_alike(real_data):
    read = {path.stem: read_radiograph(path) for path in (real_data / "dicom").iterdir()}
    assert len(read) == 6
    np.testing.assert_array_equal(read["RG2_J2KR"], read["RG2_JLSL"])
    np.testing.assert_array_equal(read["RG3_J2KR"], read["RG3_JPLL"])
    assert np.abs(read["RG2_JPLY_fixed"] - read["RG2_J2KR"]).mean() < 0.02

    def near(name, y, x):
        row, column = (np.array(read[name].shape) * (y, x)).astype(int)
        return read[name][row - 20 : row + 20, column - 20 : column + 20].mean()

    assert near("RG1_J2KI", 0.5, 0.5) > near("RG1_J2KI", 0.4, 0.28) + 0.2  # The spine, and a lung.
    assert near("RG3_J2KR", 0.4, 0.5) > near("RG3_J2KR", 0.4, 0.31) + 0.2  # The tibia, and the air beside it.
