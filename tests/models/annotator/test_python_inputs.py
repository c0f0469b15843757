import shutil

import numpy as np
import pydicom
import pytest
import torch
from PIL import Image

from irmanet import Annotator
from irmanet.data import UnreadableImageError
from tests.data.readers.image_files import save_dicom


@pytest.fixture
def annotator(trained):
    return Annotator.load(trained("forest"))


@pytest.fixture
def file(demo_table):
    return demo_table.parent / "images/synthetic-0004.png"


def said(predictions):
    return [(prediction.label, prediction.confidence) for prediction in predictions]


def test_an_image_in_memory_gets_what_its_file_gets(tmp_path, annotator, file):
    pixels = np.array(Image.open(file))
    save_dicom(tmp_path / "a.dcm", 255 - pixels, "MONOCHROME1", WindowCenter=128, WindowWidth=256)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "turned.png", exif=exif)
    dataset, bare, turned = (
        *map(pydicom.dcmread, [tmp_path / "a.dcm"] * 2),
        Image.open(tmp_path / "turned.png"),
    )
    forms = [
        *(pixels, pixels / 255, pixels.astype(np.uint16) * 257, np.dstack([pixels] * 3), pixels[..., None]),
        *(torch.from_numpy(pixels)[None], Image.open(file).convert("RGB"), turned),
        *(dataset, pydicom.Dataset(bare)),
    ]
    expected = said(annotator.predict(file))
    assert said(annotator.predict(iter([file, *forms]))) == expected * (1 + len(forms))
    for form in forms:
        assert said(annotator.predict(form)) == expected
        assert torch.equal(annotator.inputs([form]), annotator.inputs([file]))
    assert (turned.size, dataset) == (pixels.shape, pydicom.dcmread(tmp_path / "a.dcm"))
    assert [str(one.image) for one in annotator.predict([file, pixels])] == [str(file), "<ndarray>"]


def test_a_folder_stands_for_its_images(tmp_path, annotator, file):
    (tmp_path / "deeper").mkdir()
    copies = [shutil.copy(file, tmp_path / name) for name in ("b.png", "deeper/a.png")]
    (tmp_path / "labels.csv").touch()
    assert [prediction.image for prediction in annotator.predict(tmp_path)] == copies


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        (np.zeros((3, 40, 40)), "as a list"),
        (np.zeros((8, 40)), "too few"),
        (np.full((40, 40), np.nan), "not numbers"),
        (pydicom.Dataset(), "no image"),
        (7, "no path, array"),
    ],
)
def test_what_is_no_radiograph_is_refused_with_its_reason(annotator, file, image, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        annotator.predict([file, image])
