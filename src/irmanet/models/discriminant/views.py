"""A frozen backbone's features of the whole radiograph, in a learned metric."""

from typing import cast

import torch
from torch import Tensor, nn

from irmanet.models.backbone import Architecture, Backbone
from irmanet.models.discriminant.metric import Metric

_STORED_NAME = "trunk"  # What saved models call the backbone's weights.


class Views(nn.Module):
    """Shows each channel to the backbone as a picture of its own, and joins the results in a ``Metric``."""

    def __init__(
        self, architecture: Architecture, size: int, grid: int, taps: list[int] | None, views: int, rank: int
    ) -> None:
        super().__init__()
        self.arguments = {
            "architecture": architecture,
            "size": size,
            "grid": grid,
            "taps": taps,
            "views": views,
            "rank": rank,
        }
        self.use(Backbone(architecture, size, grid, taps=taps))
        self.metric = Metric(views * self.backbone.width, rank)

    def use(self, backbone: Backbone) -> None:
        self.add_module(_STORED_NAME, backbone)

    @property
    def backbone(self) -> Backbone:
        return cast(Backbone, self.get_submodule(_STORED_NAME))

    def forward(self, images: Tensor) -> Tensor:
        return self.metric(torch.cat([self.backbone(view) for view in images.split(1, dim=1)], dim=1))
