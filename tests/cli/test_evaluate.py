import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from irmanet.core.files import read_csv, write_csv
from tests.data.readers.image_files import save_dicom
from tests.harness import metrics_of


@pytest.fixture(scope="module")
def runs(shared, warm, irmanet, demo_table):
    """Two seeds of a shorter and a longer training that tell three parts apart."""

    def train(home):
        rows = [
            [demo_table.parent / row["image"], row["split"], part_of(row)] for row in read_csv(demo_table)
        ]
        write_csv(warm(home) / "parts.csv", ["image", "split", "part"], rows)
        data = ("data=table", "data.file=parts.csv", "scheme=column", "scheme.column=part")
        model = ("model=autoencoder", "features.size=16", "model.hidden=[32]", "model.batch_size=8")
        irmanet("train", "-m", *data, *model, "trainer.max_epochs=1,2", "seed=0,1", "hydra.sweep.dir=runs")

    return sorted(path.parent for path in shared("parts", train).glob("runs/*/run.json"))


def part_of(row):
    return ("chest", "hand", "skull")[int(row["irma_code"][9]) % 3]


@pytest.fixture
def tested(work, demo_table):
    """The test images as another hospital lists them, two for each patient."""
    rows = [row for row in read_csv(demo_table) if row["split"] == "test"]
    words = {"chest": ("Thorax", "lung"), "hand": ("HAND",) * 2, "skull": ("head",) * 2}
    cells = [
        [demo_table.parent / row["image"], words[part_of(row)][at % 2], f"Doe{at // 2}", "FM"[at < 4]]
        for at, row in enumerate(rows)
    ]
    write_csv(work / "other.csv", ["file", "Body Part", "patient_id", "sex"], cells)
    return "other.csv", "data.image=file", "scheme.column=body_part"


MAP = ("--map=thorax=chest", "--map=lung=chest", "--map=head=skull")


@pytest.fixture
def shown(irmanet, runs, tested):
    """What an evaluation into the folder ``typed`` prints."""
    return irmanet("evaluate", runs[0], *tested, *MAP, "--by", "Sex", "--out", "typed").out


def test_another_column_and_other_labels_give_the_runs_metrics_with_intervals(runs, shown):
    assert (
        metrics_of(Path("typed")).items()
        <= {k: pytest.approx(v) for k, v in metrics_of(runs[0]).items()}.items()
    )
    assert re.search(r"test/auroc +[\d.]+ +\[0\.\d+, [\d.]+\]", shown)
    assert "Intervals resample patients" in shown
    for row in read_csv(Path("typed/intervals.csv")):
        assert float(row["low"]) <= float(row["value"]) <= float(row["high"])
        if not row["class"]:
            assert float(row["value"]) == pytest.approx(metrics_of(Path("typed"))[f"test/{row['metric']}"])


def test_subgroups_are_scored_and_no_patient_is_named(shown):
    right = [row["truth"] == row["prediction"] for row in read_csv(Path("typed/predictions.csv"))]
    by_sex = [r for r in read_csv(Path("typed/subgroups.csv")) if r["metric"] == "accuracy"]
    assert [(r["subgroup"], r["images"], r["patients"], float(r["value"])) for r in by_sex] == [
        ("F", "8", "4", sum(right[4:]) / 8),
        ("M", "4", "2", sum(right[:4]) / 4),
    ]
    assert not any(b"doe" in path.read_bytes().lower() for path in Path("typed").glob("*.[cjh]*"))


def test_a_table_maps_labels_and_leaves_some_out(irmanet, runs, tested):
    Path("map.csv").write_text("Label;Class\nThorax;chest\nlung;Chest\nhead;\nknee;\n")
    irmanet("evaluate", runs[0], *tested, "--map-table", "map.csv", "--out", "table")
    heads = sum(row["Body Part"] == "head" for row in read_csv(Path("other.csv")))
    assert len(read_csv(Path("table/skipped.csv"))) == 12 - metrics_of(Path("table"))["test/images"] == heads


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["scheme.column=region"], "It has body_part, sex. Add scheme.column=NAME"),
        (["scheme.column=sex"], "--map F=chest, or leave it out with --map F="),
        (["--map", "head=cranium"], "no class 'cranium'. It has chest, hand, skull"),
        (["--map", "haed=skull"], "the data's labels are HAND, Thorax, head, lung"),
        (["--map", "head"], "write LABEL=CLASS"),
        ([*MAP, "--map", "head=hand"], "mapped twice"),
        (["--by", "site"], "They have body_part, sex"),
        (["--by", "patient_id", "data.patient=none"], "identifies patients"),
    ],
)
def test_an_error_says_what_to_type(irmanet, runs, tested, arguments, advice):
    assert advice in irmanet("evaluate", runs[0], *tested, *arguments, "--out", "out", expect=1).err
    assert not Path("out").exists()


def test_evaluations_are_paired_in_a_report_and_their_seeds_averaged(irmanet, runs, tested):
    for at, run in enumerate(runs):
        irmanet("evaluate", run, *tested, *MAP, "--out", f"external/{at}")
    irmanet(
        "evaluate", shutil.copytree(runs[0] / "model", "alone"), *tested, *MAP, "--out", "external/shared"
    )
    shown = irmanet("report", "external", "--measure", "auroc", "--out", "cells.csv").out
    assert (shown.count("(test set "), "Paired by patient" in shown) == (1, True)
    aurocs = [metrics_of(Path("external", str(at)))["test/auroc"] for at in range(4)]
    cells = {row["trainer.max_epochs"]: row for row in read_csv(Path("cells.csv"))}
    assert float(cells["2"]["change"]) == pytest.approx((sum(aurocs[2:]) - sum(aurocs[:2])) / 2)
    assert (cells[""]["model"], float(cells[""]["auroc"])) == ("shared", pytest.approx(aurocs[0]))

    irmanet("report", "external/shared", "--out", "alone.csv")
    [alone], [interval, *_] = read_csv(Path("alone.csv")), read_csv(Path("external/shared/intervals.csv"))
    assert [float(alone[end]) for end in ("low", "high")] == pytest.approx(
        [float(interval["low"]), float(interval["high"])]
    )


def test_an_export_is_broken_down_by_a_header_and_resampled_by_its_patients(irmanet, runs, tested):
    Path("export").mkdir()
    for at, row in enumerate(read_csv(Path("other.csv"))):
        tags = {"PatientID": row["patient_id"], "PatientSex": row["sex"], "BodyPartExamined": "HAND"}
        save_dicom(f"export/{at}.dcm", np.asarray(Image.open(row["file"]).convert("L")), **tags)
    arguments = ("export", "scheme.column=BodyPartExamined", "--out", "out", "--by")
    assert re.search(r" F +8 +4 ", irmanet("evaluate", runs[0], *arguments, "PatientSex").out)
    assert "could identify" in irmanet("evaluate", runs[0], *arguments, "StudyDate", expect=1).err
