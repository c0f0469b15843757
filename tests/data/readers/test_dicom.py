import io
import logging

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from irmanet.data import UnreadableImageError, read_radiograph
from irmanet.data.readers.dicom.files import patient_id
from irmanet.data.readers.images import read_working_copy
from tests.data.readers.image_files import (
    FULL_WINDOW,
    GREY,
    TWELVE_BITS,
    dicom,
    lut,
    ramp,
    replace_bytes,
    save_dicom,
)

SIGNED = TWELVE_BITS.astype(np.int16) - 2048
INVERTED = 4095 - TWELVE_BITS
HIGH_BITS = {"BitsStored": 12, "HighBit": 15}
BEND = np.arange(4096) ** 2 / 4095
TO_BYTES = (np.arange(2**16) * 255 / 4095).clip(0, 255)

FORMS = {
    "plain": (TWELVE_BITS, {}),
    "compressed": (GREY, {"compress": True}),
    "negative": (INVERTED, {"photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}),
    "inverse shape": (INVERTED, {"PresentationLUTShape": "INVERSE"}),
    "presentation table": (INVERTED, {"PresentationLUTSequence": lut(np.arange(4096)[::-1], 0, 12)}),
    "bitmap shutter without its overlay": (GREY, {"ShutterShape": "BITMAP", "ShutterOverlayGroup": 0x6000}),
    "rgb": (np.dstack([GREY] * 3), {"photometric": "RGB"}),
    "window": (
        GREY.astype(np.int16) - 100,
        {"RescaleSlope": 2, "RescaleIntercept": 200, "WindowCenter": 255.5, "WindowWidth": 511},
    ),
    "window beside the data": (GREY, {"WindowCenter": 9000, "WindowWidth": 10}),
    "window under 1": (GREY, {"RescaleSlope": 0.001, "WindowCenter": 0.1275, "WindowWidth": 0.255}),
    "window over 0 to 1": (GREY, {"RescaleSlope": 0.003921568, "WindowCenter": 0.5, "WindowWidth": 1}),
    "window of negative width": (GREY, {"WindowCenter": 50, "WindowWidth": -20}),
    "window without width": (GREY, {"WindowCenter": 50}),
    "unknown function": (TWELVE_BITS, {"VOILUTFunction": "NORMAL", **FULL_WINDOW}),
    "empty tags": (TWELVE_BITS, {"RescaleSlope": None, "VOILUTFunction": "", **FULL_WINDOW}),
    "slope of 0": (TWELVE_BITS, {"RescaleSlope": 0, "RescaleIntercept": 0, **FULL_WINDOW}),
    "intercept alone": (SIGNED, {"RescaleIntercept": 2048, **FULL_WINDOW}),
    "voi table": (TWELVE_BITS + 1000, {"VOILUTSequence": ramp(1000)}),
    "voi table of 12 bits": (TWELVE_BITS, {"VOILUTSequence": ramp(0, 12)}),
    "voi table of bytes in words": (TWELVE_BITS, {"VOILUTSequence": ramp(0, 8)}),
    "voi table of 65536 bytes": (TWELVE_BITS, {"VOILUTSequence": lut(TO_BYTES, 0, 8, "u1")}),
    "voi table from below 0": (SIGNED, {"VOILUTSequence": ramp(-2048)}),
    "voi table from below 0 as US": (
        TWELVE_BITS,
        {"RescaleSlope": 1, "RescaleIntercept": -2000, "VOILUTSequence": ramp(65536 - 2000)},
    ),
    "voi table empty": (TWELVE_BITS, {"VOILUTSequence": [pydicom.Dataset()], **FULL_WINDOW}),
    "modality table of bytes": (
        INVERTED,
        {"ModalityLUTSequence": lut(np.linspace(255, 0, 4096), 0, 8, "u1")},
    ),
    "modality table of 12 bits": (SIGNED, {"ModalityLUTSequence": ramp(-2048, 12), **FULL_WINDOW}),
    "modality table of XA": (
        TWELVE_BITS,
        {"SOPClassUID": uid.XRayAngiographicImageStorage, "ModalityLUTSequence": lut(BEND)},
    ),
    "high bit": (TWELVE_BITS << 4, {**HIGH_BITS, **FULL_WINDOW}),
    "high bit signed": (SIGNED << 4, {**HIGH_BITS, "WindowCenter": 0, "WindowWidth": 4096}),
    "high bit over an overlay": (TWELVE_BITS << 4 | 1, {**HIGH_BITS, **FULL_WINDOW}),
    "high bit wrong": (TWELVE_BITS, {**HIGH_BITS, **FULL_WINDOW}),
    "padding that is black too": (TWELVE_BITS, {"PixelPaddingValue": 0}),
    "spacing of 0": (GREY, {"PixelSpacing": [0, 0.2]}),
    "spacing absurd": (GREY, {"PixelSpacing": [1e6, 0.2]}),
    "spacing nearly square": (GREY, {"PixelSpacing": [0.1431, 0.143]}),
    "shutter without edges": (GREY, {"ShutterShape": ["RECTANGULAR", "CIRCULAR", "POLYGONAL"]}),
    "shutter beside the image": (
        GREY,
        {"ShutterShape": "CIRCULAR", "CenterOfCircularShutter": [900, 900], "RadiusOfCircularShutter": 5},
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_alike(tmp_path, name):
    pixels, tags = FORMS[name]
    save_dicom(tmp_path / "a", pixels, **tags)
    assert read_radiograph(tmp_path / "a").dtype == np.float32
    np.testing.assert_array_equal(read_working_copy(tmp_path / "a"), GREY)


def test_fine_print_on_a_pale_screen_capture_is_kept(tmp_path):
    pale = GREY // 32 + 248
    pale[5, 5:7] = 0, 100
    save_dicom(tmp_path / "a", np.dstack([pale] * 3), "RGB")
    np.testing.assert_array_equal(read_working_copy(tmp_path / "a"), pale)


@pytest.mark.parametrize("comma", [False, True])
def test_a_window_clips_what_lies_outside_it(tmp_path, comma):
    save_dicom(tmp_path / "a", GREY, WindowCenter=["128.0", "10"], WindowWidth=[101, 5])
    replace_bytes(tmp_path / "a", b"128.0", b"128,0" if comma else b"128.0")
    expected = ((GREY - 127.5) / 100 + 0.5).clip(0, 1)
    np.testing.assert_allclose(read_radiograph(tmp_path / "a"), expected, atol=1e-6)


@pytest.mark.parametrize("header", ["none", "meta", "prefix and meta", "no syntax"])
@pytest.mark.parametrize(
    "syntax", ["ImplicitVRLittleEndian", "ExplicitVRLittleEndian", "ExplicitVRBigEndian"]
)
def test_a_file_reads_without_its_header(tmp_path, syntax, header):
    syntax, path = getattr(uid, syntax), tmp_path / "a"
    words = "<u2" if syntax.is_little_endian else ">u2"
    dataset = dicom(TWELVE_BITS, PatientID=" 007 ", VOILUTSequence=ramp(dtype=words))
    dataset.PixelData, dataset.file_meta.TransferSyntaxUID = TWELVE_BITS.astype(words).tobytes(), syntax
    if header == "none":
        del dataset.file_meta
    elif header == "no syntax":
        dataset.preamble = bytes(128)
        dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
        del dataset.file_meta.TransferSyntaxUID
    dataset.save_as(path, implicit_vr=syntax.is_implicit_VR, little_endian=syntax.is_little_endian)
    if header == "prefix and meta":
        path.write_bytes(b"DICM" + path.read_bytes())
    np.testing.assert_array_equal(read_working_copy(path), GREY)
    assert patient_id(path) == "007"


def test_a_jpeg_with_a_wrong_scan_header_reads_like_a_right_one(tmp_path):
    dataset = dicom(GREY)
    dataset.PixelData = encapsulate([imagecodecs.jpeg8_encode(TWELVE_BITS, 100, bitspersample=12)])
    dataset.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
    dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit = 16, 12, 11
    dataset.save_as(tmp_path / "a", enforce_file_format=True)
    replace_bytes(tmp_path / "a", b"\x08\x01\x01\0\0\x3f\0", b"\x08\x01\x01\0\0\0\0")
    np.testing.assert_allclose(read_working_copy(tmp_path / "a").astype(int), GREY, atol=1)


PADDINGS = {
    "far below": (SIGNED, -32768, {"PixelPaddingValue": -32768}),
    "signed written as US": (SIGNED, -30000, {"PixelPaddingValue": 65536 - 30000}),
    "white under a window": (TWELVE_BITS, 65535, {"PixelPaddingValue": 65535, **FULL_WINDOW}),
    "range": (TWELVE_BITS + 900, 500, {"PixelPaddingValue": 899, "PixelPaddingRangeLimit": 0}),
    "negative": (INVERTED + 9000, 0, {"PixelPaddingValue": 0, "photometric": "MONOCHROME1"}),
    "rescaled": (TWELVE_BITS, 9999, {"PixelPaddingValue": 9999, "RescaleSlope": 3, "RescaleIntercept": -7}),
    "under a table": (TWELVE_BITS, 9999, {"PixelPaddingValue": 9999, "VOILUTSequence": ramp()}),
    "white that metal has too": (INVERTED, 0, {"PixelPaddingValue": 0, "photometric": "MONOCHROME1"}),
}


@pytest.mark.parametrize("name", PADDINGS)
def test_padding_is_black_and_leaves_the_image_alone(tmp_path, name):
    pixels, padding, tags = PADDINGS[name]
    save_dicom(tmp_path / "a", np.pad(pixels, 3, constant_values=padding), **tags)
    read = read_working_copy(tmp_path / "a")
    np.testing.assert_array_equal(read[4:-4, 4:-4], GREY[1:-1, 1:-1])
    read[3:-3, 3:-3] = 0
    assert not read.any()


ROWS, COLUMNS = np.mgrid[1:41, 1:25]
RECTANGLE = {
    "ShutterLeftVerticalEdge": 3,
    "ShutterRightVerticalEdge": 20,
    "ShutterUpperHorizontalEdge": 15,
    "ShutterLowerHorizontalEdge": 33,
}
IN_RECTANGLE = (COLUMNS >= 3) & (COLUMNS <= 20) & (ROWS >= 15) & (ROWS <= 33)
CIRCLE = {"CenterOfCircularShutter": [20, 12], "RadiusOfCircularShutter": 10}
IN_CIRCLE = np.hypot(ROWS - 20, COLUMNS - 12) <= 10
SHUTTERS = {
    "RECTANGULAR": (RECTANGLE, IN_RECTANGLE),
    "CIRCULAR": (CIRCLE, IN_CIRCLE),
    "POLYGONAL": (
        {"VerticesOfThePolygonalShutter": [11, 1, 34, 24, 34, 1]},
        (ROWS >= COLUMNS + 10) & (ROWS <= 34),
    ),
    "CIRCULAR\\RECTANGULAR": (CIRCLE | RECTANGLE, IN_CIRCLE & IN_RECTANGLE),
}


@pytest.mark.parametrize(("value", "grey"), [(None, 0), (0xFFFF, 255)])
@pytest.mark.parametrize("shape", SHUTTERS)
def test_a_shutter_hides_what_lies_outside_it(tmp_path, shape, value, grey):
    tags, inside = SHUTTERS[shape]
    tags = {**tags, **FULL_WINDOW, "ShutterShape": shape, "ShutterPresentationValue": value}
    save_dicom(tmp_path / "a", INVERTED, "MONOCHROME1", **tags)
    np.testing.assert_array_equal(read_working_copy(tmp_path / "a"), np.where(inside, GREY, grey))


def test_a_bitmap_shutter_hides_its_set_bits(tmp_path):
    dataset = dicom(TWELVE_BITS, ShutterShape="BITMAP", ShutterOverlayGroup=0x6002, **FULL_WINDOW)
    hidden = GREY > 200
    overlay = {0x10: GREY.shape[0], 0x11: GREY.shape[1], 0x100: 1, 0x102: 0}
    for element, value in overlay.items():
        dataset.add_new((0x6002, element), "US", value)
    dataset.add_new((0x6002, 0x3000), "OW", pydicom.pixels.pack_bits(hidden))
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    np.testing.assert_array_equal(read_working_copy(tmp_path / "a.dcm"), np.where(hidden, 0, GREY))


def test_an_enhanced_objects_oblong_pixels_are_made_square(tmp_path):
    group, measures = pydicom.Dataset(), pydicom.Dataset()
    measures.PixelSpacing, group.PixelMeasuresSequence = [0.4, 0.2], [measures]
    save_dicom(tmp_path / "a.dcm", GREY, SharedFunctionalGroupsSequence=[group])
    assert read_radiograph(tmp_path / "a.dcm").shape == (2 * GREY.shape[0], GREY.shape[1])


def test_what_a_shutter_hides_does_not_count_towards_the_range(tmp_path):
    glaring = np.where(IN_CIRCLE, TWELVE_BITS, 60000).astype(np.uint16)
    save_dicom(tmp_path / "a", glaring, ShutterShape="CIRCULAR", **CIRCLE)
    np.testing.assert_array_equal(read_working_copy(tmp_path / "a"), GREY * IN_CIRCLE)


def test_a_circular_shutter_is_round_over_oblong_pixels(tmp_path):
    bright = GREY // 8 + 220
    tags = {"PixelAspectRatio": [2, 1], "WindowCenter": 128, "WindowWidth": 256, **CIRCLE}
    save_dicom(tmp_path / "a", bright, ShutterShape="CIRCULAR", **tags)
    inside = read_radiograph(tmp_path / "a") > 0.5
    assert abs(inside.any(axis=0).sum() - inside.any(axis=1).sum()) <= 2


@pytest.mark.parametrize(
    ("tags", "shape"),
    [
        ({"PixelSpacing": [0.4, 0.2]}, (80, 24)),
        ({"ImagerPixelSpacing": [0.1, 0.15]}, (40, 36)),
        ({"PixelSpacing": [0, 0], "PixelAspectRatio": [3, 2]}, (60, 24)),
    ],
)
def test_oblong_pixels_are_made_square(tmp_path, tags, shape):
    save_dicom(tmp_path / "a", GREY, **tags)
    assert read_radiograph(tmp_path / "a").shape == shape


def test_square_pixels_stay_within_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("irmanet.data.readers.dicom.display.MAX_PIXELS", 1000)
    save_dicom(tmp_path / "a", GREY, PixelAspectRatio=[2, 1])
    assert read_radiograph(tmp_path / "a").shape == (40, 12)


def test_no_header_value_reaches_a_message_or_a_log(tmp_path, monkeypatch, recwarn):
    log = io.StringIO()
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(log)])
    save_dicom(tmp_path / "a", GREY, SpecificCharacterSet="ISO_IR 100", PatientID="7")
    replace_bytes(tmp_path / "a", b"ISO_IR 100", b"SecretName")
    replace_bytes(tmp_path / "a", b"MONOCHROME2", b"SecretName2")
    with pytest.raises(UnreadableImageError) as refusal:
        read_radiograph(tmp_path / "a")
    assert patient_id(tmp_path / "a") == "7"
    assert refusal.value.__context__ is None
    assert "Secret" not in f"{refusal.value}{log.getvalue()}{[str(warning.message) for warning in recwarn]}"


def test_a_file_without_a_patient_id_gives_none(tmp_path):
    save_dicom(tmp_path / "blank", GREY, PatientID="  ")
    save_dicom(tmp_path / "absent", GREY)
    (tmp_path / "text").write_text("PatientID")
    (tmp_path / "damaged").write_bytes(bytes(128) + b"DICM\x02\0\0")
    assert {patient_id(path) for path in [*tmp_path.iterdir(), tmp_path / "missing", tmp_path]} == {None}
