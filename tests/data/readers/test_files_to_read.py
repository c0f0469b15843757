import pytest
from pydicom import uid

from irmanet.data import UnreadableImageError, read_radiograph
from irmanet.data.readers.files import files_to_read
from tests.data.readers.image_files import GREY, dicom, save_dicom, save_without_image

WITHOUT_IMAGE = [
    uid.BasicTextSRStorage,
    uid.GrayscaleSoftcopyPresentationStateStorage,
    uid.EncapsulatedPDFStorage,
    uid.MediaStorageDirectoryStorage,
    "2.25.1234",  # A vendor's own.
]


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("sop_class", WITHOUT_IMAGE)
def test_a_dicom_object_without_an_image_is_passed_over_unless_named(tmp_path, sop_class, bare):
    save_dicom(tmp_path / "image", GREY)
    save_without_image(tmp_path / "other", sop_class, bare)
    assert list(files_to_read([tmp_path])) == [tmp_path / "image"]
    assert list(files_to_read([tmp_path / "other"])) == [tmp_path / "other"]
    with pytest.raises(UnreadableImageError, match="a report or another object without an image"):
        read_radiograph(tmp_path / "other")


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("sop_class", [uid.DigitalXRayImageStorageForPresentation, "2.25.1234"])
def test_an_image_cut_short_anywhere_is_still_reported(tmp_path, sop_class, bare):
    dataset = dicom(GREY, SOPClassUID=sop_class)
    if bare:
        del dataset.file_meta
    dataset.save_as(tmp_path / "whole", implicit_vr=bare, enforce_file_format=not bare)
    whole = (tmp_path / "whole").read_bytes()
    for length in range(0, len(whole) - GREY.size + 9, 3):
        (tmp_path / f"cut{length}").write_bytes(whole[:length])
    assert set(files_to_read([tmp_path])) == set(tmp_path.iterdir())


def test_predict_succeeds_on_a_study_with_a_report(tmp_path, irmanet, trained):
    (study := tmp_path / "study").mkdir()
    save_dicom(study / "IM1", GREY)
    save_without_image(study / "SR1", uid.BasicTextSRStorage)
    printed = irmanet("predict", trained("network"), study).out
    assert "IM1" in printed
    assert "SR1" not in printed


def test_files_come_in_order_of_their_names_and_a_circle_of_links_ends(tmp_path):
    names = ["a.png", "b/a/z.png", "b/b.png", "c.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/a/up").symlink_to(tmp_path)
    assert list(files_to_read([tmp_path])) == [tmp_path / name for name in names]


def test_a_tree_deeper_than_the_recursion_limit_is_walked(tmp_path):
    folders = [tmp_path]
    for _ in range(1100):
        folders.append(folders[-1] / "d")
        folders[-1].mkdir()
    image = folders[-1] / "a.png"
    image.touch()
    try:
        assert list(files_to_read([tmp_path])) == [image]
    finally:  # pytest's own cleaning recurses.
        image.unlink()
        for folder in reversed(folders[1:]):
            folder.rmdir()


def test_a_path_too_long_for_the_system_is_reported_as_such(tmp_path):
    with pytest.raises(UnreadableImageError, match="cannot be opened"):
        read_radiograph(tmp_path / ("a" * 5000))
