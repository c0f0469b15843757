"""Predicting in bfloat16. A CPU without it emulates it here, which tiny networks can afford."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

from irmanet import Annotator
from irmanet.archive.prediction_cache import Needs, PredictionCache
from irmanet.core.files import read_csv
from irmanet.errors import IrmanetError
from irmanet.models import bfloat16
from irmanet.models.annotator import annotator, precision
from irmanet.models.annotator.storage import _WithoutRandomWeights
from irmanet.models.backbone import Backbone
from tests.harness import DISCRIMINANT
from tests.models.inputs.test_precision import PrecisionSpy


@contextmanager
def hardware(has_bfloat16):
    with (
        mock.patch.object(annotator, "has_bfloat16", return_value=has_bfloat16),
        mock.patch.object(precision, "has_bfloat16", return_value=has_bfloat16),
        mock.patch.object(precision, "_LEAST_HELD_OUT", 1),
        mock.patch.object(bfloat16, "_LEAST_FLOPS", 0),
    ):
        yield


@pytest.fixture
def model(trained):
    model = Annotator.load(trained("network"))
    model.allow_bfloat16 = True
    with hardware(True):
        yield model


@pytest.fixture(scope="module")
def image(demo_table):
    return demo_table.parent / "images/synthetic-0000.png"


def products(work):
    with PrecisionSpy() as spy:
        work()
    return {dtype for dtype, *_ in spy.seen}


def test_only_the_backbone_of_a_prediction_runs_in_bfloat16(model, image, trained):
    exact = Annotator.load(trained("network"))
    assert products(lambda: model.predict(image)) == {torch.bfloat16, torch.float32}
    assert products(lambda: model(model.inputs(image))) == {torch.float32}
    rounded, usual = (one.predict(image)[0].embedding for one in (model, exact))
    assert 0 < np.linalg.norm(rounded - usual) < 0.05 * np.linalg.norm(usual)
    assert model.fingerprint() == exact.fingerprint()  # So they share their indexes.


def test_other_hardware_and_the_user_get_float32(model, image, tmp_path, monkeypatch):
    model.save(tmp_path / "model")
    loaded = Annotator.load(tmp_path)
    journal = PredictionCache(loaded, Needs(), tmp_path).journal.work
    assert loaded.allow_bfloat16
    with hardware(False):
        assert products(lambda: loaded.predict(image)) == {torch.float32}
    monkeypatch.setenv("IRMANET_PRECISION", "32-true")
    assert products(lambda: loaded.predict(image)) == {torch.float32}
    assert PredictionCache(loaded, Needs(), tmp_path).journal.work != journal
    monkeypatch.setenv("IRMANET_PRECISION", "half")
    with pytest.raises(IrmanetError, match="Use auto or 32-true"):
        loaded.predict(image)


def test_weights_are_cast_once_and_again_after_a_change(model, image):
    before, cast = model.predict(image)[0].embedding, model.predicting_embed
    assert model.predicting_embed is cast
    with torch.no_grad():
        next(model.embed.parameters()).neg_()
    assert not np.allclose(model.predict(image)[0].embedding, before, rtol=0.1)


def test_a_depthwise_network_and_a_tiny_input_stay_in_float32():
    with _WithoutRandomWeights():
        cases = [("test_resnet", 256), ("test_resnet", 48), ("test_efficientnet", 160)]
        gains = [bfloat16.gains_from_bfloat16(Backbone(name, size, 1)) for name, size in cases]
    assert gains == [True, False, False]


@pytest.mark.parametrize("noise", [0.01, 0.03])
def test_few_images_estimate_the_share_of_labels_that_change(model, noise):
    random = torch.Generator().manual_seed(0)
    logits, errors = torch.randn(2, 20_000, len(model.classes), generator=random)
    logits, errors = 3 * logits, noise * errors
    true = (logits.argmax(1) != (logits + errors).argmax(1)).float().mean().item()
    estimate = precision.share_changed(model, logits[:200].softmax(1), errors[-16:])
    assert true / 2 < estimate < true * 2
    assert precision.share_changed(model, logits[:200].softmax(1), errors[-16:] * torch.nan) == 1


@pytest.mark.slow
def test_a_runs_test_predictions_are_those_of_predict(work, irmanet, demo_table):
    with hardware(True), mock.patch.object(precision, "_MOST_CHANGED", 1):
        irmanet("train", *DISCRIMINANT, "split.folds=2", "hydra.run.dir=run")
        irmanet("ensemble", "run", "--out", "folds")
        for folder in (work / "run", work / "folds"):
            rows = read_csv(folder / "predictions.csv")
            model = Annotator.load(folder)
            found = model.predict([next(demo_table.parent.rglob(f"{row['image_id']}*")) for row in rows])
            assert model.allow_bfloat16
            assert [one.label for one in found] == [row["prediction"] for row in rows]
            assert [one.confidence for one in found] == pytest.approx(
                [float(row["confidence"]) for row in rows], abs=1e-4
            )


@pytest.mark.slow
@pytest.mark.parametrize(("most", "overrides"), [(-1, ()), (1, ("trainer.precision=32-true",))])
def test_a_failed_check_or_the_trainers_precision_keeps_float32(work, irmanet, most, overrides):
    with hardware(True), mock.patch.object(precision, "_MOST_CHANGED", most):
        irmanet("train", *DISCRIMINANT, *overrides, "hydra.run.dir=run")
    assert not Annotator.load("run").allow_bfloat16


@pytest.mark.gpu
def test_a_gpu_checks_bfloat16_and_predicts_in_it(work, irmanet, image):
    with hardware(True), mock.patch.object(precision, "_MOST_CHANGED", 1):
        irmanet("train", *DISCRIMINANT, "trainer.accelerator=gpu", "hydra.run.dir=run")
        model = Annotator.load("run", "cuda")
        rounded = model.predict(image)[0].embedding
    with hardware(False):
        assert 0 < np.linalg.norm(rounded - model.cpu().predict(image)[0].embedding) < 0.3
