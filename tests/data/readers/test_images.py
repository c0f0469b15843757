import csv
import subprocess
import sys
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from irmanet.data import UnreadableImageError, read_radiograph
from irmanet.data.readers.decoding import data_range
from irmanet.data.readers.files import files_to_read
from irmanet.data.readers.images import read_working_copy
from irmanet.errors import explain
from tests.data.readers.image_files import FULL_WINDOW, GREY, TWELVE_BITS, WIDE, save_dicom


def save_rotated(path, pixels):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(path, exif=exif)


def save_palette(path):
    image = Image.fromarray(255 - GREY).convert("P")
    image.putpalette([255 - level for level in range(256) for _ in range(3)])
    image.save(path)


def tiff(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


def with_thumbnail(pixels, first=False, below=False, kind=1, **options):
    def write(path):
        pages = [(pixels, options), (GREY[::4, ::4], {"subfiletype": kind})]
        with tifffile.TiffWriter(path) as file:
            for index, (page, tags) in enumerate(pages[::-1] if first else pages):
                file.write(page, subifds=int(below and not index) or None, metadata=None, **tags)

    return write


RGB12 = np.dstack([TWELVE_BITS] * 3)
INVERTED_PALETTE = np.tile(np.arange(255, -1, -1, dtype=np.uint16) * 257, (3, 1))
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
    "rotated.png": lambda path: save_rotated(path, GREY),
    "rotated.tif": lambda path: save_rotated(path, GREY),
    "rotated16.png": lambda path: save_rotated(path, WIDE),
    "png-named.jpg": lambda path: Image.fromarray(GREY).save(path, "PNG"),
    "planes.tif": tiff(np.stack([TWELVE_BITS] * 3), photometric="rgb", planarconfig="separate"),
    "planes8.tif": tiff(np.stack([GREY] * 3), photometric="rgb", planarconfig="separate"),
    "extra.tif": tiff(np.dstack([RGB12, WIDE[::-1]]), photometric="rgb", extrasamples=[0]),
    "grey-extra.tif": tiff(np.dstack([GREY, GREY[::-1]]), photometric="minisblack", extrasamples=[0]),
    "alpha.tif": tiff(np.dstack([WIDE * 0 + 65535, WIDE]), photometric="minisblack", extrasamples=[2]),
    "premultiplied.tif": tiff(np.dstack([WIDE] * 4), photometric="rgb", extrasamples=[1]),
    "big-endian-zip.tif": tiff(TWELVE_BITS.astype(np.float32), byteorder=">", compression="zlib"),
    "big-endian-inverse.tif": tiff(~WIDE, byteorder=">", photometric="miniswhite"),
    "tiles.tif": tiff(WIDE, tile=(16, 16), compression="lzw", predictor=True, bigtiff=True),
    **{f"{kind}.tif": tiff((GREY / 255).astype(kind)) for kind in ("float16", "float64")},
    "signed8.tif": tiff((GREY.astype(int) - 128).astype(np.int8)),
    "unsigned32.tif": tiff(GREY.astype(np.uint32) * 0x01010101),
    "palette.tif": tiff(~GREY, colormap=INVERTED_PALETTE),
    "palette16.tif": tiff(~WIDE, colormap=INVERTED_PALETTE.repeat(256, axis=1)),
    "cmyk.tif": Image.fromarray(GREY).convert("CMYK").save,
    "thumbnail-last.tif": with_thumbnail(WIDE),
    "thumbnail-unmarked.tif": with_thumbnail(WIDE, kind=0),
    "thumbnail-first.tif": with_thumbnail(WIDE, first=True),
    "thumbnail-above.tif": with_thumbnail(WIDE, first=True, below=True),
    "thumbnail-palette.tif": with_thumbnail(~GREY, first=True, colormap=INVERTED_PALETTE),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_lossless_form_reads_alike(tmp_path, name):
    FORMS[name](tmp_path / name)
    assert read_radiograph(tmp_path / name).dtype == np.float32
    np.testing.assert_array_equal(read_working_copy(tmp_path / name), GREY)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_rotated_as_pillow_rotates_a_picture(tmp_path, orientation):
    tifffile.imwrite(tmp_path / "a.tif", WIDE, extratags=[(0x0112, "H", 1, orientation)])
    picture = Image.fromarray(GREY)
    picture.getexif()[0x0112] = orientation
    np.testing.assert_array_equal(read_working_copy(tmp_path / "a.tif"), ImageOps.exif_transpose(picture))


HOT_PIXELS = {
    **{
        f"{hot}.{suffix}": (TWELVE_BITS, hot, lambda path, pixels: Image.fromarray(pixels).save(path))
        for suffix in ("png", "tif", "pgm")
        for hot in (4096, 65535)
    },
    "rgb.png": (RGB12, 65535, lambda path, pixels: path.write_bytes(imagecodecs.png_encode(pixels))),
    "unit.tif": (GREY / 255, 1.5, tifffile.imwrite),
    "counts.tif": (GREY * 7.0, 1e9, tifffile.imwrite),
    "dead.tif": (GREY * 7.0, -1e9, tifffile.imwrite),
    "hot.dcm": (TWELVE_BITS, 65535, save_dicom),
    "dead.dcm": (TWELVE_BITS + 20000, 0, save_dicom),
}


@pytest.mark.parametrize("name", HOT_PIXELS)
def test_a_few_hot_or_dead_pixels_leave_the_others_alone(tmp_path, name):
    pixels, defect, save = HOT_PIXELS[name]
    pixels, expected = pixels.copy(), GREY.copy()
    pixels[5, 3:6], expected[5, 3:6] = defect, 255 * (defect > 0)
    save(tmp_path / name, pixels)
    np.testing.assert_array_equal(read_working_copy(tmp_path / name), expected)


@given(st.integers(-5000, 5000), st.lists(st.integers(400, 10**6) | st.integers(-(10**6), -150), max_size=4))
def test_the_range_of_an_image_is_that_without_its_defects(offset, defects):
    values = np.concatenate([defects, GREY.ravel()]) + offset
    assert data_range(values) == (offset, offset + 255)


def test_a_small_bright_part_is_no_defect(tmp_path):
    pixels = TWELVE_BITS.copy()
    pixels[:5, :5] = 65535
    Image.fromarray(pixels).save(tmp_path / "a.png")
    np.testing.assert_allclose(read_radiograph(tmp_path / "a.png"), pixels / 65535, atol=1e-6)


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
    "cut.tif": (truncated(tiff(WIDE)), "truncated"),
    "cut-jpeg.tif": (truncated(tiff(GREY, compression="jpeg")), "truncated"),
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


@pytest.mark.parametrize("name", ["colour.jpg", "window.dcm"])
def test_reading_holds_no_more_than_a_few_copies_of_the_image(tmp_path, name):
    large = np.tile(GREY, (50, 100))
    if name.endswith("dcm"):
        save_dicom(tmp_path / name, large, RescaleSlope=2, RescaleIntercept=0, WindowCenter=9, WindowWidth=99)
    else:
        Image.fromarray(large).convert("RGB").save(tmp_path / name)
    tracemalloc.start()
    read_working_copy(tmp_path / name)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 * large.size


READ_WITH_LITTLE_MEMORY = """
import resource, sys, psutil
from irmanet.data.readers.images import read_working_copy
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 30_000_000,) * 2)
try:
    read_working_copy(sys.argv[1])
except Exception as error:
    print(type(error).__name__, error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize("progressive", [False, True])
def test_running_out_of_memory_is_not_blamed_on_the_file(tmp_path, progressive):
    Image.new("L", (4000, 4000)).save(tmp_path / "a.jpg", progressive=progressive)
    command = [sys.executable, "-c", READ_WITH_LITTLE_MEMORY, tmp_path / "a.jpg"]
    printed = subprocess.check_output(command, text=True)
    assert printed.startswith(f"IrmanetError {tmp_path / 'a.jpg'}: memory ran out")


LIST_MODULES_AFTER_READING = """
import sys
from irmanet.data.readers.files import each_image
from irmanet.data.readers.images import read_working_copy
import irmanet.data.drawing, irmanet.data.readers.parallel, irmanet.data.records
[read_working_copy(image) for image in each_image(sys.argv[1:])]
print(*sys.modules)
"""


@pytest.mark.parametrize(("name", "needed"), [("a.png", set()), ("a.dcm", {"pydicom"})])
def test_reading_a_plain_file_loads_no_slow_library(tmp_path, name, needed):
    save_dicom(tmp_path / "a.dcm", TWELVE_BITS, **FULL_WINDOW)
    Image.fromarray(GREY).save(tmp_path / "a.png")
    command = [sys.executable, "-c", LIST_MODULES_AFTER_READING, tmp_path / name]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert loaded & {"hydra", "matplotlib", "pandas", "pydicom", "scipy", "torch"} == needed


def test_running_out_of_memory_elsewhere_gets_a_message():
    assert explain(MemoryError()).startswith("Memory ran out")


def test_the_real_image_forms_read_as_their_table_expects(real_data):
    folder = real_data / "image-forms"
    cases = list(csv.DictReader((folder / "cases.csv").read_text().splitlines()))
    listed = {path.name for path in files_to_read([folder])}
    assert len(cases) >= 31
    for case in cases:
        name = case["file"]
        assert (name in listed) == (case["expected"] != "passed over"), name
        if name in listed:
            expected = np.asarray(Image.open(folder / case["expected"]), int)
            wrong = np.abs(read_working_copy(folder / name) - expected) > 1
            assert wrong.sum() == ("one_pixel" in name), name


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
