"""UNIFESP's and FracAtlas's images, with the body region that an IRMA code should give each."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from irmanet.data.label_table import read_label_table

HALVES = ("tuning", "reported")
# UNIFESP's parts by the first digit of IRMA's anatomical axis. Clavicles, hips and "others" fit no one digit.
_PARTS = {
    "2": (17, 18),
    "3": (2, 13, 20),
    "4": (5, 7, 8, 9, 16, 21),
    "5": (3,),
    "7": (0,),
    "8": (15,),
    "9": (1, 6, 11, 12, 19),
}
_IMAGES_A_PART = 20


@dataclass(frozen=True)
class Case:
    path: Path
    part: str
    region: str


def unifesp_records(data):
    return read_label_table(data / "unifesp" / "train_df.csv", image="image_path", look_up=True)


def fracatlas_records(data):
    return read_label_table(data / "fracatlas" / "labels.csv")


def unifesp(data, half):
    """Of half of the patients, the first images of each part that have only that label."""
    regions, taken = {str(part): region for region, parts in _PARTS.items() for part in parts}, Counter()
    for record in unifesp_records(data):
        if (part := record.labels["target"]) in regions and half_of(record) == half:
            taken[part] += 1
            if taken[part] <= _IMAGES_A_PART:
                yield Case(record.path, part, regions[part])


def fracatlas(data, half):
    regions = {"hand": "4", "leg": "9"}
    for record in fracatlas_records(data):
        if (part := record.labels["part"]) in regions and half_of(record) == half:
            yield Case(record.path, part, regions[part])


# Each hospital's records, and its cases.
HOSPITALS = {"UNIFESP": (unifesp_records, unifesp), "FracAtlas": (fracatlas_records, fracatlas)}


def half_of(record):
    """The half that a record is in, by its patient or else by its file."""
    return HALVES[hashlib.sha256((record.patient or record.path.name).encode()).digest()[0] % 2]


def is_right(predictions, cases):
    return [one.label.split("-")[2][0] == case.region for one, case in zip(predictions, cases, strict=True)]


def accuracy_by_part(predictions, cases):
    by_part = defaultdict(list)
    for case, right in zip(cases, is_right(predictions, cases), strict=True):
        by_part[case.part].append(right)
    return {part: fmean(right) for part, right in by_part.items()}
