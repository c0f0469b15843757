"""Synthetic test scores of any number of classes, without a model."""

import random
from itertools import product

import numpy as np
from PIL import Image
from scipy.special import expit, softmax

from irmanet.data.records import Record
from irmanet.evaluation.answers import Probabilities
from irmanet.evaluation.scores import ScoredImage, Scores
from irmanet.irma import AXES, Scheme

PATIENT, IRMA = "Mustermann", Scheme(name="irma")


def codes(count):
    anatomy = next(axis for axis in AXES if axis.name == "anatomy")
    parts = product(sorted(node.ljust(3, "0") for node in anatomy.terms), ("110", "120", "220", "230"))
    return sorted(random.Random(0).sample(sorted({f"1121-{view}-{part}-700" for part, view in parts}), count))


def picture_in(folder):
    path = folder / f"{PATIENT}.png"
    Image.fromarray(np.add.outer(np.arange(120), np.arange(90)).astype(np.uint8)).save(path)
    return path


def scores_of(pairs, folder, scheme=IRMA):
    path = picture_in(folder)
    images = [
        ScoredImage(Record(f"{PATIENT}-{at}", "", path, {}), truth, said, 0.3 + at % 70 / 100, None)
        for at, (truth, said) in enumerate(pairs)
    ]
    return Scores.of(scheme, images, None)


def answers(labels):
    """Nine images of each class, of which up to three are taken for others."""
    chance = random.Random(0)
    return [
        (truth, chance.choice(labels) if image < at % 4 else truth)
        for at, truth in enumerate(labels)
        for image in range(9)
    ]


def scored(folder, classes, images=200, multilabel=False, seed=0, skill=1.5):
    """A scheme, and the scores of noisy probabilities. A patient has up to three images."""
    chance, names = np.random.default_rng(seed), np.array([f"class {n:03}" for n in range(classes)])
    fixed = np.random.default_rng(0)
    if multilabel:
        scheme = Scheme(name="multilabel", columns=names.tolist())
        true, unknown = fixed.random((2, images, classes)) < np.reshape([0.3, 0.15], (2, 1, 1))
        values = expit(skill * (2 * true - 1) + 1.5 * chance.normal(size=true.shape))
        said = values > 0.5
    else:
        scheme = Scheme(name="column", column="part")
        true = np.eye(classes, dtype=bool)[fixed.integers(classes, size=images)]
        values = softmax(8 * (skill * true + chance.normal(size=true.shape)), axis=1)
        said, unknown = values == values.max(1, keepdims=True), np.zeros_like(true)
    probabilities = Probabilities(names.tolist())
    for start in range(0, images, 64):
        probabilities.append(values[start : start + 64])
    path = picture_in(folder)
    rows = [
        ScoredImage(
            Record(f"image-{at}", "", path, {}, patient=f"{PATIENT}-{at // 3}"),
            None if unknown[at].all() else "|".join(names[true[at] & ~unknown[at]]),
            "|".join(names[said[at]]),
            float(values[at].max()),
            None,
            frozenset(names[unknown[at]].tolist()),
        )
        for at in range(images)
    ]
    return scheme, Scores.of(scheme, rows, probabilities)
