import os
import signal

import pytest
from PIL import Image

from irmanet import Annotator
from tests.harness import finish, start, wait_until


@pytest.fixture
def image(work, demo_table):
    """A small image, whose preview is quick to draw."""
    Image.open(demo_table.parent / "images/synthetic-0000.png").resize((48, 64)).save(work / "small.png")
    return work / "small.png"


@pytest.mark.parametrize(
    ("command", "suffix"),
    [
        *(("report", suffix) for suffix in (".html", ".md", ".tex", ".csv")),
        *(("search", ".html"), ("search", ".csv"), ("preview", ".png")),
        *(("predict", ".csv"), ("score", ".csv")),
    ],
)
def test_a_command_replaces_its_own_untouched_file_and_no_other(
    work, irmanet, trained, image, command, suffix
):
    run, out = trained("network"), work / f"out{suffix}"
    inputs = {"report": [run], "preview": [image], "score": [run / "predictions.csv"] * 2}
    line = (command, *inputs.get(command, [run, image]), "--out", out)
    out.write_text("mine")
    assert "no record" in irmanet(*line, expect=1).err
    assert out.read_text() == "mine"
    out.chmod(0o600)
    irmanet(*line, "--force")
    irmanet(*line)
    assert out.stat().st_mode & 0o777 == 0o600
    out.write_bytes(edited := out.read_bytes().replace(b"\n", b",checked\n"))
    assert "was changed" in irmanet(*line, expect=1).err
    assert out.read_bytes() == edited


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.txt"])
def test_export_keeps_a_users_file_at_either_of_its_paths(work, irmanet, trained, name):
    (work / name).write_text("mine")
    assert f"{name} exists" in irmanet("export", trained("network"), "--out", "model.onnx", expect=1).err
    assert [path.read_text() for path in work.glob("model.*")] == ["mine"]


def test_default_paths_are_always_replaced(work, irmanet, trained, image):
    (work / "outputs/previews").mkdir()
    for line, name in (
        (("report", trained("network")), "report.html"),
        (("preview", image), f"previews/{image.name}.png"),
    ):
        (work / "outputs" / name).write_text("old")
        irmanet(*line)
        assert (work / "outputs" / name).stat().st_size > 1000


def test_a_report_never_replaces_a_table_that_it_reads(work, irmanet, trained):
    out = trained("network") / "predictions.csv"
    assert "an input" in irmanet("report", trained("network"), "--out", out, "--force", expect=1).err


@pytest.mark.parametrize("command", ["predict", "search"])
def test_a_mistyped_path_or_no_readable_image_keeps_the_earlier_result(
    work, irmanet, trained, image, command
):
    irmanet(command, trained("network"), image, "--out", "out.csv")
    earlier = (work / "out.csv").read_text()
    (work / "damaged.png").write_text("damaged")
    for paths in (["typo"], [image, "typo"], ["damaged.png"], ["typo", "--force"]):
        assert (
            "stays as it is" in irmanet(command, trained("network"), *paths, "--out", "out.csv", expect=1).err
        )
        assert (work / "out.csv").read_text() == earlier


@pytest.mark.slow
def test_a_stopped_ensemble_leaves_nothing_once_it_is_rerun(work, irmanet, trained):
    line = ("ensemble", trained("network"), trained("autoencoder"), "--out", "both")
    process = start(*line, cwd=work)
    wait_until(lambda: any(work.glob(".partial-*/new/split.csv")))
    os.kill(process.pid, signal.SIGTERM)
    assert (finish(process), (work / "both").exists()) == (-signal.SIGTERM, False)
    irmanet(*line)
    assert not list(work.glob(".partial*"))
    assert all(b".partial" not in path.read_bytes() for path in work.glob("both/**/*") if path.is_file())


def test_a_finished_ensemble_keeps_its_model_unless_forced(work, irmanet, trained):
    line = ("ensemble", trained("network"), trained("autoencoder"), "--out", "both")
    irmanet(*line)
    model = Annotator.load("both").fingerprint()
    irmanet(*line)
    assert "another ensemble" in irmanet(*line, "--combine", "vote", expect=1).err
    assert Annotator.load("both").fingerprint() == model
    irmanet(*line, "--combine", "vote", "--force")
    assert Annotator.load("both").fingerprint() != model
