"""``trainer.monitor``, and the curves of AUROC and the IRMA error."""

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from sklearn.metrics import roc_auc_score
from torchmetrics import MeanSquaredError

from irmanet.errors import IrmanetError
from irmanet.irma import Scheme, irma_error
from irmanet.training.curves import logged_metrics
from irmanet.training.extensions import check_monitors
from irmanet.training.modules import MLPHead
from irmanet.training.monitor import monitored
from irmanet.training.scores import image_errors, macro_auroc
from irmanet.training.settings import Length
from tests.training.stages import CLASSES, ROWS, VAL, callback, curve, train_stage, validation_loss
from tests.training.test_callbacks import settings_with


@pytest.mark.parametrize("multilabel", [False, True])
def test_auroc_is_scikit_learns_mean_over_the_classes_with_positives_and_negatives(multilabel):
    rng = np.random.default_rng(0)
    for _ in range(4):
        probabilities = rng.random((20, 5)).round(1)  # With ties.
        targets = rng.integers(-1, [2, 2, 2, 1, 0], (20, 5)) if multilabel else rng.choice([0, 2, 3], 20)
        truths = targets if multilabel else np.eye(5)[targets]
        known = [(true[true >= 0], p[true >= 0]) for true, p in zip(truths.T, probabilities.T, strict=True)]
        expected = np.mean([roc_auc_score(*pair) for pair in known if len(set(pair[0])) == 2])
        assert macro_auroc(probabilities, targets) == pytest.approx(expected)
    assert macro_auroc(probabilities[:1], targets[:1]) is None


def test_the_error_of_class_numbers_is_that_of_their_codes():
    codes = ["1121-127-700-500", "1121-120-200-700", "1123-211-500-000"]
    truths, given = np.random.default_rng(0).integers(3, size=(2, 30))
    expected = [irma_error(codes[true], codes[other]) for true, other in zip(truths, given, strict=True)]
    assert image_errors(Scheme(name="irma"), codes, truths, given).tolist() == expected


def test_keep_best_ends_on_the_highest_auroc(tmp_path):
    module = train_stage(tmp_path, keep="best", monitor="val_auroc", patience=2)
    areas = curve(tmp_path, "val_auroc")
    assert np.argmax(areas) == len(areas) - 3 != np.argmin(curve(tmp_path))
    scores = module.eval()(torch.from_numpy(ROWS[VAL])).softmax(1)[:, 1].detach()
    assert roc_auc_score(CLASSES[VAL], scores) == pytest.approx(max(areas))
    assert not logged_metrics(tmp_path / "curves.csv", ["stage"])


@pytest.mark.soak
def test_under_ddp_the_auroc_is_that_of_all_images_and_draws_no_advice(tmp_path, capfd):
    module = train_stage(tmp_path, epochs=1, devices=2)
    scores = module.eval()(torch.from_numpy(ROWS[VAL])).softmax(1)[:, 1].detach()
    assert curve(tmp_path, "val_auroc") == pytest.approx([roc_auc_score(CLASSES[VAL], scores)])
    assert "sync_dist" not in capfd.readouterr().err


class PeakInSecondEpoch(Callback):
    def __init__(self, name, in_validation):
        self.name, self.in_validation = name, in_validation

    def on_validation_epoch_end(self, trainer, module):
        if self.in_validation:
            self.log(self.name, float(trainer.current_epoch == 1))

    def on_train_epoch_end(self, trainer, module):
        if not self.in_validation:
            self.log(self.name, float(trainer.current_epoch == 1))


@pytest.mark.parametrize(("name", "in_validation"), [("mine", False), ("val_auroc", True)])
def test_a_users_value_is_monitored_wherever_and_as_whatever_it_is_logged(tmp_path, name, in_validation):
    mine = {"mine": callback(PeakInSecondEpoch, name=name, in_validation=in_validation)}
    options = {"monitor": name, "monitor_mode": "max", "keep": "best", "patience": 1, "ema": 0.9}
    module = train_stage(tmp_path, callbacks=mine, **options)
    assert curve(tmp_path, name) == [0, 1, 0]
    assert validation_loss(module) == pytest.approx(curve(tmp_path)[1], rel=1e-5)
    assert logged_metrics(tmp_path / "curves.csv", ["stage"]) == {f"logged/stage/{name}": 1}


def test_a_name_that_nothing_logs_is_refused_after_the_first_epoch(tmp_path):
    with pytest.raises(IrmanetError, match=r"nothing logs that name\. Choose from .*val_auroc, val_loss"):
        train_stage(tmp_path, keep="best", monitor="val_typo", monitor_mode="min")


def test_without_users_code_it_is_refused_before_training():
    settings = settings_with().model_copy(update={"monitor": "val_irma_error_mean"})
    check_monitors(settings, {"finetune": True}, True, False, Scheme(name="irma"))
    with pytest.raises(IrmanetError, match=r"Choose from .*val_axis_error_mean"):
        check_monitors(settings, {"finetune": True}, True, False, Scheme(name="anatomical"))


class WithBrier(MLPHead):
    def configure_metrics(self, split):
        return {"brier": MeanSquaredError()}


def test_the_direction_is_known_or_asked_for():
    def direction(name, mode=None):
        return monitored(Length(max_epochs=1, monitor=name, monitor_mode=mode), module).higher_is_better

    module = WithBrier(4, 2)
    assert [direction(name) for name in ("val_brier", "val_irma_error_mean", "train_accuracy")] == [0, 0, 1]
    assert direction("val_my_loss", "max")
    with pytest.raises(IrmanetError, match=r"monitor_mode=min or max.*val_brier"):
        direction("val_my_loss")
    with pytest.raises(IrmanetError, match="would seek the worst val_auroc"):
        direction("val_auroc", "min")
    module.stage = "fold1/autoencoder"
    assert monitored(Length(max_epochs=1, monitor="val_auroc"), module) == ("val_loss", False)
