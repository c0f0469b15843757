"""Commands start quickly, because they import only the libraries that they need."""

import json
import subprocess
import sys

import pytest

PREDICT_WITH_EACH = """
import json, pathlib, sys
from irmanet.cli import main

image, *runs = sys.argv[1:]
for run in runs:
    assert main(["predict", run, image]) == 0
    pathlib.Path(pathlib.Path(run).name).write_text(json.dumps(list(sys.modules)))
"""
NEVER = {
    *("captum", "faiss", "hydra", "matplotlib", "mlflow", "omegaconf", "onnx", "optuna", "pandas"),
    *("pytorch_lightning", "scipy.fft", "scipy.ndimage", "scipy.optimize", "scipy.stats", "sklearn"),
    *("peft", "transformers"),
}
# One process predicts with these models in turn, so each may use what those before it have imported.
UNUSED = {
    "autoencoder": {"kornia", "numba", "timm", "torch._dynamo"},
    "discriminant": {"numba"},
    "best": {"numba"},
    "network": set(),
    "forest": set(),
}


@pytest.fixture(scope="module")
def imported(tmp_path_factory, trained, demo_table):
    folder, image = tmp_path_factory.mktemp("imports"), demo_table.parent / "images/synthetic-0000.png"
    command = [sys.executable, "-c", PREDICT_WITH_EACH, image, *map(trained, UNUSED)]
    subprocess.run(command, cwd=folder, check=True)
    return {method: set(json.loads((folder / method).read_text())) for method in UNUSED}


@pytest.mark.slow
@pytest.mark.parametrize("method", UNUSED)
def test_predict_imports_no_library_that_its_model_does_not_need(imported, method):
    assert "torch" in imported[method]
    assert not imported[method] & (NEVER | UNUSED[method])


START_TRAINING = """
import gc, sys
from irmanet.launch.hydra.composing import compose_launch

compose_launch(["model=timm"], multirun=False)
import irmanet.launch.resuming

assert "pytorch_lightning" in sys.modules
assert "peft" not in sys.modules
assert not gc.get_freeze_count(), "a user's objects could no longer be collected"
"""


@pytest.mark.slow
def test_a_program_that_trains_loads_no_peft_and_keeps_its_garbage_collector(tmp_path):
    subprocess.run([sys.executable, "-c", START_TRAINING], cwd=tmp_path, check=True)
