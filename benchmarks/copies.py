"""How many altered copies of real radiographs are found, and what finding copies costs.

The argument is a folder with irma-sample/, unifesp/, fracatlas/ and knees/.
"""

import io
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from irmanet.data.copies import copy_groups, find_copies, perceptual_hash
from irmanet.data.detail import SIDE, detail_map, unpack
from irmanet.data.readers.images import read_working_copy
from irmanet.data.records import Signature

SETS, PLANTED = ("irma-sample", "unifesp", "fracatlas", "knees"), 200


def rotated(image, rng, most=15, **options):
    return image.rotate(rng.uniform(2, most) * rng.choice([-1, 1]), Image.Resampling.BILINEAR, **options)


def cropped(image, sides, share):
    left, top, right, bottom = (share * sides * (2 * image.size)).round()
    return image.crop((left, top, image.width - right, image.height - bottom))


def windowed(image, low, high):
    return image.point(lambda grey: np.clip(round((grey - low) * 255 / max(high - low, 1)), 0, 255))


def inverted(image):
    return image.point(lambda grey: 255 - grey)


ALTERATIONS = {
    "Half the size": lambda image, _: image.reduce(2),
    "Quarter turns, mirrored or both": lambda image, rng: image.transpose(int(rng.integers(7))),
    "Inverted": lambda image, _: inverted(image),
    "Rotated by up to 15°": rotated,
    "Rotated by up to 45°, white corners": lambda image, rng: rotated(image, rng, 45, fillcolor=255),
    "Stretched to a square, then rotated": lambda image, rng: rotated(image.resize((416, 416)), rng),
    "Rotated on a larger canvas": lambda image, rng: rotated(image, rng, expand=True),
    "Cropped by 2% on some sides": lambda image, rng: cropped(
        image, rng.integers(1, 16) >> np.arange(4) & 1, 0.02
    ),
    "Cropped by up to 5% on each side": lambda image, rng: cropped(image, rng.random(4), 0.05),
    "Window of the central 80% of pixels": lambda image, _: windowed(image, *np.percentile(image, [10, 90])),
    "Window of grey levels 64 to 192": lambda image, _: windowed(image, 64, 192),
    "Mirrored, rotated, cropped, windowed and inverted": lambda image, rng: inverted(
        windowed(cropped(rotated(image.transpose(0), rng), np.ones(4), 0.02), 25, 230)
    ),
}


def signature(image):
    pixels = np.asarray(image)
    return Signature(None, perceptual_hash(pixels), detail_map(pixels))


def copy_of(pixels, alter, rng):
    alter(Image.fromarray(pixels), rng).save(buffer := io.BytesIO(), "JPEG", quality=75)
    return signature(Image.open(buffer))


def found(images, sources, links):
    """How many of the last images, which are copies of ``sources``, are linked to them."""
    groups = {at: group[0] for group in copy_groups(links) for at in group}
    planted = enumerate(sources, start=len(images) - len(sources))
    return sum(groups.get(at, at) == groups.get(source) for at, source in planted)


def lookalikes(originals, count, rng):
    """Synthetic images, each with a real image's coarse shapes and a random texture and hash."""
    for at in range(count):
        shapes = gaussian_filter(unpack([originals[at % len(originals)]])[0], 1.5)
        noise = gaussian_filter(rng.normal(size=(SIDE, SIDE)), 0.8)
        pixels = (
            (128 + 20 * (1.5 * shapes / shapes.std() + noise / noise.std())).clip(0, 255).astype(np.uint8)
        )
        yield Signature(None, rng.bytes(128), detail_map(pixels))


def main(root):
    rng, paths, held_out = np.random.default_rng(1), [], []
    for name in SETS:
        files = sorted(path for path in (root / name).rglob("*") if path.suffix in (".png", ".jpg"))
        tuning = [path for path in files if "_test" not in str(path.relative_to(root))]
        # The thresholds were chosen on every other pair of these files.
        chosen_on = {path for at, path in enumerate(tuning) if at // 2 % 2 == 0}
        held_out.append([at for at, path in enumerate(files, len(paths)) if path not in chosen_on])
        paths += files
    pixels = [read_working_copy(path) for path in paths]
    images = [signature(image) for image in pixels]
    print("Copies among the images as they are:")
    for link in find_copies(images):
        print(f"  {paths[link.one].name} and {paths[link.other].name}: {link.agreement:.2f}")
    sources = [
        at for part in held_out for at in rng.choice(part, PLANTED // len(SETS), replace=False).tolist()
    ]
    for name, alter in ALTERATIONS.items():
        copies = [copy_of(pixels[at], alter, rng) for at in sources]
        links = find_copies([*images, *copies], known=len(images))
        by_hash = found([*images, *copies], sources, [link for link in links if link.in_place])
        print(
            f"{name}: {found([*images, *copies], sources, links)} of {PLANTED}, {by_hash} by the hash alone"
        )
    others = [image.detail for at, image in enumerate(images) if image.detail and at not in sources]
    synthetic = list(lookalikes(others, 150_000, rng))
    for count in (15_000, 150_000):  # The copies are those of the last and hardest kind.
        archive = [*images, *synthetic[: count - len(images) - PLANTED], *copies]
        began = time.process_time()
        links = find_copies(archive)
        seconds = time.process_time() - began
        false = sum(len(images) <= max(link[:2]) < count - PLANTED for link in links)
        print(
            f"{count:,} images: {seconds:.0f} s, {found(archive, sources, links)} found, {false} false links"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
