"""``RadiographDataModule`` and ``RadiographDataset`` in a user's own code."""

import copy
import os
import pickle
import random
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.tuner import Tuner
from torch.utils.data import DataLoader

from irmanet import Annotator
from irmanet.core.files import read_csv, write_csv
from irmanet.data.sources import TableSource
from irmanet.data.splits import SplitSettings
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.launch.hydra.overrides import packaged
from irmanet.models.inputs.prepare import InputSettings
from irmanet.training import RadiographDataModule, RadiographDataset
from irmanet.training.batches import evaluation_draws
from tests.harness import AUTOENCODER, NETWORK
from tests.training import user_code
from tests.training.user_code import STILL, TINY, Recorder, positions

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def trainer(**flags):
    return Trainer(**{**QUIET, "enable_checkpointing": False, "max_epochs": 2, **flags})


@pytest.fixture(scope="module")
def built(tmp_path_factory, warm):
    with chdir(warm(tmp_path_factory.mktemp("datamodule"))):
        return RadiographDataModule.from_overrides(*TINY)


@pytest.fixture
def augmented(built, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy.copy(built)


@pytest.fixture
def data(augmented):
    augmented.augment = augmented.mirror_targets = None
    return augmented


def epochs(data, module):
    return [positions(data, batches) for (split, _), batches in module.batches.items() if split == "train"]


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize(("method", "overrides"), [("network", NETWORK), ("autoencoder", AUTOENCODER)])
def test_the_split_classes_and_inputs_are_those_of_the_command(trained, work, method, overrides):
    data, model = RadiographDataModule.from_overrides(*overrides), Annotator.load(trained(method))
    names = dict(zip((r.id for r in data.dataset.records), data.split.names(len(data.rows)), strict=True))
    assert names == {row["image_id"]: row["split"] for row in read_csv(trained(method) / "split.csv")}
    assert data.classes == list(model.classes)
    assert data.prepare.arguments == model.prepare.arguments
    inputs, targets = next(iter(data.train_dataloader()))
    assert (inputs.shape[1:], inputs.dtype, targets.dtype) == (data.input_shape, torch.float32, torch.int64)
    assert inputs.ndim == {"network": 4, "autoencoder": 2}[method]


def test_building_and_training_leave_the_callers_state_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = Recorder()
    before = generators(), dict(os.environ)
    data = RadiographDataModule.from_overrides(*TINY, "data.images=24", "input.padding=noise")
    assert (generators(), dict(os.environ)) == before
    assert not GlobalHydra.instance().is_initialized()
    assert [path.relative_to(tmp_path) for path in Path.cwd().glob("*/*")] == [Path("outputs/cache")]
    trainer(max_epochs=1).fit(module, data)
    assert generators() == before[0]
    assert f"{len(data.train)} training, {len(data.val)} validation and {len(data.test)} test" in str(data)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"accumulate_grad_batches": 3, "num_sanity_val_steps": -1, "val_check_interval": 0.5},
        {"reload_dataloaders_every_n_epochs": 1, "precision": "64-true"},
    ],
)
def test_each_epoch_is_whole_and_in_a_new_order(data, flags):
    trainer(max_epochs=3, **flags).fit(module := Recorder(), data)
    seen = epochs(data, module)
    assert [sorted(epoch) for epoch in seen] == [data.train.tolist()] * 3
    assert len(set(map(tuple, seen))) == 3


def test_a_limited_epoch_takes_new_images_and_an_overfitted_one_the_same(data):
    for flag, distinct in {"limit_train_batches": 2, "overfit_batches": 1}.items():
        trainer(**{flag: 2}).fit(module := Recorder(), data)
        seen = epochs(data, module)
        assert [len(epoch) for epoch in seen] == [16, 16]
        assert len(set(map(frozenset, seen))) == distinct


