"""irmanet installed from a wheel, outside the checkout."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

from tests.harness import assert_same_result, metrics_of, wait_until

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


@pytest.mark.slow
def test_the_example_project_runs_on_a_wheel(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", ROOT], check=True)
    project = shutil.copytree(
        ROOT / "examples/own_parts", tmp_path / "project", ignore=shutil.ignore_patterns("outputs")
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "XDG_STATE_HOME": str(tmp_path)}

    def start(*commands):
        # -P, as the `irmanet` command does not have the working folder on its path either.
        program = [sys.executable, "-P", "-c", _COMMANDS, *commands]
        return subprocess.Popen(program, cwd=project, env=environment, stdout=subprocess.PIPE, text=True)

    def printed(*commands):
        process = start(*commands)
        output = process.communicate()[0]
        assert process.returncode == 0, output
        return output

    train = "train --config-dir conf experiment=mine data.images=48 trainer.precision=32-true"
    # An epoch has five batches, which is no multiple of two.
    train += " recipe.batch_size=7 recipe.head.steps=0 trainer.checkpoint_seconds=0"
    names = {"plain": 1, "accumulating": 2}
    for name, batches in names.items():
        own = f"{train} trainer.accumulate_grad_batches={batches} hydra.run.dir="
        with start(own + name, f"{own}{name}-killed") as process:
            curves = project / f"{name}-killed/curves.csv"
            wait_until(lambda file=curves: file.exists() and "finetune/train_loss" in file.read_text(), 300)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        assert not (project / f"{name}-killed/stages/finetune-trained.safetensors").exists()

    image = next(project.glob("outputs/cache/demo/**/*.png"))
    output = printed(
        *(f"resume {name}-killed" for name in names),
        f"predict plain {image} --trust my_parts",
        "export plain --out plain.onnx --trust my_parts",
        "ensemble plain accumulating --out both --trust my_parts",
        "report plain accumulating",
        "train --info searchpath",
    )
    for name in names:
        assert_same_result(project / f"{name}-killed", project / name)
    assert output.count(f"finetune saw {8 * 32} images") == 2
    assert f"{image}: " in output
    assert onnxruntime.InferenceSession(project / "plain.onnx").get_inputs()[0].shape == ["batch", 3, 64, 64]
    assert metrics_of(project / "both")["test/accuracy"] > 2 / 12  # Twice that of a guess.
    assert "Wrote outputs/report.html" in output
    assert str(tmp_path / "site/irmanet/conf") in output
