"""Reading and splitting a publisher's table of the size of the large chest sets. Its files are empty."""

import tempfile
import time
from pathlib import Path

import numpy as np

from irmanet.data.dataset import DataSet
from irmanet.data.splits import SplitSettings
from irmanet.launch.hydra.data_overrides import data_at
from irmanet.launch.hydra.overrides import packaged

ROWS, LABELS = 100_000, [f"Finding{number}" for number in range(14)]


def table():
    rng = np.random.default_rng(0)
    marks = rng.choice(["1.0", "0.0", "-1.0", ""], (ROWS, len(LABELS)), p=[0.15, 0.45, 0.05, 0.35])
    with tempfile.TemporaryDirectory() as home:
        lines = [",".join(["dicom_id", "subject_id", *LABELS])]
        for row, patient in enumerate(rng.integers(30_000, size=ROWS)):
            (folder := Path(home, f"files/p{patient % 10}/p{patient}")).mkdir(parents=True, exist_ok=True)
            (folder / f"{row:08x}-a.jpg").touch()
            lines.append(",".join([f"{row:08x}-a", str(patient), *marks[row]]))
        (file := Path(home, "labels.csv")).write_text("\n".join(lines))

        began = _clocks()
        source, scheme = data_at(file, ["data.image=dicom_id", f"scheme.columns=[{','.join(LABELS)}]"])
        dataset = DataSet(source.listed())
        dataset.require_learnable_labels(scheme)
        print(f"Resolving {ROWS:,} rows with {len(LABELS)} labels: {_since(began)}", flush=True)
        assert all(record.path.is_file() for record in dataset.records)
    for folds in (1, 5):
        began = _clocks()
        dataset.splits(SplitSettings(**packaged("split") | {"folds": folds}), scheme)
        print(f"Splitting them, split.folds={folds}: {_since(began)}", flush=True)


def _clocks():
    return np.array([time.perf_counter(), time.process_time()])


def _since(began):
    return "{:.1f} s, of which {:.1f} s on the CPU".format(*_clocks() - began)
