"""A frozen backbone's features, which every scheme, seed and fold shares."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from irmanet.errors import IrmanetError
from irmanet.methods.stages import Runner, Stage
from irmanet.models.backbone import Backbone, native_size
from irmanet.models.inference import infer
from irmanet.settings import Settings
from irmanet.tensor_files import Tensors

BACKBONE_SEED = "trunk"  # Another name would give stored seeds other first weights.
_IMAGES_A_STAGE = 1024  # A few minutes on a CPU, which is the most that a kill should lose.


class Network(Settings):
    """A network of timm's, by its name with or without a tag for weights."""

    name: str
    pretrained: bool

    @property
    def architecture(self) -> str:
        return self.name.partition(".")[0]

    def backbone(
        self, size: int, grid: int = 1, centre: float = 1.0, taps: Sequence[int] | None = None
    ) -> Backbone:
        weights = self.name if self.pretrained else None
        return Backbone(self.architecture, size, grid, centre, list(taps) if taps else None, weights=weights)


@lru_cache
def try_network(network: Network, size: int, taps: tuple[int, ...] | None = None) -> None:
    """Fetch the weights, and see that the network takes images of this size."""
    native_size(network.name)
    try:
        backbone = network.backbone(size, taps=taps).eval()
        with torch.no_grad():
            width = backbone(torch.zeros(1, 1, size, size)).shape[1]
    except IrmanetError:
        raise
    except Exception as error:  # timm's networks have no common way to refuse.
        raise IrmanetError(f"{network.name} does not work on input.size={size}: {error}") from error
    if width != backbone.width:
        raise IrmanetError(
            f"{network.name} gives {width} features where timm states {backbone.width}. Choose another model."
        )


def frozen_features(
    runner: Runner, backbone: Backbone, images: np.ndarray, key: object, mirror: np.ndarray | None = None
) -> Tensor:
    """The features of all images or, given ``mirror``, of the mirror images of those at these positions.

    Args:
        key: What identifies the backbone and the images.
    """

    def work(positions: np.ndarray, task: str) -> Tensors:
        rows = images[positions] if mirror is None else images[positions][..., ::-1].copy()
        return {"vectors": infer(backbone, rows, runner.device, task)}

    positions = np.arange(len(images)) if mirror is None else mirror
    features = torch.empty(len(positions), backbone.width)
    for start in range(0, len(positions), _IMAGES_A_STAGE):
        part = positions[start : start + _IMAGES_A_STAGE]
        stage = Stage("features", [key, mirror is None, part.tolist()], shared=True)
        task = f"frozen features {start + 1}-{start + len(part)} of {len(positions)}"
        features[start : start + len(part)] = runner.compute(stage, partial(work, part, task))["vectors"]
    return features
