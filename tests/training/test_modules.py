"""The LightningModules under a user's own Trainer."""

import copy
import shutil

import numpy as np
import pytest
import timm
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import BackboneFinetuning, ModelCheckpoint
from sklearn.metrics import accuracy_score, f1_score
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from irmanet import Annotator
from irmanet.errors import IrmanetError
from irmanet.training import Autoencoder, Classifier, MLPHead, RadiographDataModule
from tests.harness import AUTOENCODER, NETWORK
from tests.training.stages import CLASSES, ROWS
from tests.training.subclasses import Negated, OwnHead, Projecting

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:.*no `val_dataloader`")

TINY = {"backbone": "test_resnet", "pretrained": False}


def trainer(**flags):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    saves = any(isinstance(one, ModelCheckpoint) for one in flags.get("callbacks", []))
    return Trainer(**{"accelerator": "cpu", "enable_checkpointing": saves} | quiet | flags)


def loader(inputs=ROWS, targets=CLASSES, batch_size=16):
    return DataLoader(TensorDataset(torch.as_tensor(inputs), torch.as_tensor(targets)), batch_size)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def images(tmp_path_factory, warm):
    root = warm(tmp_path_factory.mktemp("images")) / "outputs"
    return RadiographDataModule.from_overrides(*NETWORK, "scheme=anatomical", f"output_root={root}")


@pytest.fixture(scope="module")
def vectors(tmp_path_factory, warm):
    root = warm(tmp_path_factory.mktemp("vectors")) / "outputs"
    return RadiographDataModule.from_overrides(*AUTOENCODER, "scheme=anatomical", f"output_root={root}")


def assert_annotates_alike(module, data, folder):
    """The saved model's probabilities are the module's, at a fitted temperature."""
    module.to_annotator(data).save(str(folder))
    saved = Annotator.load(folder, "cpu")
    predictions = saved.predict([data.dataset.records[at].path for at in data.split.test])
    ours = torch.cat(trainer().predict(module, data))
    assert [one.label for one in predictions] == [data.classes[at] for at in ours.argmax(1)]
    temperature = saved.calibration.temperature
    assert temperature != 1
    assert saved.limits is not None
    theirs = torch.tensor([list(one.probabilities.values()) for one in predictions])
    torch.testing.assert_close(theirs, (ours.log() / temperature).softmax(1), atol=1e-4, rtol=0)


def test_a_subclass_trains_reloads_offline_and_becomes_a_model(images, tmp_path, monkeypatch, irmanet):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **rest: create(name, **rest))
    module = Projecting("test_resnet", len(images.classes), weight=np.float32(0.25), note=tmp_path, lr=0.01)
    (fitting := trainer(max_epochs=2)).fit(module, images)
    names = {f"{split}_{name}" for split in ("train", "val") for name in ("loss", "accuracy", "spread")}
    assert set(fitting.callback_metrics) == names
    fitting.save_checkpoint(file := tmp_path / "own.ckpt")
    assert torch.load(file, weights_only=True)["optimizer_states"][0]["state"]

    monkeypatch.setattr(timm, "create_model", create)  # Offline, pretrained weights would now be an error.
    loaded = Projecting.load_from_checkpoint(file, weights_only=True)
    assert (loaded.weight, loaded.lr, loaded.hparams.note) == (0.25, 0.01, str(tmp_path))
    assert trainer().test(loaded, images, verbose=False) == trainer().test(module, images, verbose=False)
    assert_annotates_alike(loaded, images, model := tmp_path / "model")
    assert loaded.training
    paths = [images.dataset.records[at].path for at in images.split.test[:3]]
    irmanet("index", model, *paths, "--out", tmp_path / "index")
    assert paths[1].name in irmanet("search", model, paths[0], "--index", tmp_path / "index").out


