"""``--like`` where the data is not what the run had."""

import shutil

import pytest

from irmanet.core.files import read_csv, write_csv
from irmanet.launch.hydra.composing import compose_launch
from irmanet.launch.like import Like
from irmanet.launch.preflight import Preflight
from irmanet.runs.folder import Run
from tests.harness import AUTOENCODER

SOURCES = {
    "table": ["data=table", "data.file=t.csv", "data.patient=MRN", "data.root=pictures"],
    "folder": ["data=folder", "data.root=classes", "data.exclude=[old]"],
    "demo": ["data=demo"],
}


@pytest.mark.parametrize(("before", "now"), [("table", "folder"), ("folder", "table"), ("table", "demo")])
def test_another_kind_of_data_takes_nothing_from_the_runs_data(tmp_path, before, now):
    (job,), (fresh,) = (compose_launch([*SOURCES[name], "seed=7"], False).jobs for name in (before, now))
    like = Like(tmp_path, job.config.as_dict(), job.choices)
    (new,) = compose_launch(SOURCES[now], False, like=like).jobs
    assert (new.config.data, new.config.seed) == (fresh.config.data, 7)


def test_changed_data_is_named(irmanet, archive, work, capsys):
    data = ("data=table", f"data.file={archive}")
    irmanet("train", *AUTOENCODER[1:], "trainer.max_epochs=1", *data, "hydra.run.dir=first")
    first = Run(work / "first")
    Preflight().log_changes_since(first, first.config.changed({"seed": 1}))
    assert "has changed" not in capsys.readouterr().err
    gone, relabelled, replaced, *rows = read_csv(archive)
    relabelled["irma_code"] = replaced["irma_code"]
    shutil.copy(archive.parent / gone["image"], archive.parent / replaced["image"])
    write_csv(archive, list(gone), [row.values() for row in (relabelled, replaced, *rows)])
    logged = irmanet("train", "--like", "first", "seed=2").err
    assert f"removed: {gone['image']}; changed: {relabelled['image']}, {replaced['image']})" in logged
