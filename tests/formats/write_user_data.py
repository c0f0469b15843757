"""Write stopped runs on synthetic tables and folders that the release of format 2 read wrongly.

With that release on ``PYTHONPATH``, from the repository: ``python -m tests.formats.write_user_data``.
"""

import os
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
from PIL import Image

from tests.formats.write_fixtures import AUTOENCODER, TUNING, prune, stop, write_endings

ARCHIVE = Path(__file__).resolve().with_name("format-2-user-data")
IMAGES = 30
TINY = ("features.size=8", "model.hidden=[4]")
DATA = {
    "parts": ("data=table", "data.file=parts.csv", "scheme=column", "scheme.column=part"),
    "findings": ("data=table", "data.file=findings.csv", "scheme=multilabel", "scheme.column=choice"),
    "classes": ("data=folder", "data.root=classes"),
    "patients": ("data=folder", "data.root=patients"),
}


def save(pixels, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name)


def write_data():
    random = np.random.default_rng(0)
    parts, findings = ["image,part,UHID,note"], ["image,choice"]
    for n in range(IMAGES):
        pixels = random.integers(0, 256, (16, 16), np.uint8)
        save(pixels, f"other/film{n}.png")
        # Windows-1250, a folder that is missing, patients in a column on no list, and two stray quotes.
        note = {3: '"old film', 6: 'ruler, 5"'}.get(n, "x")
        parts.append(f"img/film{n}.png,{('ręka', 'łokieć')[n % 2]},H{70000 + n // 3},{note}")
        choice = ("cast", '"{""choices"": [""cast"", ""screw""]}"', "screw", "")[n % 4]
        findings.append(f"other/film{n}.png,{choice}")
        # Masks, patients in the files' names, and a class that was taken for a run.
        name = f"classes/{('hand', 'knee', 'foot')[n % 3]}/person{n // 5}_{n}"
        save(pixels, f"{name}.png")
        save(pixels // 128 * 255, f"{name}_mask.png")
        save(pixels, f"patients/patient{n // 10}/image{n}.png")
    Path("classes/foot/metrics.json").write_text("{}")
    Path("parts.csv").write_text("\n".join(parts), encoding="cp1250")
    Path("findings.csv").write_text("\n".join(findings))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="irmanet-") as folder, chdir(folder):
        os.environ["XDG_STATE_HOME"] = f"{folder}/state"
        write_data()
        for name, data in DATA.items():
            no_patients = ["data.patient=none"] if name == "patients" else []
            stop(
                "train",
                *data,
                *no_patients,
                *AUTOENCODER,
                *TINY,
                f"hydra.run.dir=outputs/stopped/{name}",
                at=3,
            )
        stop("train", *DATA["parts"], *TUNING, "hydra.sweep.dir=outputs/stopped/tuning", at=3)
        write_endings(*DATA, "tuning")
        prune(*Path().rglob("previous.ckpt"), *Path().rglob("*.html"))
        shutil.rmtree("state", ignore_errors=True)
        shutil.make_archive(str(ARCHIVE), "xztar")
