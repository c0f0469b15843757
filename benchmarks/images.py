"""Synthetic archives of any size: the demo's drawings, scaled, with fresh grain and a marker."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from irmanet.core.files import read_csv, write_csv
from irmanet.data.demo import draw_demo

_DRAWINGS = 240
_MARKERS = "0123456789abcdef"  # Each place of the marker stands for a technique, which makes 192 codes.
_TEST_SHARE = 1733 / 14_410


def write_archive(folder, count, side):
    """PNG files ``side`` pixels high and at least three quarters as wide. Returns their table."""
    with tempfile.TemporaryDirectory() as drawn:
        draw_demo(Path(drawn), _DRAWINGS, seed=0)
        listed = read_csv(Path(drawn, "labels.csv"))
        drawings = [(Image.open(Path(drawn, row["image"])).copy(), row["irma_code"]) for row in listed]

    def write(number):
        rng = np.random.default_rng(number)
        drawing, code = drawings[number % _DRAWINGS]
        width, marker = rng.integers(side * 3 // 4, side + 1), rng.integers(len(_MARKERS))
        pixels = np.asarray(drawing.resize((width, side))) // 8 * 7 + rng.integers(
            8, size=(side, width), dtype=np.uint8
        )
        # Coarse grain too, or all images of one drawing would be copies of it.
        mottle = Image.fromarray(rng.integers(25, size=(32, 32), dtype=np.uint8)).resize((width, side))
        pixels += np.asarray(mottle).clip(max=24)
        top, left = marker // 4 * side // 4, marker % 4 * width // 4
        pixels[top : top + side // 8, left : left + width // 8] = 255
        name = f"images/{number // 1000}/{number}.png"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name, compress_level=1)
        split = "test" if rng.random() < _TEST_SHARE else "train"
        return name, f"112{_MARKERS[marker]}{code[4:]}", rng.integers(57), split

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        rows = pool.map(write, range(count))
        write_csv(folder / "labels.csv", ("image", "irma_code", "05_class", "split"), rows)
    return folder / "labels.csv"
