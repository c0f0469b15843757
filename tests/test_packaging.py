"""The examples run on irmanet installed from a wheel, outside the checkout."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

from tests.harness import assert_same_result, metrics_of, wait_until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
# Importing torch takes longer than these commands do, so several share a process.
_COMMANDS = """
import shlex, sys
import irmanet
from irmanet.cli import main
assert "site" in irmanet.__file__
for command in sys.argv[1:]:
    assert not main(shlex.split(command)), command
"""
_SCRIPTS = """
import runpy, sys
from pathlib import Path
import irmanet
from irmanet.cli import main
assert "site" in irmanet.__file__
for script, model, *sys.argv[1:] in [line.split() for line in sys.argv[1:]]:
    runpy.run_path(script, run_name="__main__")
    assert not main(["predict", f"outputs/{model}", *map(str, Path().glob("**/synthetic-0000.png"))])
"""
# An epoch has five batches, which is no multiple of the two that are accumulated.
_TRAIN = (
    "train --config-dir conf experiment=mine data.images=48 trainer.precision=32-true "
    "recipe.batch_size=7 recipe.head.steps=0"
)
_ACCUMULATE = f"{_TRAIN} trainer.accumulate_grad_batches=2"


def _install_and_use(folder):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "site", ROOT], check=True)
    project = shutil.copytree(
        ROOT / "examples/own_parts", folder / "project", ignore=shutil.ignore_patterns("outputs")
    )
    environment = {**os.environ, "PYTHONPATH": str(folder / "site"), "XDG_STATE_HOME": str(folder)}

    def start(*commands):
        # -P, as the `irmanet` command does not have the working folder on its path either.
        program = [sys.executable, "-P", "-c", _COMMANDS, *commands]
        return subprocess.Popen(program, cwd=project, env=environment, stdout=subprocess.PIPE, text=True)

    with start(
        f"{_TRAIN} hydra.run.dir=plain",
        f"{_ACCUMULATE} hydra.run.dir=accumulating",
        f"{_ACCUMULATE} trainer.checkpoint_seconds=0 hydra.run.dir=killed",
    ) as process:
        curves = project / "killed/curves.csv"
        wait_until(lambda: curves.exists() and "finetune/train_loss" in curves.read_text(), 300)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (project / "killed/stages/finetune-trained.safetensors").exists()

    image = next(project.glob("outputs/cache/demo/**/synthetic-0000.png"))
    with start(
        "resume killed",
        f"predict plain {image} --trust my_parts",
        "export plain --out plain.onnx --trust my_parts",
        "ensemble plain accumulating --out both --trust my_parts",
        "report plain accumulating",
        "train --info searchpath",
    ) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    (folder / "printed").write_text(output)


@pytest.fixture(scope="module")
def project(shared):
    """The example, after its runs were trained, killed and resumed, and its models used."""
    return shared("wheel", _install_and_use) / "project"


@pytest.fixture(scope="module")
def printed(project):
    return (project.parent / "printed").read_text()


def test_a_killed_run_ends_as_an_uninterrupted_one(project):
    assert_same_result(project / "killed", project / "accumulating")


def test_the_examples_callback_keeps_its_count_through_the_kill(printed):
    assert printed.count(f"finetune saw {8 * 32} images") == 1


def test_the_model_predicts(printed):
    assert "synthetic-0000.png: " in printed


def test_the_model_is_exported(project):
    assert onnxruntime.InferenceSession(project / "plain.onnx").get_inputs()[0].shape == ["batch", 3, 64, 64]


def test_an_ensemble_of_its_runs_beats_guessing(project):
    assert metrics_of(project / "both")["test/accuracy"] > 2 / 12  # Twice that of a guess.


def test_the_wheel_holds_what_a_report_needs(printed):
    assert "Wrote outputs/report.html" in printed


def test_the_configs_come_from_the_wheel(project, printed):
    assert str(project.parent / "site/irmanet/conf") in printed


def test_the_scripts_with_their_own_trainer_save_models_that_predict(project, tmp_path, warm):
    scripts = {
        "own_trainer.py": "own_model input.size=48",
        "own_trainer_radon.py": "own_radon_model features.size=16",
    }
    for script in scripts:
        assert len(shutil.copy(ROOT / "examples" / script, tmp_path / script).read_text().splitlines()) < 30
    ended = subprocess.run(
        [
            sys.executable,
            "-P",
            "-c",
            _SCRIPTS,
            *(f"{name} {rest} data.images=48" for name, rest in scripts.items()),
        ],
        cwd=warm(tmp_path),
        # As for a reader, the first script fetches ResNet-18.
        env={**os.environ, "PYTHONPATH": str(project.parent / "site"), "HF_HUB_OFFLINE": "0"},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("test_accuracy") == ended.stdout.count("synthetic-0000.png: ") == 2
