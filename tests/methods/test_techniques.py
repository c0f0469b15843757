"""Layer-wise rates, freezing, LoRA and timm's arguments, in whole runs and under a user's Trainer."""

import pytest
import torch
from pytorch_lightning import Trainer
from safetensors.torch import load_file

from irmanet import Annotator
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composing import compose_launch
from irmanet.models.backbone import Backbone
from irmanet.models.lora import add_lora, merge_lora
from irmanet.training import Classifier, RadiographDataModule
from irmanet.training.labeller import layout_of
from tests.harness import NETWORK, assert_same_result
from tests.launch.stopping import EVERY_STEP, interrupt, kill, saved_step

SHORT = (*NETWORK, "input=original", "recipe.head.epochs=1", "trainer.max_epochs=2", "recipe.lr=3e-3")
LAYERS = ("recipe.layer_decay=0.5", "recipe.freeze=2", "recipe.head.lr_scale=2")
DROP_PATH, LORA = "model.args.drop_path_rate=0.3", "recipe.lora_rank=2"
EVERYTHING = (*SHORT, "model.name=test_vit", *LAYERS, DROP_PATH, LORA, "recipe.ema=0.5", "trainer.keep=best")


def backbone_weights(run):
    weights = load_file(run / "model/weights.safetensors")
    return {name.removeprefix("embed.network."): one for name, one in weights.items() if ".network." in name}


def test_a_recipe_sets_timms_arguments_and_the_user_overrides_them(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/deep.yaml").write_text(
        "# @package _global_\ndefaults: [default@recipe, _self_]\nmodel: {args: {drop_path_rate: 0.1, a: 1}}"
    )
    overrides = ["model=timm,forest", "recipe=deep", "model.args.a=2", "model.args.b=3"]
    jobs = compose_launch(overrides, True, tmp_path).jobs
    expected = [{"drop_path_rate": 0.1, "a": 2, "b": 3}, None]
    assert [job.config.as_dict()["model"].get("args") for job in jobs] == expected


def test_a_schedule_for_two_groups_is_refused_before_training_if_layers_have_their_own_rates(work, irmanet):
    schedule = "recipe.schedule={_target_:torch.optim.lr_scheduler.OneCycleLR,max_lr:[0.01,0.02]}"
    command = ("train", *SHORT, "recipe=inception", schedule, "hydra.run.dir=run")
    assert "recipe.layer_decay=1" in irmanet(*command, expect=1).err
    assert not (work / "run").exists()
    irmanet(*command, "recipe.layer_decay=1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), [("test_vit", 2), ("test_convnext", 2), ("test_resnet", 4), ("test_efficientnet", 4)]
)
def test_merging_lora_keeps_the_outputs_and_leaves_the_plain_network(name, kind):
    torch.manual_seed(0)
    backbone, images = Backbone(name, 32, 1).eval(), torch.rand(2, 3, 32, 32)
    plain, before = layout_of(backbone), backbone(images)
    add_lora(backbone, 2, "rank")
    assert torch.equal(backbone(images), before)
    free = {name: one for name, one in backbone.requires_grad_().named_parameters() if one.requires_grad}
    assert {("lora_" in name, weight.ndim) for name, weight in free.items()} == {(True, kind)}
    for weight in free.values():
        torch.nn.init.normal_(weight, std=0.2)
    adapted = backbone(images)
    merge_lora(backbone)
    assert list(layout_of(backbone).items()) == list(plain.items())
    torch.testing.assert_close(backbone(images), adapted, rtol=1e-4, atol=1e-5)
    assert not torch.equal(adapted, before)


def test_lora_is_refused_where_merging_would_change_the_outputs():
    with pytest.raises(IrmanetError, match="LoRA needs plain linear layers or convolutions"):
        add_lora(Backbone("test_nfnet", 32, 1), 2, "rank")


