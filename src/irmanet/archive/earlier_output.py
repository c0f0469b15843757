"""Which images an earlier output of ``predict`` holds results for."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from irmanet.files import unguarded


def predicted_images(out: Path) -> Iterator[str]:
    """Yield the images' names from a table or a file of embeddings that ``predict`` wrote, if it exists."""
    if not (out.exists() and out.stat().st_size):
        return
    if out.suffix.lower() == ".npz":
        with np.load(out) as arrays:
            yield from map(str, arrays["images"])
        return
    with out.open(encoding="utf-8", newline="") as file:
        yield from (unguarded(row["image"]) for row in csv.DictReader(file) if not row["error"])
