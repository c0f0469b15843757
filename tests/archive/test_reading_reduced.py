"""A model reads as it was trained to, and nothing that identifies an image depends on that."""

import shutil
from contextlib import chdir

import numpy as np
import pytest
from PIL import Image

from irmanet import Annotator
from irmanet.core.files import read_csv, read_json, write_csv
from irmanet.data.dataset import read_source
from irmanet.data.readers.images import read_working_copy
from irmanet.data.sources import TableSource
from irmanet.irma import Scheme
from irmanet.models.annotator.ensemble import Ensemble
from irmanet.models.retrieval import Index
from irmanet.runs.folder import Run, runs_in
from irmanet.runs.layout import File
from irmanet.runs.run_data import recall
from tests.harness import DISCRIMINANT


@pytest.fixture(scope="module")
def table(tmp_path_factory, demo_table):
    """The demo as long JPEG files. The first image is there as a PNG of the same pixels too."""
    folder, rows = tmp_path_factory.mktemp("jpeg"), []
    for number, row in enumerate(read_csv(demo_table)):
        Image.open(demo_table.parent / row["image"]).resize((90, 1100)).save(folder / f"{number}.jpg")
        rows.append((f"{number}.jpg", row["irma_code"]))
    Image.open(folder / "0.jpg").save(folder / "copy.png")
    write_csv(folder / "labels.csv", ("image", "irma_code"), [*rows, ("copy.png", rows[0][1])])
    return folder / "labels.csv"


@pytest.fixture(scope="module")
def runs(irmanet, table, empty_store):
    (table.parent / "outputs").mkdir()
    shutil.copy(empty_store, table.parent / "outputs")
    with chdir(table.parent):
        data = ("data=table", "data.file=labels.csv", *DISCRIMINANT[1:], "hydra.sweep.dir=sweep")
        irmanet("train", "-m", *data, "read_reduced=false,true")
    return {way: table.parent / "sweep" / f"read_reduced={way}" for way in (False, True)}


def test_copies_and_hashes_do_not_depend_on_it(table, runs):
    source, cache = TableSource(name="table", file=table), table.parent / "outputs/cache"
    full, reduced = (read_source(source, cache, reduced=way) for way in (False, True))
    assert full.content == reduced.content != reduced.as_read
    assert [r.perceptual_hash for r in full.records] == [r.perceptual_hash for r in reduced.records]
    assert reduced.records[0].content == reduced.records[-1].content
    for name in ("splits.csv", "split.csv"):
        assert (runs[False] / name).read_bytes() == (runs[True] / name).read_bytes()


@pytest.mark.parametrize("reduced", [False, True])
def test_a_saved_model_reads_as_its_run_did(runs, reduced):
    model, index = Annotator.load(runs[reduced]), Index.load(runs[reduced] / "index")
    path = index.entries[1].path
    copies = [read_working_copy(path, way) for way in (reduced, not reduced)]
    of_file, same, other = model.predict([path, *copies])
    assert np.array_equal(of_file.embedding, same.embedding)
    errors = [np.abs(one.embedding - index.embeddings[1].numpy()).max() for one in (of_file, other)]
    assert errors[0] < errors[1] / 10


def test_each_member_of_an_ensemble_reads_in_its_own_way(table, runs, tmp_path):
    members, image = [Annotator.load(runs[way]) for way in (True, False)], table.parent / "3.jpg"
    Annotator.of_ensemble(Ensemble(members, "mean")).save(tmp_path / "model")
    expected = np.concatenate([member.inputs(image).flatten(1) for member in members], axis=1)
    assert np.array_equal(Annotator.load(tmp_path).inputs(image), expected)


def test_a_lossless_copy_in_a_files_place_is_named_on_resuming(table, runs, tmp_path):
    folder, cache = Run(runs[True]), table.parent / "outputs/cache"
    moved = shutil.copytree(
        table.parent, tmp_path / "data", ignore=shutil.ignore_patterns("outputs", "sweep")
    )
    Image.open(moved / "3.jpg").save(moved / "3.jpg", "PNG")
    dataset = read_source(TableSource(name="table", file=moved / "labels.csv"), cache, reduced=True)
    stored = read_json(folder.path / File.FINGERPRINTS)["images"]
    assert recall(folder, stored, dataset, Scheme(name="irma")).read_differently == ["3.jpg"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "sweeper", [(), ("-m", "hydra/sweeper=optuna", "model.grid=1,2", "hydra.sweeper.n_trials=1")]
)
def test_a_folder_that_reads_in_full_goes_on_so(work, irmanet, sweeper):
    command = ("train", *DISCRIMINANT, *sweeper, f"hydra.{'sweep' if sweeper else 'run'}.dir=home")
    irmanet(*command, "read_reduced=false")
    irmanet(*command)
    assert [run.stored_config["read_reduced"] for run in runs_in(work / "home")] == [False]
    assert "read_reduced" in irmanet(*command, "read_reduced=true", expect=1).err