@pytest.mark.slow
def test_all_techniques_together_resume_exactly_and_change_only_what_is_free(irmanet, work):
    irmanet("train", *EVERYTHING, "hydra.run.dir=whole")
    interrupt(irmanet, "train", *EVERYTHING, EVERY_STEP, "hydra.run.dir=stopped", at=10)
    assert saved_step("stopped")[0] == "finetune"
    assert Classifier.load_from_checkpoint("stopped/checkpoints/last.ckpt").hparams.lora_rank == 2
    irmanet("resume", "stopped")
    assert_same_result(work / "stopped", work / "whole")

    irmanet("train", *SHORT[:-1], "model.name=test_vit", "trainer.max_epochs=0")
    assert len(list(work.glob("outputs/cache/stages-*/features-*.safetensors"))) == 1
    start, end = backbone_weights(next(work.glob("outputs/runs/*"))), backbone_weights(work / "whole")
    changes = {name: end[name] - start[name] for name in start if not end[name].equal(start[name])}
    layers = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    assert changes.keys() == {f"blocks.{block}.{layer}.weight" for block in range(2, 6) for layer in layers}
    assert {int(torch.linalg.matrix_rank(change, rtol=1e-3)) for change in changes.values()} == {2}
    assert Annotator.load("whole").embed.architecture["options"] == {"drop_path_rate": 0.3}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Found .* in eval mode")
def test_a_users_trainer_has_the_same_techniques(work):
    torch.manual_seed(0)
    data = RadiographDataModule.from_overrides("data.images=48", "input=original", "input.size=32")
    techniques = {"layer_decay": 0.5, "head_lr_scale": 3, "freeze": 2, "lora_rank": 2}
    arguments = {"backbone_args": {"drop_path_rate": 0.1, "zero_init_last": False}, "schedule": "constant"}
    module = Classifier(
        "test_resnet", len(data.classes), pretrained=False, lr=0.01, **techniques, **arguments
    )
    trainer = Trainer(max_steps=4, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(module, data)
    assert {group["lr"] for group in trainer.optimizers[0].param_groups} == {0.005, 0.01, 0.03}
    assert module.body.network.bn1.num_batches_tracked == 0

    trainer.save_checkpoint("last.ckpt")
    loaded, images = Classifier.load_from_checkpoint("last.ckpt").eval(), torch.rand(2, 1, 32, 32)
    assert torch.equal(loaded(images), module.eval()(images))
    loaded.to_annotator(data).save("model")
    torch.testing.assert_close(Annotator.load("model").embed(images), module.embed(images))
    assert layout_of(loaded) == layout_of(module)


@pytest.mark.soak
@pytest.mark.parametrize("technique", [*LAYERS, DROP_PATH, LORA])
def test_each_technique_changes_training_and_resumes_exactly_after_a_kill(irmanet, work, technique):
    command = ("train", *SHORT, "recipe.head.epochs=0")
    irmanet(*command, "hydra.run.dir=plain")
    irmanet(*command, technique, "hydra.run.dir=whole")
    kill(*command, technique, EVERY_STEP, "hydra.run.dir=killed", once="killed/checkpoints/previous.ckpt")
    irmanet("resume", "killed")
    assert_same_result(work / "killed", work / "whole")
    top = "layer3.0.conv2.weight"
    assert not backbone_weights(work / "plain")[top].equal(backbone_weights(work / "whole")[top])


@pytest.mark.soak
def test_a_lora_run_on_two_devices_is_extended_exported_and_started_from(irmanet, work):
    command = ("train", *SHORT, "recipe.head.epochs=0", "trainer.max_epochs=1", "recipe.grid=1")
    irmanet(*command, *LAYERS, DROP_PATH, LORA, "trainer.devices=2", "hydra.run.dir=runs/first")
    irmanet("resume", "runs/first", "trainer.max_epochs=2", "trainer.devices=1")
    irmanet("export", "runs/first", "--format", "timm", "--out", "exported")
    irmanet(*command, "model.init=runs/first", "hydra.run.dir=second")
    runs = [file.parents[1] for file in work.glob("runs/*/model/weights.safetensors")]
    first, extended = map(backbone_weights, runs)
    assert first.keys() == extended.keys() == backbone_weights(work / "second").keys()
    changed = {name.partition(".")[0] for name in first if not first[name].equal(extended[name])}
    assert changed == {"layer3", "layer4"}
