"""Synthetic test scores of any number of classes, without a model."""

import random
from itertools import product

import numpy as np
from PIL import Image

from irmanet.data.records import Record
from irmanet.irma import AXES
from irmanet.scoring.scores import ScoredImage, Scores

PATIENT = "Mustermann"


def codes(count):
    anatomy = next(axis for axis in AXES if axis.name == "anatomy")
    parts = product(sorted(node.ljust(3, "0") for node in anatomy.terms), ("110", "120", "220", "230"))
    return sorted(random.Random(0).sample(sorted({f"1121-{view}-{part}-700" for part, view in parts}), count))


def scores_of(pairs, folder):
    path = folder / f"{PATIENT}.png"
    Image.fromarray(np.add.outer(np.arange(120), np.arange(90)).astype(np.uint8)).save(path)
    images = [
        ScoredImage(Record(f"{PATIENT}-{at}", "", path, {}), truth, said, 0.3 + at % 70 / 100, None)
        for at, (truth, said) in enumerate(pairs)
    ]
    return Scores(images, {})


def answers(labels):
    """Nine images of each class, of which up to three are taken for others."""
    chance = random.Random(0)
    return [
        (truth, chance.choice(labels) if image < at % 4 else truth)
        for at, truth in enumerate(labels)
        for image in range(9)
    ]
