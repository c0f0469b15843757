"""Batch normalisation over the whole batch, when DDP divides it among GPUs."""

from pytorch_lightning.plugins import LayerSync
from timm.layers import convert_sync_batchnorm
from torch import nn


class WholeBatchNorm(LayerSync):
    """Lightning's own converter drops the activation that timm keeps inside a normalisation layer.

    Only the copies in DDP's processes are converted. Their weights keep their names, and so go back
    into the plain modules that the Annotator holds.
    """

    def apply(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # The copy ends with its process.