def test_an_mlp_keeps_its_autoencoders_scale_and_encoder(vectors, tmp_path):
    autoencoder = Autoencoder(vectors.input_shape[0], [16])
    trainer(max_epochs=1).fit(autoencoder, vectors)
    features = torch.from_numpy(vectors.rows[vectors.train])
    torch.testing.assert_close(autoencoder.scale.mean, features.mean(0))
    assert autoencoder(features).shape == features.shape
    assert set(trainer().test(autoencoder, vectors, verbose=False)[0]) == {"test_loss", "test_mae"}
    mlp = MLPHead.from_autoencoder(autoencoder, len(vectors.classes), hidden=[8], lr=0.03)
    (fitting := trainer(max_epochs=2)).fit(mlp, vectors)
    fitting.save_checkpoint(tmp_path / "mlp.ckpt")
    loaded = MLPHead.load_from_checkpoint(tmp_path / "mlp.ckpt")
    assert torch.equal(loaded.train().embed(features), autoencoder.eval().embed(features))
    assert_annotates_alike(loaded, vectors, tmp_path / "model")


def test_the_scale_is_also_fitted_when_the_trainer_gets_only_a_loader(vectors):
    module = Autoencoder(vectors.input_shape[0], [4])
    trainer(max_steps=1).fit(module, vectors.train_dataloader())
    torch.testing.assert_close(module.scale.mean, torch.from_numpy(vectors.rows[vectors.train]).mean(0))


def test_a_classifier_takes_grey_or_colour_images_at_their_own_size():
    module, sides = Classifier(**TINY, num_classes=3).eval(), []
    module.body.network.conv1.register_forward_pre_hook(lambda _, given: sides.append(given[0].shape[2:]))
    grey = torch.rand(2, 1, 40, 56)
    assert torch.equal(module.embed(grey), module.embed(grey.expand(-1, 3, -1, -1)))
    assert (module(grey).shape, set(sides)) == ((2, 3), {(40, 56)})
    assert Classifier("test_vit", 3, pretrained=False).eval()(grey).shape == (2, 3)


@pytest.mark.parametrize("name", ["inception_v3", "inception_resnet_v2"])
def test_the_inceptions_train_with_their_auxiliary_loss(name):
    with torch.device("meta"):
        module = Classifier(name, num_classes=6, pretrained=False)
        step = module.shared_step(torch.empty(2, 1, 299, 299), torch.zeros(2, dtype=torch.long))
    assert (step["logits"].shape, step["embeddings"].shape) == ((2, 6), (2, module.embedding_width))
    assert torch.autograd.grad(step["loss"], module.auxiliary.layers.fc.weight)[0].shape == (6, 768)


def test_a_subclasss_forward_is_what_trains():
    module, images, targets = Negated(**TINY, num_classes=2).eval(), torch.rand(2, 1, 32, 32), torch.arange(2)
    assert torch.equal(module.shared_step(images, targets)["embeddings"], module.embed(1 - images))


def test_the_test_metrics_are_scikit_learns_and_count_an_untrained_class_as_wrong():
    module, targets = MLPHead(8, 2).eval(), np.where(np.arange(64) < 20, -100, CLASSES)
    logits, known = module(torch.from_numpy(ROWS)).detach(), targets >= 0
    expected = {
        "test_accuracy": accuracy_score(targets, logits.argmax(1)),
        "test_f1": f1_score(targets[known], logits.argmax(1)[known], average="macro"),
        "test_loss": F.cross_entropy(logits, torch.from_numpy(targets)).item(),
    }
    assert trainer().test(module, loader(targets=targets), verbose=False)[0] == pytest.approx(expected)


def test_several_labels_are_learnt_and_unknown_ones_ignored():
    targets = (ROWS[:, :3] > 0).astype(np.int64)
    given = np.where(np.arange(64)[:, None] % 4 == np.arange(3), -1, targets)
    module = MLPHead(8, 3, [], multilabel=True, lr=0.3)
    trainer(max_steps=24).fit(module, loader(targets=given))
    assert trainer().test(module, loader(targets=targets), verbose=False)[0]["test_f1"] > 0.85


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_an_epochs_curves_include_the_steps_before_a_checkpoint(vectors, tmp_path):
    def curves(start=None, **flags):
        torch.manual_seed(0)
        module = MLPHead(vectors.input_shape[0], len(vectors.classes), [], lr=0.03)
        (fitting := trainer(max_epochs=1, **flags)).fit(module, vectors, ckpt_path=start)
        return {name: float(value) for name, value in fitting.callback_metrics.items()}

    whole = curves(callbacks=[ModelCheckpoint(tmp_path, "third", every_n_train_steps=3)])
    assert curves(tmp_path / "third.ckpt") == pytest.approx(whole)


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, *_):
        self.seen.append(trainer.optimizers[0].param_groups[0]["lr"])
        trainer.should_stop = len(self.seen) == 9