def test_a_range_test_a_peek_and_a_second_fit_cut_no_epoch_short(data):
    def peek(trainer, *_):
        next(iter(trainer.datamodule.train_dataloader()))
        next(iter(trainer.train_dataloader))

    module, first = Recorder(), trainer(callbacks=[LambdaCallback(on_train_batch_end=peek)])
    Tuner(first).lr_find(module, datamodule=data, num_training=6, update_attr=False)
    module.batches.clear()
    first.fit(module, data)
    first.fit_loop.max_epochs = 3
    first.fit(module, data)
    trainer(max_epochs=1).fit(other := Recorder(), data)
    seen = epochs(data, module) + epochs(data, other)
    assert [sorted(epoch) for epoch in seen] == [data.train.tolist()] * 4
    assert len(set(map(tuple, seen[:3]))) == 3


def test_resuming_goes_on_with_the_very_next_batch_under_any_global_seed(augmented, monkeypatch):
    def images(module):
        return [x for (split, _), batches in module.batches.items() if split == "train" for x, _ in batches]

    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    saver = ModelCheckpoint("steps", "{step}", save_top_k=-1, every_n_train_steps=1)
    trainer(callbacks=[saver], enable_checkpointing=True).fit(whole := Recorder(), augmented)
    trainer(max_epochs=1, enable_checkpointing=True, default_root_dir="epoch").fit(Recorder(), augmented)
    trainer(max_steps=2, enable_checkpointing=True, default_root_dir="cut").fit(Recorder(), augmented)
    monkeypatch.setenv("PL_GLOBAL_SEED", "8")
    stops = [(step, f"steps/step={step}.ckpt") for step in (2, 4, 5)]
    for step, file in [*stops, (4, *Path("epoch").rglob("*.ckpt"))]:
        trainer().fit(resumed := Recorder(), augmented, ckpt_path=file, weights_only=True)
        torch.testing.assert_close(images(resumed), images(whole)[step:], rtol=0, atol=0)
    trainer(max_steps=4, max_epochs=-1).fit(
        cut := Recorder(), augmented, ckpt_path=next(Path("cut").rglob("*.ckpt"))
    )
    torch.testing.assert_close(images(cut), images(whole)[2:4], rtol=0, atol=0)
    trainer(max_steps=1).fit(other := Recorder(), augmented)
    assert not torch.equal(images(other)[0], images(whole)[0])


def test_loaders_yield_tensors_without_a_trainer_and_without_the_datamodule(data):
    trainer().fit(module := Recorder(), data.train_dataloader(), data.val_dataloader())
    trainer().validate(module, data, verbose=False)
    seen = [*epochs(data, module), *(positions(data, data.train_dataloader()) for _ in range(2))]
    assert [sorted(epoch) for epoch in seen] == [data.train.tolist()] * 4
    assert len(set(map(tuple, seen))) == 4
    for loader, expected in ((data.val_dataloader(), data.val), (data.test_dataloader(), data.test)):
        assert positions(data, loader) == expected.tolist()
        assert (len(loader), len(loader.dataset)) == (len(list(loader)), len(expected))


def test_untrained_classes_are_tested_and_unlabelled_images_only_predicted(archive):
    kinds = {"train": ["a", "b", "a", ""], "val": ["b", "", "new"], "test": ["b", "new", "", "a"]}
    labels = [(split, kind) for split, names in kinds.items() for kind in names]
    images = sorted(archive.parent.rglob("*.png"))
    write_csv(archive, ("image", "split", "kind"), [(x, *y) for x, y in zip(images, labels, strict=False)])
    settings = (
        TableSource(name="table", file=archive, patient="none"),
        Scheme(name="column", column="kind"),
        InputSettings(**{**packaged("input", "original"), "size": 32}),
        SplitSettings(**packaged("split")),
    )
    data = RadiographDataModule(*settings)
    targets = {name: RadiographDataset(data, name).targets.tolist() for name in (*kinds, "predict")}
    assert targets == {"train": [0, 1, 0], "val": [1], "test": [1, -100, 0], "predict": [1, -100, -100, 0]}
    assert RadiographDataset(RadiographDataModule(*settings, unlabelled=True)).targets.tolist() == [
        0,
        1,
        0,
        -100,
    ]
    trainer().test(module := Recorder(), data, verbose=False)
    assert module.batches["test", 0][0][1].tolist() == targets["test"]
    assert torch.cat(trainer().predict(module, data)).shape == (4, 16)


