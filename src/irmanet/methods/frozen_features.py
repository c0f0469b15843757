"""A frozen backbone's features, which every scheme, seed and fold shares."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from irmanet.methods.stages import Runner, Stage
from irmanet.models.backbone import Backbone
from irmanet.models.inference import infer
from irmanet.tensor_files import Tensors

_IMAGES_A_STAGE = 1024  # A few minutes on a CPU, which is the most that a kill should lose.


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
