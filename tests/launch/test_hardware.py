"""What a run says and records of its hardware, and what stands in for FAISS on macOS."""

import json
import sys

import numpy as np
import pytest

from irmanet.data import detail
from irmanet.launch.hydra.launcher import chosen_launcher, lacks_gpu_request
from irmanet.runs.folder import Run
from tests.harness import query, state_of


@pytest.mark.parametrize("method", ["autoencoder", "forest"])
def test_a_run_records_its_device_and_precision_also_in_mlflow(trained, method):
    state = state_of(run := trained(method))
    assert (state["device"], state["precision"]) == ("cpu", "32-true")
    tags = f"SELECT key, value FROM tags WHERE run_uuid = '{state['mlflow_run_id']}'"
    assert {("device", "cpu"), ("precision", "32-true")} <= set(query(run.parents[1] / "mlflow.db", tags))


def test_a_run_of_format_2_opens_and_gets_no_field_that_its_release_refuses(trained, tmp_path):
    added = ("device", "gpu", "precision", "earlier_hardware")
    old = {key: value for key, value in state_of(trained("forest")).items() if key not in added}
    (tmp_path / "run.json").write_text(json.dumps(old | {"format": 2}))
    Run(tmp_path).update(published=None)
    assert Run(tmp_path).state.hardware is None
    assert state_of(tmp_path) == old | {"format": 2, "published": None}


def test_every_way_of_asking_slurm_for_a_gpu_is_recognised(tmp_path, monkeypatch):
    slurm = chosen_launcher(["hydra/launcher=submitit_slurm"], None, tmp_path)
    for other in ({}, {"partition": "gpu"}, {"gres": "tmpfs:10G"}, {"gpus_per_node": 0}, {"cpus_per_gpu": 4}):
        assert lacks_gpu_request(slurm | other)
    for request in (
        *({"gres": "gpu:1"}, {"gres": "tmpfs:1G,gpu:a100:2"}, {"gpus_per_node": 1}, {"gpus_per_task": 1}),
        *({"additional_parameters": {"gpus": 1}}, {"additional_parameters": {"gres": "gpu"}}),
        {"_target_": "hydra_plugins.hydra_joblib_launcher.joblib_launcher.JoblibLauncher"},
    ):
        assert not lacks_gpu_request(slurm | request)
    monkeypatch.setenv("SBATCH_GRES", "gpu:1")
    assert not lacks_gpu_request(slurm)


@pytest.mark.parametrize("count", [3, 300])
def test_macos_finds_the_same_likely_copies_without_faiss(monkeypatch, count):
    random = np.random.default_rng(0)
    bits = random.random((count, 512)) < 0.25  # So that many codes are near each other, and some tie.
    queries, codes = np.packbits(bits[::2] ^ (random.random(512) < 0.1), axis=1), np.packbits(bits, axis=1)
    with_faiss = sorted(zip(*detail._nearest(queries, codes), strict=True))
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setitem(sys.modules, "faiss", None)
    monkeypatch.setattr(detail, "_DISTANCES_AT_ONCE", 10_000)
    assert sorted(zip(*detail._nearest(queries, codes), strict=True)) == with_faiss != []
