"""Annotates one shard in a process of its own, which worker.py starts."""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from irmanet.archive.prediction_cache import Needs, PredictionCache
from irmanet.core.files import read_json
from irmanet.core.signals import stop_with_parent
from irmanet.core.terminal import log, progress
from irmanet.data.readers.images import UnreadableImageError
from irmanet.errors import IrmanetError, explain
from irmanet.launch.worker import SHARD_FILES, SHARD_FINISHED
from irmanet.models.annotator import Annotator


class Order(NamedTuple):
    """The settings that all shards share. They go on the command line, since they name trusted code."""

    model: str
    trust: list[str]
    needs: Needs
    work: str

    @classmethod
    def parse(cls, text: str) -> "Order":
        model, trust, needs, work = json.loads(text)
        return cls(model, trust, Needs(*needs), work)


def run_shard(folder: Path, order: Order) -> None:
    annotator = Annotator.load(order.model, trust=order.trust)
    kept = PredictionCache(annotator, order.needs, folder)
    if kept.journal.work != order.work:
        raise IrmanetError(f"The model in {order.model} has changed since the command began.")
    files = list(map(Path, read_json(folder / SHARD_FILES)))
    if not any(map(os.path.exists, files)):
        raise IrmanetError(f"This machine sees none of the shard's files, such as {files[0]}. Is it mounted?")
    with progress("annotating", len(files)) as bar:
        for result in kept.annotate(files):
            if isinstance(result, UnreadableImageError):
                log(str(result))
            bar.update()
    (folder / SHARD_FINISHED).touch()


if __name__ == "__main__":
    stop_with_parent()
    try:
        run_shard(Path(sys.argv[1]), Order.parse(sys.argv[2]))
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        sys.exit(message)
