"""Running a module over many rows."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from irmanet.core.terminal import progress
from irmanet.ops import true_float32

# On a CPU, small batches of images are faster, since their feature maps stay in its cache.
_CPU_PIXELS, _GPU_PIXELS = 2**18, 2**22


@torch.no_grad()
@true_float32()
def infer(module: nn.Module, rows: np.ndarray, device: torch.device, task: str) -> Tensor:
    """The module's output for every row, on the CPU.

    Always in float32, so that a saved model repeats a run's predictions on other hardware.
    """
    module.to(device).eval()
    batch_size = 256
    if rows.ndim == 4:
        pixels = _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS
        batch_size = min(256, max(1, pixels // math.prod(rows.shape[2:])))
    outputs = torch.empty(0)
    with progress(task, len(rows)) as bar:
        for start in range(0, len(rows), batch_size):
            batch = module(torch.tensor(rows[start : start + batch_size], device=device))
            if start == 0:
                outputs = torch.empty(len(rows), *batch.shape[1:])
            outputs[start : start + batch_size] = batch
            bar.update(len(batch))
    return outputs
