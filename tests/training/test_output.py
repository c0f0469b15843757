"""What training writes to a terminal and to a file."""

import io
import logging
import re
import warnings
from contextlib import redirect_stderr

import pytest
import torch
from pytorch_lightning.utilities import rank_zero_info

from irmanet.cli import main
from irmanet.core import terminal
from irmanet.core.signals import Interrupted
from irmanet.training.checkpoints import StageCheckpoint
from irmanet.training.modules import Autoencoder
from tests.harness import AUTOENCODER, NETWORK, curves_of, finish, start, state_of, wait_until

DDP = ("trainer.accelerator=cpu", "trainer.devices=2")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.slow
@pytest.mark.parametrize("hardware", [(), DDP], ids=["one", "ddp"])
def test_a_log_file_gets_one_plain_line_for_each_epoch_and_none_from_lightning(work, hardware):
    arguments = (*NETWORK, *hardware, "recipe.head.epochs=0", "hydra.run.dir=run")
    assert finish(start("train", *arguments, cwd=work)) == 0
    log, curves = (work / "log").read_bytes().decode(), curves_of(work / "run")
    assert not re.search(r"[\r\x1b]|\wWarning|PU available|Trainer|Tip|distributed", log), log
    assert re.findall(r"^finetune: epoch (\d)/3, .*train_loss=(\S+), .*val_loss=(\S+)$", log, re.M) == [
        (str(epoch), *(f"{curves[f'finetune/{part}_loss', 4 * epoch]:.4g}" for part in ("train", "val")))
        for epoch in (1, 2, 3)
    ]


def test_a_terminal_shows_the_whole_stage_and_its_validation_also_after_a_resume(work, monkeypatch):
    def stop(self, trainer, module):
        if trainer.current_epoch == 2:
            raise Interrupted(2)

    with monkeypatch.context() as patch:
        patch.setattr(StageCheckpoint, "on_train_epoch_start", stop)
        with pytest.raises(Interrupted):
            main(["train", *NETWORK, "recipe.head.epochs=0", "hydra.run.dir=run"])
    with redirect_stderr(Terminal()) as screen:
        assert main(["resume", "run"]) == 0
    bars = re.findall(r"\rfinetune \|.*?\| ([^\r]*)", screen.getvalue())
    assert bars[0].startswith("8/12")
    assert re.match(r"12/12.*val_loss=\d.*val_accuracy=\d", bars[-1])
    assert "epoch" not in screen.getvalue()


def test_long_work_writes_plain_lines_to_a_file_and_short_work_nothing(capsys, monkeypatch):
    with terminal.progress("reading", 2) as bar:
        bar.update()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(terminal, "_SECONDS_PER_LINE", 1e-6)
    for total, line in ((2, r"reading: 1/2 images, \S+ left\n"), (None, r"reading: 1 images\n")):
        with terminal.progress("reading", total) as bar:
            bar.update()
        assert re.fullmatch(line, capsys.readouterr().err)


def test_only_known_messages_of_lightning_are_silenced(work, irmanet, monkeypatch, caplog):
    def misuse(self):
        self.log("whole_number", torch.tensor(1))
        rank_zero_info("Something new")

    monkeypatch.setattr(Autoencoder, "on_validation_epoch_end", misuse)
    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("lightning_fabric"), "propagate", True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        irmanet("train", *AUTOENCODER)
    from_lightning = {str(warning.message) for warning in caught if "lightning" in warning.filename}
    assert len(from_lightning) == 1
    assert "needs to be floating" in from_lightning.pop()
    assert {record.message for record in caplog.records if "lightning" in record.name} == {"Something new"}


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_written_under_ddp_is_one_message(work):
    process = start("train", *NETWORK, *DDP, "recipe.head.epochs=0", "hydra.run.dir=run", cwd=work)
    wait_until((work / "run/config.yaml").exists)
    (work / "run/checkpoints").write_text("A file is in the folder's place.")
    assert finish(process) == 1
    assert "checkpoints" in state_of(work / "run")["error"]
    assert "Traceback" not in (work / "log").read_text()
