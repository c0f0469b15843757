"""Synthetic archives of full-size DICOM files: the demo's drawings, scaled up to 12 bits with grain."""

import os
import shutil
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import uid

from irmanet.data.demo import draw_demo
from tests.data.readers.image_files import compressed

SYNTAXES = (uid.JPEG2000Lossless, uid.JPEGLSLossless, uid.JPEGLosslessSV1)
_GRAIN = 6  # Grey levels, with which the files compress to about 40%, as radiographs do.


def write_dicom_files(folder, count, shape=(2500, 2048), different=12):
    """Copies of a few different files, which take each lossless compression in turn."""
    folder.mkdir(parents=True)
    paths = [folder / f"{number:05}.dcm" for number in range(count)]
    with tempfile.TemporaryDirectory() as drawn:
        draw_demo(Path(drawn), 24, seed=0)
        for number, drawing in enumerate(sorted(Path(drawn).rglob("*.png"))[:different]):
            values = np.array(Image.open(drawing).convert("F").resize(shape[::-1])) * 15 + 100
            values += _GRAIN * np.random.default_rng(number).standard_normal(shape, np.float32)
            syntax, window = SYNTAXES[number % len(SYNTAXES)], {"WindowCenter": 2048, "WindowWidth": 4096}
            dataset = compressed(values.clip(0, 4095), syntax, 12, **window)
            dataset.save_as(paths[number], enforce_file_format=True)
    for source, path in zip(cycle(paths[:different]), paths[different:], strict=False):
        shutil.copy(source, path)


def forget(folder):
    """Have the system drop the files below a folder from its cache."""
    os.sync()
    for path in Path(folder).rglob("*.*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
