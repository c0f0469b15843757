"""Watching what a command, and each of its training steps, does on the emulated card."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

from pytorch_lightning.loops import _TrainingEpochLoop

from tests.emulated.emulator import Counts, card
from tests.emulated.rules import COPIES


@dataclass
class Seen:
    """The counts of the whole block, and for each stage those of its steps."""

    whole: Counts
    stages: dict[str, list[Counts]] = field(default_factory=dict)

    def syncs_in_steps(self):
        """The waits in all steps, apart from the copies in a stage's first, which brings in the inputs."""
        syncs = Counter()
        for first, *later in self.stages.values():
            syncs.update({(op, line): n for (op, line), n in first.syncs.items() if op not in COPIES})
            for step in later:
                syncs.update(step.syncs)
        return syncs


@contextmanager
def watching():
    advance = _TrainingEpochLoop.advance

    def watched(loop, fetcher):
        # This spans drawing the batch, its transfer and augmentation, the update and all callbacks.
        with card.watching() as step:
            advance(loop, fetcher)
        seen.stages.setdefault(loop.trainer.lightning_module.stage, []).append(step)

    with card.watching() as whole, mock.patch.object(_TrainingEpochLoop, "advance", watched):
        seen = Seen(whole)
        yield seen
