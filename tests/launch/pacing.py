"""A callback that holds training at one step, so that a test can stop it there without timing."""

import time
from pathlib import Path

from pytorch_lightning import Callback

from irmanet.core.signals import stop_request


class Hold(Callback):
    """Waits in the second epoch until it is told to stop, or the file ``go`` is in the working folder."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 5 and not Path("go").exists():
            Path(f"held-{trainer.global_rank}").touch()
            while not (stop_request.received or Path("go").exists()):
                time.sleep(0.1)
            if stop_request.received:
                Path("stopped").touch()


def hold(folder):
    """Return the override that adds the callback to runs in this working folder."""
    (folder / "pacing.py").write_text(Path(__file__).read_text())
    return "trainer.callbacks.hold._target_=pacing.Hold"
