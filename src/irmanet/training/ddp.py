"""DDP's processes: how they start and stop, and how a user's mistake in one gets back to the parent."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager

from pytorch_lightning.strategies import DDPStrategy
from torch.multiprocessing import ProcessRaisedException

from irmanet.errors import IrmanetError, explain
from irmanet.training.lightning_messages import silence_known_messages


class SpawnedDDP(DDPStrategy):
    """Spawned for one stage alone, so no other process repeats the sweep, the test or the logging."""

    def __init__(self) -> None:
        super().__init__(start_method="spawn", find_unused_parameters=True)

    def setup_environment(self) -> None:
        silence_known_messages()  # A spawned process inherits no filters.
        super().setup_environment()


def stop_processes() -> None:
    for process in multiprocessing.active_children():
        process.terminate()


class ErrorPipe:
    """Carries an error's message to the parent, which gets only a traceback's text from torch."""

    def __init__(self) -> None:
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Around work in one of DDP's processes."""
        try:
            yield
        except Exception as error:
            if message := explain(error):
                self._writer.send(message)
            raise

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Around the training, in the parent. A bug sends nothing, and so keeps its traceback."""
        with self._reader, self._writer:
            try:
                yield
            except ProcessRaisedException as error:
                if self._reader.poll():
                    raise IrmanetError(self._reader.recv()) from error
                raise
