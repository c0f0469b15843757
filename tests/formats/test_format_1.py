"""What the release of format 1 stored, moved to another folder. ``write_fixtures.py`` made it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from irmanet import Annotator
from irmanet.core.files import read_csv, write_csv
from irmanet.core.fingerprints import fingerprint
from irmanet.launch.hydra.composing import compose_launch
from irmanet.models.retrieval import Index
from irmanet.models.retrieval.storage import staleness
from irmanet.runs.folder import Run
from irmanet.runs.run_data import DataReader
from tests.formats.comparing import assert_ends_as_it_would_have, assert_same_rows
from tests.formats.write_fixtures import AUTOENCODER, DEMO, NETWORK
from tests.harness import metrics_of, state_of

FIXTURES = "format-1.tar.xz"
MODELS = ("network", "autoencoder", "forest", "discriminant", "ensemble")
TABLE = ("resume", "outputs/stopped/table", "data.file=archive/labels.csv")


@pytest.mark.parametrize("model", MODELS)
def test_a_model_predicts_as_it_did_and_searches_its_index(irmanet, images, model):
    irmanet("predict", f"outputs/runs/{model}", *images[:16], "--out", "now.csv")
    assert_same_rows("now.csv", f"expected/{model}.csv", same=("prediction", "flag"))
    irmanet("search", f"outputs/runs/{model}", images[12], "--out", "found.csv")
    best = read_csv(Path(f"outputs/runs/{model}/matches.csv"))[0]
    assert read_csv(Path("found.csv"))[0]["match"].endswith(best["match_id"])


def test_an_index_finds_what_it_did_and_can_be_added_to(irmanet, images):
    irmanet("search", "outputs/runs/network", *images[12:20], "--index", "index", "--out", "now.csv")
    assert_same_rows("now.csv", "expected/found.csv", same=("rank", "match", "label"), near="distance")
    assert "holds 17" in irmanet("index", "outputs/runs/network", images[30], "--out", "index").out


def test_a_runs_index_notices_changed_files_but_not_new_readings(images):
    entries = Index.load(Path("outputs/runs/network/index")).entries
    same, changed, cut, deep = (e._replace(path=str(images[0].parents[1] / e.id)) for e in entries[:4])
    shutil.copy(same.path, changed.path)
    Path(cut.path).write_bytes(Path(cut.path).read_bytes()[:20])
    Image.fromarray(np.asarray(Image.open(deep.path)).astype(np.uint16) * 9).save(deep.path)
    assert list(map(staleness, (same, changed, cut, deep))) == ["in place", "changed", "changed", "in place"]


def test_finished_runs_are_reported_evaluated_and_combined_without_being_changed(irmanet, images):
    before = {path: path.read_bytes() for path in Path("outputs/runs").rglob("[!.]*") if path.is_file()}
    irmanet("report", "outputs/runs", "outputs/stopped", "--out", "cells.csv")
    means = {float(row["mean"]) for row in read_csv(Path("cells.csv")) if row["mean"]}
    assert means >= {metrics_of(Path("outputs/runs", model))["test/accuracy"] for model in MODELS}
    irmanet("ensemble", "outputs/runs/forest", "outputs/runs/autoencoder", "--out", "again")
    assert_same_rows("again/predictions.csv", "outputs/runs/ensemble/predictions.csv")
    irmanet("evaluate", "outputs/runs/network", images[0].parents[1] / "labels.csv", "--out", "scores")
    assert_same_rows("scores/predictions.csv", "outputs/runs/network/predictions.csv")
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_finished_run_is_extended(irmanet, stored):
    irmanet("resume", "outputs/runs/autoencoder", "trainer.max_epochs=5")
    first, longer = Path("outputs/runs/autoencoder"), Path("outputs/runs/autoencoder,max_epochs=5")
    assert read_csv(longer / "split.csv") == read_csv(first / "split.csv")


def test_a_stopped_run_goes_on_at_its_step(irmanet, stored, steps):
    run = Path("outputs/stopped/run")
    irmanet("resume", run)
    assert steps == list(range(6, 12))
    assert_ends_as_it_would_have(run)
    assert state_of(run)["format"] == 3


def test_a_finished_stages_checkpoint_is_not_taken_for_the_next_ones(irmanet, stored, steps):
    run = Path("outputs/stopped/between")
    assert "decoder.0.weight" in torch.load(run / "checkpoints/last.ckpt")["state_dict"]
    assert any(run.glob("stages/autoencoder-*"))
    irmanet("resume", run)
    assert steps == list(range(16))
    assert_ends_as_it_would_have(run)


@pytest.mark.slow
@pytest.mark.parametrize("again", [False, True], ids=["resumed", "launched again"])
def test_a_stopped_sweep_runs_to_its_end(irmanet, stored, steps, again):
    runs = sorted(Path("outputs/stopped/sweep").glob("seed*"))
    assert [state_of(run)["status"] for run in runs] == ["FINISHED", "KILLED", "SCHEDULED"]
    launch = ("train", "-m", DEMO, *AUTOENCODER, "split.folds=2", "seed=0,1,2")
    irmanet(*((*launch, "hydra.sweep.dir=outputs/stopped/sweep") if again else ("resume", runs[0].parent)))
    assert steps[0] > 0
    assert sorted(runs[0].parent.glob("seed*")) == runs
    for run in runs:
        assert_ends_as_it_would_have(run)


def test_a_stopped_run_keeps_its_folds_and_names_what_now_reads_differently(irmanet, stored, steps):
    run, ended = Path(TABLE[1]), irmanet(*TABLE)
    assert "read now: 05.png." in ended.err
    assert "share a patient" in ended.err
    assert steps[0] > 0
    assert sum(step == 0 for step in steps) == 3
    folds = read_csv(run / "splits.csv")
    chosen = f"fold{int(metrics_of(run)['cv/chosen_fold'])}"
    for split, file in (("test", "predictions.csv"), ("val", "validation.csv")):
        assert [row["image_id"] for row in read_csv(run / file)] == [
            row["image_id"] for row in folds if row[chosen] == split
        ]
    expected = Path("expected/stopped/table")
    held_out = [[row["image_id"] for row in folds if row[f"fold{n}"] == "val"] for n in (1, 2, 3)]
    assert [row["image_id"] for row in read_csv(expected / "validation.csv")] in held_out
    assert list(map(len, held_out)) == [int(row["val/images"]) for row in read_csv(expected / "folds.csv")]
    assert [row["image_id"] for row in read_csv(expected / "predictions.csv")] == [
        row["image_id"] for row in folds if row["fold1"] == "test"
    ]


def test_a_stopped_run_still_refuses_a_changed_image_or_label(irmanet, stored):
    rows = read_csv(Path("archive/labels.csv"))
    rows[3]["irma_code"] = rows[4]["irma_code"]
    write_csv(Path("archive/labels.csv"), list(rows[0]), [row.values() for row in rows])
    Image.fromarray(np.asarray(Image.open("archive/09.png")) // 2).save("archive/09.png")
    assert "changed: 03.png, 09.png)" in irmanet(*TABLE, expect=1).err


def test_a_run_keeps_the_class_names_that_it_made_of_windows_1251(irmanet, stored):
    parts = {f"{number:02}.png": ("кисть", "череп")[number % 2] for number in range(10, 34)}
    table = Path("archive/parts.csv")
    content = "".join(f"{image},{part}\n" for image, part in {"image": "part", **parts}.items()).encode(
        "cp1251"
    )
    table.write_text(content.decode("cp1252"), encoding="utf-8")
    settings = ("data=table", f"data.file={table}", "scheme=column", "scheme.column=part", *AUTOENCODER)
    irmanet("train", *settings, "trainer.max_epochs=1", "hydra.run.dir=run")
    run = Run(stored / "run")
    config = run.config
    records = DataReader().data_of(run, config).dataset.records
    table.write_bytes(content)
    assert DataReader().data_of(run, config).dataset.records == records
    hashes = {r.id: fingerprint(r.content, r.labels["part"], None, None, None)[:12] for r in records}
    (run.path / "fingerprints.json").write_text(json.dumps(hashes))
    assert DataReader().data_of(run, config).dataset.records == records


def test_a_two_class_model_of_format_1_can_be_unsure(stored):
    limits = Annotator.load("outputs/runs/forest").limits.model_copy(update={"least_probability": 0.5})
    assert [limits.flag(top, 0, classes=2) for top in (0.55, 0.9)] == ["unsure", None]


def test_a_job_keeps_its_fingerprint_and_its_config_lacks_no_key(stored):
    """This fails when a key is added to conf/ without a line in the config's migration."""
    (job,) = compose_launch([DEMO, *NETWORK, "read_reduced=false"], multirun=False).jobs
    assert job.config.fingerprint() == json.loads(Path("outputs/stopped/run/run.json").read_text())["job"]
    assert Run(Path("outputs/stopped/run")).config == job.config.changed({"input.working_size": 512})


def test_a_run_gives_first_weights_unless_it_has_seen_the_held_out_images(stored, irmanet):
    command = ("train", DEMO, *NETWORK, "model.init=outputs/runs/network")
    assert "validation images of this run" in irmanet(*command, "split.folds=2", expect=1).err
