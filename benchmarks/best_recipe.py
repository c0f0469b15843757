"""``experiment=best`` beside the last release's: CPU time to fit and to predict, in float32 on one thread."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.fine_tuning import cpu_seconds
from benchmarks.images import write_archive
from benchmarks.measuring import IRMANET, compare
from irmanet.data.irma_files import read_irma

ROOT, RELEASE = Path(__file__).parents[1], "4c81880"
_PREDICTED = 100


def best(irma):
    """Each commit trains its own model from a cold cache. An image's time leaves out the command's start."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "-o", folder / "old.tar"], check=True)
        shutil.unpack_archive(folder / "old.tar", folder / "old")
        if irma:
            data = ("data=irma", f"data.root={irma.resolve()}")
            images = [record.path for record in read_irma(irma.resolve()) if record.split == "test"]
        else:
            data = (
                "data=table",
                f"data.file={write_archive(folder / 'drawn', 200, 512)}",
                "scheme=anatomical",
            )
            images = sorted(folder.glob("drawn/**/*.png"))
        fits, predictions = [], []
        for commit, source in (("now", ROOT), (RELEASE, folder / "old")):
            command = ("env", f"PYTHONPATH={source / 'src'}", "IRMANET_PRECISION=32-true", *IRMANET)
            places = (f"output_root={commit}", f"hydra.run.dir={commit}/run")
            fits.append(cpu_seconds(folder, *command, "train", "experiment=best", *data, *places))
            one, many = (
                cpu_seconds(folder, *command, "predict", f"{commit}/run", *images[:count])
                for count in (1, 1 + _PREDICTED)
            )
            predictions.append((many - one) / _PREDICTED)
            print(f"{commit}: fits in {fits[-1]:.0f} s", flush=True)
    compare(f"Fitting experiment=best on {irma or 'synthetic images'}", *fits, f"commit {RELEASE}", "s")
    compare("Predicting an image with it", *predictions, f"commit {RELEASE}")
