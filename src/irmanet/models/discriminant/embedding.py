"""The embeddings of ``experiment=best``: of the whole radiograph, and of it with its exposed field.

The whole radiograph tells similar classes apart best, but only in images like the training images. An
overview of the exposed field is coarser, and travels. Each image gets as much of the first as it is familiar.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet.models.backbone import Architecture, Backbone
from irmanet.models.discriminant.packing import can_pack, packed_features
from irmanet.models.discriminant.prototypes import Metric
from irmanet.models.discriminant.upright import COSINE_FLOOR, Undoing, Upright, undone
from irmanet.ops.constants import Constants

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


class Weighting(Constants):
    """How the parts of an embedding are weighted.

    Attributes:
        steepness: The power with which the whole views' weight falls for an unfamiliar image.
        final_weight: Of the final embedding, which is there for novelty and should hardly move a search.
    """

    steepness: float
    final_weight: float


class Margins(Constants):
    """How many times better a rotated or inverted prototype must fit an image than an upright prototype.

    Attributes:
        to_try: From here the image is embedded both as it is and corrected.
        to_keep: The correction stays if the margin, times the whole views' and the field's, exceeds this.
        beyond_doubt: From here the image is only embedded corrected.
    """

    to_try: float
    to_keep: float
    beyond_doubt: float


class WholeAndField(Undoing):
    """From a ``ViewsAndField`` input to embeddings of length one.

    They hold the whole views in their metric, the field in its own, and the field's final embedding.

    Args:
        backbone: Its arguments.
        views: Of the whole radiograph.
        sizes: The sides of the field's overview, and of the one that ``upright`` takes.
        ranks: Of the two metrics.
        upright: Its arguments, if alterations are undone.
        whole_weight: Of the whole views of a familiar image, beside the 1 of its field.
        pretrained: The backbone itself, in training.

    Attributes:
        prototypes: Each class's direction in the first metric, and then in the second.
        familiar_cosine: Between the whole views and the nearest prototype, from which they count in full.
    """

    prototypes: Tensor
    familiar_cosine: Tensor
    weighting = Weighting(steepness=6, final_weight=0.1)
    margins = Margins(to_try=1.1, to_keep=1.3, beyond_doubt=2.0)
    cosine_floor = COSINE_FLOOR

    def __init__(
        self,
        backbone: dict[str, Any],
        views: int,
        sizes: list[int],
        ranks: list[int],
        classes: int,
        upright: dict[str, int] | None,
        whole_weight: float,
        *,
        pretrained: Backbone | None = None,
    ) -> None:
        super().__init__()
        self.arguments = {
            "backbone": backbone,
            "views": views,
            "sizes": sizes,
            "ranks": ranks,
            "classes": classes,
            "upright": upright,
            "whole_weight": whole_weight,
        }
        architecture, size, grid, taps = (backbone[key] for key in ("architecture", "size", "grid", "taps"))
        self.backbone = pretrained or Backbone(architecture, size, grid, taps=taps, overviews=True)
        self._views, self._sizes, self._whole_weight = views, sizes, whole_weight
        self._widths = [views * self.backbone.width, self.backbone.overview_width]
        self.whole, self.field = map(Metric, self._widths, ranks)
        self.upright = Upright(**upright) if upright else None
        self.register_buffer("prototypes", torch.zeros(classes, sum(self._widths)))
        self.register_buffer("familiar_cosine", torch.ones(()))

    def undoing(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        as_given = inputs[:, : self._views + 1]
        if self.upright is None:
            return self.join(self._features(as_given))[0], inputs.new_zeros(inputs.shape[0], dtype=torch.long)
        alterations, leads = self.upright(self._features(as_given[:, -1:], self._sizes[1]))
        embeddings, fits = self._embed_where(leads < self.margins.beyond_doubt, as_given)
        others, other_fits = self._embed_where(self.worth_trying(leads), undone(inputs, alterations))
        kept = leads * other_fits > self.margins.to_keep * fits
        return others.where(kept[:, None], embeddings), alterations * kept

    def after_undoing(self, inputs: Tensor, alterations: Tensor) -> Tensor:
        """The embeddings, where the alterations are known."""
        return self.join(self._features(undone(inputs, alterations) if self.upright else inputs))[0]

    def worth_trying(self, leads: Tensor) -> Tensor:
        return leads > self.margins.to_try

    def join(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """From the views' features and the overview, end to end, to embeddings and their fit to a class."""
        of_views, overview = features.split(self._widths, dim=1)
        whole, field = self.whole(of_views), self.field(overview)
        whole_fit, field_fit = (
            (own @ prototypes.T).amax(1).clamp(min=self.cosine_floor.value)
            for own, prototypes in zip((whole, field), self.prototypes.split(self._widths, 1), strict=True)
        )
        familiarity = (whole_fit / self.familiar_cosine).clamp(max=1)
        weight = self._whole_weight * familiarity**self.weighting.steepness
        joint = F.normalize(torch.cat([weight[:, None] * whole, field], dim=1))
        final = self.weighting.final_weight * F.normalize(overview[:, -self.backbone.final_width :])
        return F.normalize(torch.cat([joint, final], dim=1)), whole_fit * field_fit

    def _embed_where(self, wanted: Tensor, views: Tensor) -> tuple[Tensor, Tensor]:
        """``join`` for the wanted images. The others have a fit of zero."""
        if torch.compiler.is_exporting():  # A graph cannot pick rows, so it computes them all.
            embeddings, fits = self.join(self._features(views))
            return embeddings, fits * wanted
        fits = self.prototypes.new_zeros(len(views))
        embeddings = fits.new_zeros(len(views), sum(self._widths) + self.backbone.final_width)
        if wanted.any():
            embeddings[wanted], fits[wanted] = self.join(self._features(views[wanted]))
        return embeddings, fits

    def _features(self, views: Tensor, size: int | None = None) -> Tensor:
        """Of any whole views, and the overview of the last, which is the field."""
        (*whole, field), size = views.split(1, dim=1), size or self._sizes[0]
        if can_pack(self.backbone):
            return packed_features(self.backbone, whole, field, size)
        return torch.cat([*map(self.backbone, whole), self.backbone.overview(field, size)], dim=1)
