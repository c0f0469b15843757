"""The curves that depend on the machine: images a second, and peak memory."""

import sys
from time import perf_counter

import psutil
import torch


class Speedometer:
    """Measures images a second by the host's clock, so that no step waits for a GPU.

    Attributes:
        seconds: The time of the batches since the last reading.
    """

    def __init__(self) -> None:
        self.seconds = self._images = self._since = 0.0

    def go_on(self) -> None:
        """Leave out the time since the last batch, which went into a validation or a checkpoint."""
        self._since = perf_counter()

    def count(self, images: float) -> None:
        """Call this after each batch."""
        since, self._since = self._since, perf_counter()
        self.seconds += self._since - since
        self._images += images

    def read(self) -> float:
        """Return the images a second since the last reading."""
        speed, self.seconds, self._images = self._images / self.seconds, 0.0, 0.0
        return speed


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has held: in tensors on a GPU, or else in all."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # Windows lacks it.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
