"""DDP: how its processes start and stop, and batch normalisation across them."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager

from pytorch_lightning.plugins import LayerSync
from pytorch_lightning.strategies import DDPStrategy
from timm.layers import convert_sync_batchnorm
from torch import nn
from torch.multiprocessing import ProcessRaisedException

from irmanet.errors import IrmanetError, explain
from irmanet.training.lightning_internals import silence_known_messages


class WholeBatchNorm(LayerSync):
    """Converts to synchronised batch normalisation with timm's converter.

    Lightning's converter drops the activation that timm keeps inside a normalisation layer. Only the copies
    in DDP's processes are converted. Their weights keep their names, and so fit the Annotator's modules.
    """

    def apply(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # The copy ends with its process.


class SpawnedDDP(DDPStrategy):
    """DDP that is spawned for one stage, so that no other process repeats the sweep, test or logging."""

    def __init__(self) -> None:
        super().__init__(start_method="spawn", find_unused_parameters=True)

    def setup_environment(self) -> None:
        silence_known_messages()  # A spawned process inherits no filters.
        super().setup_environment()


def stop_processes() -> None:
    for process in multiprocessing.active_children():
        process.terminate()


class ErrorPipe:
    """Carries an error's message to the parent process, to which torch passes only a traceback's text."""

    def __init__(self) -> None:
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)

    @contextmanager
    def sending(self) -> Iterator[None]:
        """In a DDP process, send the message of an expected error to the parent."""
        try:
            yield
        except Exception as error:
            if message := explain(error):
                self._writer.send(message)
            raise

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """In the parent, raise a message as an ``IrmanetError``. A bug sends none and keeps its traceback."""
        with self._reader, self._writer:
            try:
                yield
            except ProcessRaisedException as error:
                if self._reader.poll():
                    raise IrmanetError(self._reader.recv()) from error
                raise
