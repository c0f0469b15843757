"""A frozen backbone's features, which every scheme, seed and fold shares."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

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
    if mirror is None:
        return features_at(
            runner, backbone, backbone.width, np.arange(len(images)), images.__getitem__, key, True
        )
    return features_at(runner, backbone, backbone.width, mirror, lambda at: images[at][..., ::-1], key, False)


def features_at(
    runner: Runner,
    network: nn.Module,
    width: int,
    positions: np.ndarray,
    images_at: Callable[[np.ndarray], np.ndarray],
    *key: object,
) -> Tensor:
    """The features of the images that ``images_at`` makes of these positions, and that ``key`` identifies."""

    def work(part: np.ndarray, task: str) -> Tensors:
        return {"vectors": infer(network, np.ascontiguousarray(images_at(part)), runner.device, task)}

    features = torch.empty(len(positions), width)
    for start in range(0, len(positions), _IMAGES_A_STAGE):
        part = positions[start : start + _IMAGES_A_STAGE]
        stage = Stage("features", [*key, part.tolist()], shared=True)
        task = f"frozen features {start + 1}-{start + len(part)} of {len(positions)}"
        features[start : start + len(part)] = runner.compute(stage, partial(work, part, task))["vectors"]
    return features
