import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from irmanet.data.dataset import read_source
from irmanet.data.readers.images import read_working_copy
from irmanet.data.sources import DemoSource
from irmanet.launch.hydra.overrides import packaged
from irmanet.models.inputs.augmentation import AugmentSettings
from irmanet.models.inputs.cache import InputCache
from irmanet.models.inputs.features import FeatureVectors
from irmanet.models.inputs.prepare import InputSettings, Layer, SquareImages
from irmanet.ops import to_bytes
from irmanet.training.batches import Rows
from irmanet.training.datamodule import RadiographDataModule

INPUTS = ("original", "clahe", "nlmeans", "layered", "padded", "padded_layered")


def prepare(name, **changes):
    settings = InputSettings(**{**packaged("input", name), **changes})
    return SquareImages(settings.channels(), settings.paddings, 40)


def cache_in(folder):
    dataset = read_source(DemoSource(name="demo", images=24, seed=0), folder)
    return dataset, InputCache(folder, dataset, torch.device("cpu"))


@pytest.fixture
def computed(monkeypatch):
    """The name of the layer, for each image that a filter is run on."""
    names, apply = [], Layer.apply
    monkeypatch.setattr(
        Layer,
        "apply",
        lambda self, batch, *rest: names.extend([self.name] * len(batch)) or apply(self, batch, *rest),
    )
    return names


def test_six_inputs_compute_each_layer_once_and_equal_the_uncached(tmp_path, computed):
    rows = {name: cache_in(tmp_path)[1].rows(prepare(name)) for name in INPUTS}
    assert sorted(computed) == ["clahe"] * 24 + ["nlmeans"] * 24
    original = torch.from_numpy(read_working_copy(cache_in(tmp_path)[0].records[8].path))[None]
    for name in INPUTS:
        np.testing.assert_array_equal(rows[name][8], prepare(name)([original])[0])
    layers = np.concatenate([rows[name] for name in ("original", "nlmeans", "clahe")], axis=1)
    np.testing.assert_array_equal(rows["layered"], layers)
    assert len({rows[name].tobytes() for name in INPUTS}) == 6


def test_the_cache_notices_another_setting_and_another_picture(tmp_path, computed):
    dataset, cache = cache_in(tmp_path)
    before = cache.rows(prepare("clahe"))
    assert not np.array_equal(cache.rows(prepare("clahe", clahe_limit=0.05)), before)
    computed.clear()
    Image.open(dataset.records[3].path).rotate(180).save(dataset.records[3].path)
    after = cache_in(tmp_path)[1].rows(prepare("clahe"))
    assert computed == ["clahe"]
    assert np.flatnonzero((after != before).any((1, 2, 3))).tolist() == [3]


@pytest.mark.parametrize("name", ["radon", "hog", "raw"])
def test_blank_images_give_finite_features_of_the_stated_width(name):
    features = FeatureVectors({**packaged("features", name), "size": 32})
    vectors = features(
        [torch.zeros(1, 40, 20, dtype=torch.uint8), torch.full((1, 30, 30), 255, dtype=torch.uint8)]
    )
    assert vectors.shape == (2, features.features.width)
    assert vectors.isfinite().all()


def batches(count, batch_size=8, rows=None, **more):
    rows = (
        np.random.default_rng(0).integers(0, 256, (count, 3, 32, 32), dtype=np.uint8)
        if rows is None
        else rows
    )
    return RadiographDataModule.for_stage(
        rows, np.arange(count), np.arange(count), np.arange(0), batch_size=batch_size, seed=0, **more
    )


@given(st.integers(2, 70), st.integers(2, 20), st.integers(1, 3))
def test_an_epoch_shows_every_image_and_no_process_gets_a_lone_one(count, batch_size, ranks):
    data = batches(count, batch_size)
    shares = [[draw.positions for draw in data.draws(0, 0, rank, ranks)] for rank in range(ranks)]
    assert all(len(share) == data.steps_per_epoch for share in shares)
    assert all(len(positions) >= 2 for share in shares for positions in share)
    seen = np.concatenate([positions for share in shares for positions in share])
    assert set(seen) == set(range(count))
    assert ranks > 1 or len(seen) == count


def test_balanced_sampling_draws_a_rare_class_as_often_as_a_common_one():
    targets = (np.arange(2000) < 100).astype(int)
    data = RadiographDataModule.for_stage(
        targets, targets, np.arange(2000), targets[:0], batch_size=50, seed=0, sampling="balanced"
    )
    assert np.mean([targets[draw.positions] for draw in data.draws(0)]) == pytest.approx(0.5, abs=0.04)


def test_an_image_is_mirrored_exactly_when_its_class_is():
    twins = np.where(np.arange(40) < 30, np.arange(40) + 100, -1)
    data = batches(40, batch_size=40, mirror_targets=twins)
    draw = next(data.draws(0))
    inputs, targets = on_device(data, draw)
    for position, image, target in zip(
        draw.positions, to_bytes(inputs).numpy(), targets.tolist(), strict=True
    ):
        assert target in (position, twins[position])
        np.testing.assert_array_equal(image, data.rows[position][..., :: 1 if target == position else -1])
    assert targets.min() >= 0
    assert 5 < (targets >= 100).sum() < 25


def on_device(data, draw, device="cpu"):
    return data.load(draw, torch.device(device))


def test_a_step_is_the_same_whatever_came_before_it():
    data = batches(30, augment=AugmentSettings(**packaged("augment")).build(32, 3))
    whole_epoch = [on_device(data, draw)[0] for draw in data.draws(1)]
    assert torch.equal(on_device(data, next(data.draws(1, start=2)))[0], whole_epoch[2])
    assert not torch.equal(on_device(data, next(data.draws(2, start=2)))[0], whole_epoch[2])


def test_default_augmentation_never_mirrors():
    bright_left = torch.zeros(64, 1, 32, 32)
    bright_left[..., :12] = 1
    changed = AugmentSettings(**packaged("augment")).build(32)(bright_left)
    assert not torch.equal(changed, bright_left)
    assert (changed[..., :16].sum((1, 2, 3)) > changed[..., 16:].sum((1, 2, 3))).all()


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bytes_reach_the_device_and_are_augmented_there(device):
    data = batches(16, augment=AugmentSettings(**packaged("augment")).build(32, 3))
    draw = next(data.draws(0))
    assert Rows(data.rows, True).take(draw.positions, torch.device(device)).dtype == torch.uint8
    inputs, targets = on_device(data, draw, device)
    assert (inputs.device.type, inputs.dtype, targets.device.type) == (device, torch.float32, device)


def test_other_processes_map_the_cache_instead_of_copying_it(tmp_path):
    rows = cache_in(tmp_path)[1].rows(prepare("original"))
    sent = pickle.dumps(batches(24, rows=rows))
    assert len(sent) < rows.nbytes / 4
    np.testing.assert_array_equal(pickle.loads(sent).rows, rows)
