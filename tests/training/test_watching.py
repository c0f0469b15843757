"""What a run shows while it trains: the gradient's norm, speed, memory, and a picture of a batch."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_lightning import Callback

from irmanet.data.drawing import contact_sheet
from irmanet.models.inputs.mixing import Mixing
from irmanet.runs.mlflow import tracker
from irmanet.training import batch_picture, system_metrics
from irmanet.training.batch_picture import BatchPicture
from tests.harness import NETWORK, curves_of
from tests.training.stages import callback, curve, train_stage


class LogNorm(Callback):
    def on_before_optimizer_step(self, trainer, module, _):
        self.log("grad_norm", torch.cat([weight.grad.flatten() for weight in module.parameters()]).norm())


class Clock(Callback):
    """A batch takes a second, and a validation an hour."""

    now = 0

    def on_train_batch_start(self, *_):
        Clock.now += 1

    def on_validation_start(self, *_):
        Clock.now += 3600


def test_a_stage_records_its_gradients_norm_its_speed_without_validation_and_its_memory(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(system_metrics, "perf_counter", lambda: Clock.now)
    train_stage(tmp_path, epochs=3, callbacks={"norm": callback(LogNorm), "clock": callback(Clock)})
    assert curve(tmp_path, "grad_norm") == pytest.approx(curve(tmp_path, "logged/grad_norm")[-2:])
    points = curves_of(tmp_path, system=True)
    speeds = {step: value for (name, step), value in points.items() if name.endswith("images_per_second")}
    assert speeds == {5: 8, 10: 8, 12: 8}
    assert 100 < points["system/stage/peak_memory_megabytes", 12] < 100_000
    assert not (tmp_path / "pictures").exists()  # Feature vectors have no picture.


@pytest.mark.parametrize(
    ("targets", "first", "second"),
    [([0, 1], "hand", "knee"), ([[1, 1], [0, -1]], "hand, knee", "no positive label")],
)
def test_a_mixed_image_is_captioned_with_the_shares_that_it_shows(
    tmp_path, monkeypatch, targets, first, second
):
    tiles = []
    monkeypatch.setattr(
        batch_picture,
        "contact_sheet",
        lambda title, rows: tiles.extend(rows[0]) or contact_sheet(title, rows),
    )
    torch.manual_seed(1)
    white_and_black = torch.tensor([1.0, 0.0]).view(2, 1, 1, 1).repeat(1, 1, 4, 4)
    picture = BatchPicture(tmp_path / "batch.png", "stage")
    picture.take(Mixing(1.0, 0.0)(white_and_black, np.array(targets), torch.from_numpy))
    picture.draw(["hand", "knee"])
    assert len(tiles) == 2
    for tile in tiles:
        shares = {line.partition(": ")[2]: float(line.partition("%")[0]) for line in tile.caption}
        white = tile.pixels.mean() / 2.55
        assert shares == pytest.approx({first: white, second: 100 - white}, abs=1)


class LookIntoMlflow(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            (picture,) = Path("outputs").rglob("artifacts/pictures/batch.png")
            self.log("width", float(Image.open(picture).width))


@pytest.mark.slow
def test_mlflow_has_the_picture_while_the_run_trains(work, irmanet, monkeypatch):
    monkeypatch.setattr(tracker, "_SECONDS_BETWEEN_UPDATES", 0)
    look = f"trainer.callbacks.look._target_={__name__}.LookIntoMlflow"
    irmanet("train", *NETWORK, "recipe.head.epochs=0", "trainer.max_epochs=2", look, "hydra.run.dir=run")
    assert curves_of(work / "run")["finetune/width", 8] > 800


@pytest.mark.gpu
def test_the_gradients_norm_is_without_float16s_loss_scale(tmp_path):
    for precision in ("32-true", "16-mixed"):
        train_stage(tmp_path / precision, epochs=3, lr=1e-6, accelerator="gpu", precision=precision)
    expected = curve(tmp_path / "32-true", "grad_norm")
    assert curve(tmp_path / "16-mixed", "grad_norm") == pytest.approx(expected, rel=0.05)