@pytest.mark.parametrize(
    "length", [{"max_epochs": 2}, {"max_steps": 8}, {"max_steps": 4, "accumulate_grad_batches": 2}]
)
def test_the_schedule_spans_the_trainers_length(length):
    trainer(**length, callbacks=[rates := Rates()]).fit(MLPHead(8, 2, [], schedule="cosine", lr=1), loader())
    assert (len(rates.seen), max(rates.seen)) == (8, 1)
    assert 0 < rates.seen[-1] < 0.15


def test_without_an_end_the_rate_is_constant():
    trainer(max_epochs=-1, callbacks=[rates := Rates()]).fit(MLPHead(8, 2, [], schedule="cosine"), loader())
    assert rates.seen == [1e-3] * 9


def test_accumulated_gradients_outlive_the_buffers_of_a_cuda_graph(monkeypatch):
    def trained(mode):
        module, outputs = MLPHead(8, 2, []), []
        weight, module.compile_mode = module.head[1][0].weight, mode
        # As in a graph's replay, each forward pass overwrites the memory of the first gradient.
        weight.register_post_accumulate_grad_hook(lambda _: outputs.append(weight.grad))

        def replay(*_):
            for output in outputs:
                output.fill_(torch.nan)

        module.body.register_forward_pre_hook(replay)
        trainer(max_steps=1, accumulate_grad_batches=2).fit(module, loader())
        return weight

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert trained("default").isnan().all()
    assert trained("reduce-overhead").isfinite().all()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda data: Classifier("resnet_18", 2), "backbone=resnet_18: timm has no such network"),
        (lambda data: Classifier("test_resnet", 2), "random weights with pretrained=False"),
        (lambda data: Classifier({"module": {"_target_": "a.B"}}, 2), "backbone is a name in timm"),
        (lambda data: Classifier(**TINY, num_classes=2, auxiliary_loss=0.4), "needs inception_v3 or"),
        (lambda data: Classifier(**TINY, num_classes=2)(torch.rand(1, 32, 32)), r"not \(1, 32, 32\)"),
        (lambda data: MLPHead(8, 2, optimiser="adam"), "optimiser='adam' is none of adamw"),
        (lambda data: MLPHead(8, 1), "a softmax needs two classes"),
        (
            lambda data: trainer(max_steps=1).fit(Classifier(**TINY, num_classes=99), data),
            "needs num_classes=10 ",
        ),
        (lambda data: trainer(max_steps=1).fit(Autoencoder(8), data), "Add model=autoencoder"),
        (lambda data: Autoencoder(8).to_annotator(data), "MLPHead.from_autoencoder"),
        (lambda data: Negated(**TINY, num_classes=len(data.classes)).to_annotator(data), "holds no code"),
        (lambda data: OwnHead(**TINY, num_classes=len(data.classes)).to_annotator(data), "holds no code"),
    ],
)
def test_a_mistake_is_explained(images, attempt, message):
    with pytest.raises(IrmanetError, match=message):
        attempt(images)


def test_a_checkpoint_refuses_other_classes_and_test_images_that_it_has_seen(images, tmp_path):
    fresh = Classifier(**TINY, num_classes=len(images.classes))
    (fitting := trainer(max_steps=1)).fit(copy.deepcopy(fresh), images)
    fitting.save_checkpoint(file := tmp_path / "own.ckpt")
    module, renamed, resplit = Classifier.load_from_checkpoint(file), copy.copy(images), copy.copy(images)
    renamed.classes, resplit.test = images.classes[::-1], images.train[:3]
    with pytest.raises(IrmanetError, match="learnt other classes"):
        module.to_annotator(renamed)
    for tested, path in ((module, None), (fresh, file)):
        with pytest.raises(IrmanetError, match="validated on 3 of"):
            trainer().test(tested, resplit, ckpt_path=path)
    trainer(max_steps=1).fit(module, renamed)
    assert module.to_annotator(renamed).classes[0] == images.classes[-1]


