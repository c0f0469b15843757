"""``predict`` starts quickly, because it imports only the libraries that its model needs."""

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


@pytest.mark.parametrize("method", UNUSED)
def test_predict_imports_no_library_that_its_model_does_not_need(imported, method):
    assert "torch" in imported[method]
    assert not imported[method] & (NEVER | UNUSED[method])
