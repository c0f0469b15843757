"""The forest, at the size that the docs state."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measuring import peak_megabytes
from irmanet.core.tensor_files import write_tensors
from irmanet.methods.forest import trees_at_once
from irmanet.models.forest import Forest, grow


def forest():
    # Random labels are the worst case: no tree can generalise, so each has nearly a leaf for every row.
    rng = np.random.default_rng(0)
    embeddings, targets = (
        rng.integers(8, size=(12_677, 100)).astype(np.float32),
        rng.integers(193, size=12_677),
    )
    step = trees_at_once(len(embeddings), 193)
    groves = [grow(embeddings, targets, min(step, 1000 - first), first) for first in range(0, 1000, step)]
    with tempfile.TemporaryDirectory() as folder:
        write_tensors(Path(folder, "forest"), Forest.of(groves, 193).state_dict())
        size = Path(folder, "forest").stat().st_size / 1e6
    print(f"Forest, 12,677 rows of 193 classes: {size:.0f} MB saved, {peak_megabytes():.0f} MB of memory")
