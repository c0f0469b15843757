"""Synthetic oblong images whose class is one small mark, anywhere among larger shapes and grain."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from irmanet.core.files import write_csv

KINDS = ("cross", "ring")
MARK_SHARE = 1 / 16  # Of the longer side.


def marked_image(random, kind, side):
    """The pixels, and the rows and columns of the mark."""
    shape = tuple(random.permutation([side, int(side * random.uniform(0.45, 0.75))]))
    blobs = gaussian_filter(random.normal(size=shape), side / 12)
    pixels = 0.3 + 0.06 * blobs / blobs.std() + 0.15 * gaussian_filter(1.0 * (blobs > 0), 1)
    width = round(side * MARK_SHARE)
    box = tuple(slice(at, at + width) for at in (random.integers(2, own - width - 2) for own in shape))
    y, x = np.abs(np.mgrid[:width, :width] + 0.5 - width / 2) / (width / 2)
    strokes = {"cross": np.minimum(y, x) < 0.3, "ring": abs(np.hypot(y, x) - 0.8) < 0.22}
    pixels[box][strokes[kind]] = 0.9
    pixels += random.normal(0, 0.02, shape)
    return (pixels.clip(0, 1) * 255).astype(np.uint8), box


def marked_images(seed, count, side):
    random = np.random.default_rng(seed)
    kinds = [KINDS[number % len(KINDS)] for number in range(count)]
    return [(kind, *marked_image(random, kind, side)) for kind in kinds]


def write_marked_table(folder, seed, count, side):
    """Returns the overrides that train on it."""
    folder.mkdir(parents=True)
    images = marked_images(seed, count, side)
    for number, (_, pixels, _) in enumerate(images):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    rows = [(f"{number}.png", kind) for number, (kind, _, _) in enumerate(images)]
    write_csv(folder / "labels.csv", ("image", "mark"), rows)
    return "data=table", f"data.file={folder / 'labels.csv'}", "scheme=column", "scheme.column=mark"


def peak_is_on(heat, box):
    peak = np.unravel_index(heat.argmax(), heat.shape)
    return all(span.start <= at < span.stop for at, span in zip(peak, box, strict=True))