def test_several_labels_are_a_row_of_targets(archive):
    images = sorted(archive.parent.rglob("*.png"))[:20]
    write_csv(archive, ("image", "a", "b"), [(x, at % 2, at % 3 - 1) for at, x in enumerate(images)])
    table = ("data=table", f"data.file={archive}", "data.patient=none", "split.validation=0", *TINY[2:])
    data = RadiographDataModule.from_overrides(*table, "scheme=multilabel", "scheme.columns=[a,b]")
    assert (data.classes, list(data.val_dataloader())) == (["a", "b"], [])
    targets = torch.cat([targets for _, targets in data.test_dataloader()])
    assert targets.tolist() == [[at % 2, at % 3 - 1] for at in data.test]


@pytest.mark.parametrize(
    ("overrides", "arguments", "message"),
    [
        (["input.sise=64"], {}, "Did you mean input.size"),
        (["seed=1,2"], {}, "describe a sweep"),
        ([["seed=1"]], {}, "a string of its own"),
        (["model=forest"], {}, "trains no network"),
        (TINY, {"fold": 2}, "not between 1 and 1"),
        ([*TINY, "recipe.mirror=true", "augment.flip=true"], {}, "contradicts recipe.mirror"),
    ],
)
def test_mistakes_are_refused(work, overrides, arguments, message):
    with pytest.raises(IrmanetError, match=message):
        RadiographDataModule.from_overrides(*overrides, **arguments)


def test_the_data_is_checked_as_for_the_command(archive):
    next(archive.parent.rglob("*.png")).write_bytes(b"no picture")
    with pytest.raises(IrmanetError, match="1 of 48 images cannot be read"):
        RadiographDataModule.from_overrides("data=table", f"data.file={archive}")


def test_a_dataset_serves_workers_without_copying_the_cache(data):
    dataset = RadiographDataset(data, "test", transform=torch.neg)
    sent = pickle.dumps(dataset)
    assert len(sent) < data.rows.nbytes / 10
    loader = DataLoader(pickle.loads(sent), data.batch_size, num_workers=1, multiprocessing_context="fork")
    expected = [[-images, targets] for images, targets in data.test_dataloader()]
    torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


@given(st.integers(0, 40), st.integers(2, 9), st.integers(1, 5))
def test_processes_get_equally_many_batches_and_each_image_once(count, batch_size, ranks):
    shares = [evaluation_draws(np.arange(count), batch_size, rank, ranks) for rank in range(ranks)]
    assert len(set(map(len, shares))) == 1
    assert all(len(draw.positions) for share in shares for draw in share)
    seen = sorted(at for share in shares for draw in share for at in draw.positions)
    assert seen == sorted([*range(count)] * (ranks if count < ranks else 1))


@pytest.mark.parametrize(
    "strategy",
    [pytest.param("ddp", marks=pytest.mark.slow), pytest.param("ddp_spawn", marks=pytest.mark.soak)],
)
def test_under_ddp_each_epoch_is_whole_and_each_test_image_counts_once(work, strategy):
    subprocess.run([sys.executable, user_code.__file__, strategy], check=True, timeout=600)
    data = RadiographDataModule.from_overrides(*TINY, *STILL)

    def seen(file, *key):
        return [at for rank in (0, 1) for at in positions(data, torch.load(f"{file}-{rank}.pt")[key])]

    assert sorted(seen("training", "train", 0)) == sorted(seen("training", "train", 1)) == data.train.tolist()
    assert seen("training", "train", 0) != seen("training", "train", 1)
    assert sorted(seen("training", "val", 1)) == data.val.tolist()
    (key,) = [key for key in torch.load("batches-0.pt") if key[0] == "test"]
    assert sorted(seen("batches", *key)) == data.test.tolist()
    assert torch.load("metrics.pt")[0]["brightness"] == pytest.approx(data.rows[data.test].mean() / 255)
