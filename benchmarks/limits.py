"""Searching, the forest and predicting, at the sizes that the docs state."""

import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.measuring import in_new_process, irmanet, peak_megabytes, seconds
from irmanet.methods.forest import trees_at_once
from irmanet.models.forest import Forest, grow
from irmanet.retrieval import Entry, Index, Ranking
from irmanet.tensor_files import write_tensors
from tests.harness import NETWORK


def search():
    count, classes = 150_000, 193
    entries = [Entry("", "", None, None, None)] * count
    for width in (2048, 8192):
        embeddings, numbers = torch.rand(count, width), torch.randint(classes, (count,))
        queries, probabilities = torch.rand(32, width), torch.randn(32, classes).softmax(1)
        for top_classes in (5, None):
            ranking = Ranking(top_classes=top_classes, weighted=True, distance="cosine")
            search = Index(entries, embeddings, numbers, ranking, "").search
            alone = seconds(partial(search, queries[:1], probabilities[:1], 5))
            together = seconds(partial(search, queries, probabilities, 5), 2) / 32
            case = f"{count:,} x {width}, top_classes={top_classes}"
            print(f"Search, {case}: {alone * 1000:.0f} ms alone, {together * 1000:.0f} ms each of 32")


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


def predict():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for number in range(20_000):
            Path(f"files/{number // 2000}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(64, 48), dtype=np.uint8)).save(
                f"files/{number // 2000}/{number}.png"
            )
        irmanet("train", *NETWORK, "input=padded", "hydra.run.dir=run")
        for count, files in ((2000, "files/0"), (20_000, "files")):
            print(f"Predict, {count:,} files: {in_new_process(_predict, files):.0f} MB of memory")


def _predict(files):
    irmanet("predict", "run", files, "--out", "out.csv")
    return peak_megabytes()
