import random
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from irmanet.core.files import read_csv, read_json
from irmanet.data.records import Record
from irmanet.data.splits import SplitSettings, make_splits
from irmanet.irma import Scheme
from irmanet.launch.hydra.composing import compose_launch
from irmanet.models.retrieval import Index
from tests.harness import AUTOENCODER

COLUMN = Scheme(name="column", column="y")
LISTED = Scheme(name="multilabel", column="y")


def settings(**changes):
    return SplitSettings(**{"validation": 0.1, "test": 0.2, "folds": 1, "refit": False, "seed": 0, **changes})


def records_of(patients):
    rows = [(f"p{number}", label) for number, labels in enumerate(patients) for label in labels]
    return [
        Record(str(at), "", Path(), {"y": label} if label else {}, patient=patient)
        for at, (patient, label) in enumerate(rows)
    ]


def uneven_patients(seed, count=60, classes=("a", "b", "c", "d")):
    """Sizes from 1 to about 60, and each patient mostly of one class."""
    rng = np.random.default_rng(seed)
    sizes = np.minimum(np.ceil(rng.lognormal(1.3, 1.1, count)), 60).astype(int)
    mixes = rng.dirichlet(np.linspace(0.6, 0.15, len(classes)), count)
    return [rng.choice(classes, size, p=mix).tolist() for size, mix in zip(sizes, mixes, strict=True)]


def patients_that_allow_balance(seed, classes):
    """Ten equal blocks of 60 images, each cut into patients of up to 25, who have mostly one class."""
    rng, patients = np.random.default_rng(seed), []
    for _ in range(10):
        block = np.concatenate([[classes[at]] * (30, 15, 9, 6)[at] for at in rng.permutation(4)])
        cuts = np.cumsum(np.minimum(np.ceil(rng.lognormal(1.5, 1, 60)), 25).astype(int))
        patients += [images.tolist() for images in np.split(block, cuts[cuts < 60])]
    return patients


def worst_gap(records, scheme, parts):
    labels = [scheme.label_set(record.labels) for record in records]

    def share(label, part):
        return np.mean([label in labels[at].positive for at in part if labels[at]])

    names = {label for row in labels if row for label in row.positive}
    return max(abs(share(name, part) - share(name, range(len(records)))) for name in names for part in parts)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("folds", [1, 4])
@pytest.mark.parametrize(("scheme", "classes"), [(COLUMN, "abcd"), (LISTED, ("a", "a|b", "c", "b|c|d"))])
def test_every_split_has_each_labels_share_within_five_points(seed, folds, scheme, classes):
    records = records_of(patients := patients_that_allow_balance(seed, classes))
    for split in make_splits(records, settings(folds=folds, seed=seed), scheme):
        parts = split.parts
        assert worst_gap(records, scheme, parts) <= 0.05
        assert len(split.test) / len(records) == pytest.approx(0.2, abs=0.05)
        assert sorted(np.concatenate(parts)) == list(range(len(records)))
        assert sum(len({records[at].patient for at in part}) for part in parts) == len(patients)


@pytest.mark.parametrize("seed", range(10))
def test_patients_larger_than_a_split_do_not_tilt_it(seed):
    records = records_of(uneven_patients(seed))
    (split,) = make_splits(records, settings(seed=seed), COLUMN)
    assert worst_gap(records, COLUMN, split.parts) <= 0.05


def test_the_seed_has_a_say_and_the_order_of_rows_has_none():
    records = records_of(uneven_patients(0))

    def tested(rows, seed):
        return {rows[at].id for at in make_splits(rows, settings(seed=seed), COLUMN)[0].test}

    assert (
        tested(records, 0) == tested(random.Random(0).sample(records, len(records)), 0) != tested(records, 1)
    )


def test_only_labelled_rows_count():
    records = records_of([["a"]] * 70 + [["b"]] * 30 + [[None]] * 400)
    (split,) = make_splits(records, settings(), COLUMN)
    assert sorted(records[at].labels["y"] for at in split.test) == ["a"] * 14 + ["b"] * 6


@pytest.mark.parametrize("folds", [1, 3])
@pytest.mark.parametrize("rare", [5, 150])
def test_rare_classes_stay_in_training(folds, rare):
    patients = [["a"]] * 40 + [[f"rare {number}"] for number in range(rare) for _ in range(1 + number % 2)]
    records = records_of(patients)
    for split in make_splits(records, settings(folds=folds, test=0.4, validation=0.4), COLUMN):
        assert len({records[at].labels["y"] for at in split.train}) == rare + 1


def test_codes_are_balanced_whatever_is_learnt():
    rows = [{"irma_code": "abc"[at % 3], "y": "xy"[at % 7 > 1]} for at in range(90)]
    records = [Record(str(at), "", Path(), row) for at, row in enumerate(rows)]
    one, other = (make_splits(records, settings(), scheme)[0] for scheme in (None, COLUMN))
    assert (one.test.tolist(), one.val.tolist()) == (other.test.tolist(), other.val.tolist())


@pytest.mark.parametrize("folds", [1, 3])
def test_fractions_of_the_training_patients_are_nested(folds):
    records = records_of(uneven_patients(1, count=100))
    splits = [make_splits(records, settings(train_fraction=f, folds=folds), COLUMN)[0] for f in (0.2, 0.5, 1)]
    for less, more in pairwise(splits):
        assert set(less.train) < set(more.train)
        assert (less.val.tolist(), less.test.tolist()) == (more.val.tolist(), more.test.tolist())
    half, whole = (len({records[at].patient for at in split.train}) for split in splits[1:])
    assert half / whole == pytest.approx(0.5, abs=0.1)


def test_a_sweep_over_columns_shares_the_first_ones_split_and_keeps_its_fingerprints():
    data = ["data=table", "data.file=t.csv", "scheme=column"]
    first, second = (job.config for job in compose_launch([*data, "scheme.column=y,z"], True).jobs)
    assert first.split == second.split == settings(balance_on=COLUMN)
    assert (
        second.fingerprint() == compose_launch([*data, "scheme.column=z"], False).jobs[0].config.fingerprint()
    )
    records = records_of(uneven_patients(0))
    alone, swept = make_splits(records, settings(), COLUMN), make_splits(records, second.split, second.scheme)
    assert alone[0].test.tolist() == swept[0].test.tolist()


def test_runs_without_test_images_are_reported_and_combined(irmanet, work):
    changes = ["split.test=0", "split.train_fraction=0.8", "split.validation=0.3", "seed=0,1"]
    ended = irmanet("train", "-m", *AUTOENCODER, "trainer.max_epochs=1", *changes, "hydra.sweep.dir=sweep")
    runs = sorted(file.parent for file in work.glob("sweep/*/metrics.json"))
    parts = {row["image_id"]: row["split"] for row in read_csv(runs[0] / "split.csv")}
    assert set(parts.values()) == {"train", "val", "unused"}
    assert {entry.id for entry in Index.load(runs[0] / "index").entries} == {
        name for name, part in parts.items() if part != "unused"
    }
    assert "nan" not in ended.out
    irmanet("ensemble", *runs, "--out", "both")
    metrics = read_json(work / "both/metrics.json")
    assert "val/accuracy" in metrics
    assert not [name for name in metrics if name.startswith("test/")]
    irmanet("report", "sweep", "both", "--out", "report.html")
