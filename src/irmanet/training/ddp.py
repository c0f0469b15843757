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
from irmanet.training.lightning_messages import silence_known_messages


class WholeBatchNorm(LayerSync):
    """Lightning's own converter drops the activation that timm keeps inside a normalisation layer.

    Only the copies in DDP's processes are converted. Their weights keep their names, and so go back
    into the plain modules that the Annotator holds.
    """

    def apply(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # The copy ends with its process.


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