def test_a_module_refuses_other_inputs_than_it_learnt_from(images):
    trainer(max_steps=1).fit(module := Classifier(**TINY, num_classes=len(images.classes)), images)
    other = copy.copy(images)
    other.prepare = copy.deepcopy(images.prepare)
    other.prepare.arguments["size"] *= 2
    with pytest.raises(IrmanetError, match="learnt from inputs with other"):
        module.to_annotator(other)


def test_a_step_may_return_a_plain_number():
    class Weighted(MLPHead):
        def shared_step(self, inputs, targets):
            return super().shared_step(inputs, targets) | {"weight": 0.25}

    (fitting := trainer(max_epochs=1)).fit(Weighted(ROWS.shape[1], 9), loader(), loader())
    assert (fitting.callback_metrics["train_weight"], fitting.callback_metrics["val_weight"]) == (0.25, 0.25)


def test_a_classifier_says_that_a_batch_has_no_targets():
    with pytest.raises(IrmanetError, match="got no targets"):
        trainer(max_steps=1).fit(MLPHead(4, 2), DataLoader(torch.ones(8, 4), batch_size=4))


def test_a_subclass_that_fixes_arguments_beside_its_kwargs_reloads(tmp_path):
    class Fixed(MLPHead):
        def __init__(self, weight=0.1, **kwargs):
            super().__init__(ROWS.shape[1], dropout=0.5, lr=0.1, **kwargs)
            self.weight = weight

    (fitting := trainer(max_steps=1)).fit(module := Fixed(0.3, num_classes=9, hidden=[4]), loader())
    fitting.save_checkpoint(file := tmp_path / "own.ckpt")
    loaded = Fixed.load_from_checkpoint(file)
    assert (loaded.weight, loaded.hparams) == (0.3, module.hparams)
    with pytest.raises(TypeError, match="multiple values"):
        Fixed.load_from_checkpoint(file, dropout=0.1)


def test_the_accuracy_counts_on_in_true_bfloat16():
    module, inputs = MLPHead(4, 2, hidden=[], encoder=None).eval(), torch.ones(600, 4)
    batches = loader(inputs, module(inputs).argmax(1), batch_size=1)
    assert trainer(precision="bf16-true").test(module, batches, verbose=False)[0]["test_accuracy"] == 1


def test_lightnings_backbone_finetuning_works_under_a_users_trainer(images):
    module = Classifier(**TINY, num_classes=len(images.classes))
    before = next(module.body.parameters()).clone()
    trainer(max_epochs=2, callbacks=[BackboneFinetuning(1)]).fit(module, images)
    assert not torch.equal(before, next(module.body.parameters()))


def test_a_finished_runs_checkpoint_says_what_to_open_instead(trained):
    with pytest.raises(IrmanetError, match=r"Annotator\.load\(RUN\)"):
        Classifier.load_from_checkpoint(trained("network") / "checkpoints/last.ckpt")


def test_saving_replaces_nothing_but_a_saved_model(trained, tmp_path):
    annotator = Annotator.load(trained("autoencoder"))
    for _ in range(2):
        annotator.save(tmp_path / "model")
    (notes := tmp_path / "model/notes.txt").write_text("mine")
    for target in (notes, notes.parent, tmp_path):
        with pytest.raises(IrmanetError, match="Name a new folder"):
            annotator.save(target)
    assert notes.read_text() == "mine"


def test_a_checkpoint_needs_no_folder_of_weights(tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), folder := tmp_path / "weights")
    module = Classifier(f"local-dir:{folder}", 2)
    (fitting := trainer(max_steps=1)).fit(module, loader(torch.rand(4, 1, 32, 32), CLASSES[:4]))
    fitting.save_checkpoint(tmp_path / "own.ckpt")
    shutil.rmtree(folder)
    loaded = Classifier.load_from_checkpoint(tmp_path / "own.ckpt")
    torch.testing.assert_close(loaded.state_dict(), module.state_dict())


@pytest.mark.soak
def test_ddp_trains_a_network_with_layers_that_pooling_skips(images):
    module = Classifier("mobilenetv3_small_050", len(images.classes), pretrained=False)
    trainer(max_epochs=2, devices=2, strategy="ddp_spawn").fit(module, images)
    assert module.head[-1].weight.any()
