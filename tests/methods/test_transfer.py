"""First weights from an earlier run, a file, a folder in timm's layout, or the hub's cache."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from irmanet import Annotator
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composing import compose_launch
from irmanet.launch.preflight import Preflight
from irmanet.models.backbone import Backbone
from tests.harness import NETWORK

FROZEN = ("train", *NETWORK[:2], "input.size=48", "recipe=frozen", "recipe.head.steps=1", "hydra.run.dir=run")


def assert_holds(backbone, network):
    own = backbone.network.state_dict()
    torch.testing.assert_close(own, {name: network.state_dict()[name] for name in own}, rtol=0, atol=0)


def test_a_run_starts_from_anothers_backbone_and_outlives_it(work, irmanet, trained, archive):
    source = shutil.copytree(trained("network"), work / "a=b")
    archive.write_text(archive.read_text("utf-8").replace(",train", ",test", 4), "utf-8")
    data = ("data=table", f"data.file={archive}", "scheme=anatomical")
    command = ("train", *FROZEN[2:], *data, "model.name=test_resnet", f"model.init={source}")
    assert "test images" in irmanet(*command, expect=1).err
    irmanet(*command, "model.allow_overlap=true")
    before = Annotator.load(source)
    shutil.rmtree(source)
    after = Annotator.load("run")
    assert_holds(after.embed, before.embed.network)
    assert after.classes != before.classes
    assert "4 images were left out" in irmanet("evaluate", "run", archive, "--out", "scores").out


def test_weights_that_have_seen_the_held_out_images_are_refused(work, trained):
    def check(init, *overrides):
        (job,) = compose_launch([*NETWORK, f"model.init={init}", *overrides], False).jobs
        Preflight().check(job.config)

    source = trained("network")
    child = shutil.copytree(source, work / "child", ignore=shutil.ignore_patterns("index", "config.yaml"))
    config = (source / "config.yaml").read_text()
    (child / "config.yaml").write_text(config.replace("init: null", f"init: {source}"))
    check(source)
    for init in (source, source / "model", source / "model/weights.safetensors", child):
        with pytest.raises(IrmanetError, match=r"network has seen \d+ validation images"):
            check(init, "split.folds=2")


@pytest.mark.parametrize("architecture", ["test_resnet", "test_convnext", "test_vit"])
def test_a_state_dict_loads_however_a_script_wrapped_it(tmp_path, architecture):
    network = timm.create_model(architecture)
    weights = network.state_dict()
    save_file(weights, tmp_path / "plain.safetensors")
    torch.save(
        {"epoch": 3, "state_dict": {f"module.net.{k}": v for k, v in weights.items()}}, tmp_path / "a.ckpt"
    )
    for file in tmp_path.iterdir():
        assert_holds(Backbone(architecture, 160, 1, init=file), network)


def test_weights_of_another_network_or_with_code_are_refused(tmp_path):
    deeper = timm.create_model("test_resnet", layers=(2, 1, 1, 1))
    files = {
        "also has layer1.1": deeper.state_dict(),
        "it lacks": dict(list(deeper.state_dict().items())[:9]),
        "other shapes": timm.create_model("test_resnet", in_chans=1).state_dict(),
        "none of its weights": {"weight": torch.ones(1)},
        "could run code": deeper,
    }
    for message, content in files.items():
        torch.save(content, tmp_path / "weights.pt")
        with pytest.raises(IrmanetError, match=message):
            Backbone("test_resnet", 64, 1, init=tmp_path / "weights.pt")


def test_other_weights_in_the_same_file_make_another_job(work):
    jobs = set()
    for value in (0.0, 1.0, 0.0):
        save_file({"weight": torch.tensor(value)}, "weights.safetensors")
        jobs.add(compose_launch(["model.init=weights.safetensors"], False).jobs[0].config.fingerprint())
    assert len(jobs) == 2


@pytest.mark.parametrize("source", ["local-dir", "hf-hub"])
def test_a_model_from_a_folder_or_the_hub_loads_without_it(work, irmanet, monkeypatch, source):
    repository = work / "hub/models--lab--net"
    folder = repository / "snapshots" / ("a" * 40)
    folder.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(folder.name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(work / "hub"))
    network = timm.create_model("test_resnet", layers=(2, 1, 1, 1))
    save_file(network.state_dict(), folder / "model.safetensors")
    config = {"architecture": "test_resnet", "model_args": {"layers": [2, 1, 1, 1]}}
    pretrained = {**network.pretrained_cfg, "mean": [0.25] * 3}
    (folder / "config.json").write_text(json.dumps({**config, "pretrained_cfg": pretrained}))
    irmanet(*FROZEN, f"model.name={source}:{folder if source == 'local-dir' else 'lab/net'}")
    shutil.rmtree(repository)
    backbone = Annotator.load("run").embed
    assert_holds(backbone, network)
    assert backbone.mean.flatten().tolist() == [0.25] * 3

    description = json.loads((file := Path("run/model/annotator.json")).read_text())
    description["embed"]["arguments"]["architecture"]["options"]["checkpoint_path"] = "other.pth"
    file.write_text(json.dumps(description))
    with pytest.raises(IrmanetError, match="cannot have the arguments checkpoint_path"):
        Annotator.load("run")
