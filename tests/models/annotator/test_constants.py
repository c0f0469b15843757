"""A saved model answers by the constants that it was trained with, whatever the defaults are now."""

import json
import shutil

import numpy as np
import pytest
import torch

from irmanet import Annotator
from irmanet.data.dataset import read_source
from irmanet.data.readers.images import read_working_copy
from irmanet.data.sources import TableSource
from irmanet.models.inputs.cache import InputCache
from irmanet.models.inputs.field import ViewsAndField
from irmanet.ops.constants import constants_of


def retuned(constants):
    """Each constant changed a lot. Odd windows stay odd."""
    return {name: value + 2 if isinstance(value, int) else value**0.5 for name, value in constants.items()}


def retune_defaults(model, monkeypatch):
    """Change the default of every constant that the model has, as a later release might."""
    for key, values in constants_of(model).items():
        path, _, name = key.rpartition(".")
        part = type(model.get_submodule(path))
        monkeypatch.setattr(part, name, getattr(part, name).model_copy(update=retuned(values)))


def answers(model, images):
    found = model.predict(images)
    return [(p.label, p.flag, p.undone, p.probabilities, p.embedding.tolist()) for p in found]


@pytest.fixture(scope="module")
def images(demo_table):
    """Test images: as it is, rotated, and inverted on a collimated plate."""
    plain, rotated, small = map(read_working_copy, sorted(demo_table.parent.rglob("*.png"))[12:15])
    return [plain, np.rot90(rotated).copy(), np.invert(np.pad(small, ((10, 70), (60, 20))))]


@pytest.mark.parametrize("method", ["network", "forest", "best"])
def test_new_defaults_change_neither_a_saved_models_answers_nor_its_identity(
    trained, images, monkeypatch, method
):
    before = Annotator.load(trained(method))
    expected = answers(before, images), before.fingerprint()
    retune_defaults(before, monkeypatch)
    after = Annotator.load(trained(method))
    assert (answers(after, images), after.fingerprint()) == expected


@pytest.mark.parametrize(
    ("method", "key"),
    [
        ("network", "prepare.filters"),
        ("forest", "prepare.sift"),
        ("forest", "calibration.probability_floor"),
        ("best", "prepare.field_search"),
        ("best", "prepare.stretch"),
    ],
)
def test_a_model_with_other_stored_constants_is_another_model(trained, images, tmp_path, method, key):
    file = shutil.copytree(trained(method) / "model", tmp_path / "model") / "annotator.json"
    description = json.loads(file.read_text())
    description["constants"][key] = retuned(description["constants"][key])
    file.write_text(json.dumps(description))
    usual, other = Annotator.load(trained(method)), Annotator.load(tmp_path)
    assert answers(other, images) != answers(usual, images)
    assert other.fingerprint() != usual.fingerprint()


def test_the_stored_margin_decides_what_is_corrected(trained, images, tmp_path):
    assert Annotator.load(trained("best")).predict(images[1])[0].undone == "turned left"
    file = shutil.copytree(trained("best") / "model", tmp_path / "model") / "annotator.json"
    description = json.loads(file.read_text())
    description["embed"]["arguments"]["least_margin"] = 1e9
    file.write_text(json.dumps(description))
    assert Annotator.load(tmp_path).predict(images[1])[0].undone is None


def test_an_ensemble_stores_its_members_constants(trained, images, irmanet, work, monkeypatch):
    irmanet("ensemble", trained("best"), trained("autoencoder"), "--out", "both")
    before = Annotator.load("both")
    expected = answers(before, images)
    retune_defaults(before, monkeypatch)
    assert answers(Annotator.load("both"), images) == expected


def test_a_heat_map_uses_the_stored_filters(trained, images):
    model = Annotator.load(trained("network"))
    usual = model.explain(images[0], model.classes[0])[0].heat
    model.prepare.filters = model.prepare.filters.model_copy(update={"clahe_tiles": 2})
    assert not np.allclose(model.explain(images[0], model.classes[0])[0].heat, usual)


def test_retuned_inputs_get_other_cache_keys(demo_table, tmp_path, monkeypatch):
    dataset = read_source(TableSource(name="table", file=demo_table), tmp_path)
    cache, prepare = InputCache(tmp_path, dataset, torch.device("cpu")), ViewsAndField([], [], 32, False)
    usual = cache.key(prepare)
    retune_defaults(prepare, monkeypatch)
    assert cache.key(prepare) != usual
