"""Stops a run with a real signal at an exact moment, which another process could not time."""

import gc
import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from irmanet.cli import main
from irmanet.training.checkpoints import Checkpoints
from tests.harness import drawing, finish

EVERY_STEP = "trainer.checkpoint_seconds=0"


@contextmanager
def before_checkpoint(number, action):
    """Call ``action`` just before this checkpoint is saved, counting from 1."""
    save, saves = Checkpoints.save_checkpoint, []

    def counting(self, *arguments, **options):
        saves.append(self)
        if len(saves) == number:
            action()
        save(self, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoints, "save_checkpoint", counting)
        yield


def interrupt(irmanet, *arguments, at):
    """Run a command in this process, and send it SIGTERM at its checkpoint number ``at``."""
    with (
        before_checkpoint(at, lambda: os.kill(os.getpid(), signal.SIGTERM)),
        pytest.raises(SystemExit) as stop,
    ):
        irmanet(*arguments)
    assert stop.value.code == 128 + signal.SIGTERM


def kill(*arguments, once, sent=signal.SIGKILL):
    """Run a command in a new process, and signal it in its first write after a file matches ``once``."""
    process = multiprocessing.get_context("forkserver").Process(
        target=_run_until, args=(list(map(str, arguments)), Path.cwd(), once, sent)
    )
    process.start()
    assert finish(process) == (-sent if sent == signal.SIGKILL else 128 + sent)


def _run_until(arguments, folder, pattern, sent):
    unsent = [sent]

    def before_rename(event, _):
        if event == "os.rename" and unsent and any(folder.glob(pattern)):
            os.kill(os.getpid(), unsent.pop())

    gc.freeze()  # Or a collection would copy every page of the forked imports.
    os.chdir(folder)
    sys.addaudithook(before_rename)
    with drawing(False):
        sys.exit(main(arguments))


def saved_step(run):
    """The stage and the step of a run's newest checkpoint."""
    checkpoint = torch.load(Path(run, "checkpoints/last.ckpt"), weights_only=True)
    return checkpoint["irmanet"]["stage"], checkpoint["global_step"]
