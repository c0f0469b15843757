"""The embeddings of models that earlier releases trained with ``model=discriminant``. None is fitted now."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet.models.backbone import Architecture, Backbone
from irmanet.models.discriminant.packing import can_pack, packed_features
from irmanet.models.discriminant.prototypes import Whitening
from irmanet.models.discriminant.upright import COSINE_FLOOR, CorrectingEmbedder, Upright, corrected
from irmanet.ops.constants import Constants

_STORED_NAME = "trunk"  # What saved models call the backbone's weights.


class Views(nn.Module):
    """Runs the backbone on each channel as a separate view, and whitens the concatenated features."""

    def __init__(
        self,
        architecture: Architecture,
        size: int,
        grid: int,
        taps: list[int] | None,
        views: int,
        rank: int,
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
        self.add_module(_STORED_NAME, Backbone(architecture, size, grid, taps=taps))
        self.metric = Whitening(views * self.backbone.width, rank)

    @property
    def backbone(self) -> Backbone:
        return cast(Backbone, self.get_submodule(_STORED_NAME))

    def forward(self, images: Tensor) -> Tensor:
        return self.metric(torch.cat([self.backbone(view) for view in images.split(1, dim=1)], dim=1))


class Weighting(Constants):
    """How the parts of an embedding are weighted.

    Attributes:
        steepness: The power with which the whole views' weight falls for an unfamiliar image.
        final_weight: The weight of the final embedding, which serves novelty and should hardly move a search.
    """

    steepness: float
    final_weight: float


class Margins(Constants):
    """Thresholds on the margin: the best rotated or inverted prototype's fit over the best upright fit.

    Attributes:
        to_try: Above this margin, the image is embedded both as it is and corrected.
        to_keep: The correction stays if the margin times the ratio of the two fits exceeds this.
        beyond_doubt: From this margin on, only the corrected image is embedded.
    """

    to_try: float
    to_keep: float
    beyond_doubt: float


class WholeAndField(CorrectingEmbedder):
    """Maps a ``ViewsAndField`` input to embeddings of length one.

    An embedding joins the whitened whole views, the whitened field features, and the field's final embedding.

    Args:
        backbone: The arguments of the ``Backbone``.
        views: The number of views of the whole radiograph.
        sizes: The field's side in pixels for the embedding, and for ``upright``.
        ranks: The ranks of the whitenings of the whole views and of the field.
        upright: The arguments of ``Upright``, or None to correct no rotation or inversion.
        whole_weight: The weight of a familiar image's whole views. Its field weighs 1.

    Attributes:
        prototypes: Each class's prototype for the whole views, followed by its prototype for the field.
        familiar_cosine: The whole views count in full from this similarity to their nearest prototype.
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
        self.backbone = Backbone(architecture, size, grid, taps=taps, overviews=True)
        self._views, self._sizes, self._whole_weight = views, sizes, whole_weight
        self._widths = [views * self.backbone.width, self.backbone.field_width]
        self.whole, self.field = map(Whitening, self._widths, ranks)
        self.upright = Upright(**upright) if upright else None
        self.register_buffer("prototypes", torch.zeros(classes, sum(self._widths)))
        self.register_buffer("familiar_cosine", torch.ones(()))

    def embed_and_correct(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        as_given = inputs[:, : self._views + 1]
        if self.upright is None:
            return self.join(self._features(as_given))[0], inputs.new_zeros(inputs.shape[0], dtype=torch.long)
        alterations, margins = self.upright(self._features(as_given[:, -1:], self._sizes[1]))
        embeddings, fits = self._embed_where(margins < self.margins.beyond_doubt, as_given)
        others, other_fits = self._embed_where(margins > self.margins.to_try, corrected(inputs, alterations))
        kept = margins * other_fits > self.margins.to_keep * fits
        return others.where(kept[:, None], embeddings), alterations * kept

    def embed_corrected(self, inputs: Tensor, alterations: Tensor) -> Tensor:
        """Embed the inputs after correcting the given alterations."""
        return self.join(self._features(corrected(inputs, alterations) if self.upright else inputs))[0]

    def join(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Turn concatenated view and field features into embeddings, and their fit to the nearest class."""
        of_views, of_field = features.split(self._widths, dim=1)
        whole, field = self.whole(of_views), self.field(of_field)
        whole_fit, field_fit = (
            (whitened @ prototypes.T).amax(1).clamp(min=self.cosine_floor.value)
            for whitened, prototypes in zip(
                (whole, field), self.prototypes.split(self._widths, 1), strict=True
            )
        )
        familiarity = (whole_fit / self.familiar_cosine).clamp(max=1)
        weight = self._whole_weight * familiarity**self.weighting.steepness
        joint = F.normalize(torch.cat([weight[:, None] * whole, field], dim=1))
        final = self.weighting.final_weight * F.normalize(of_field[:, -self.backbone.final_width :])
        return F.normalize(torch.cat([joint, final], dim=1)), whole_fit * field_fit

    def _embed_where(self, wanted: Tensor, views: Tensor) -> tuple[Tensor, Tensor]:
        """Run ``join`` on the wanted images. Unwanted images get a fit of zero."""
        if torch.compiler.is_exporting():  # A graph cannot pick rows, so it computes them all.
            embeddings, fits = self.join(self._features(views))
            return embeddings, fits * wanted
        fits = self.prototypes.new_zeros(len(views))
        embeddings = fits.new_zeros(len(views), sum(self._widths) + self.backbone.final_width)
        if wanted.any():
            embeddings[wanted], fits[wanted] = self.join(self._features(views[wanted]))
        return embeddings, fits

    def _features(self, views: Tensor, size: int | None = None) -> Tensor:
        """Concatenate the features of any whole views and of the last channel, which is the field."""
        (*whole, field), size = views.split(1, dim=1), size or self._sizes[0]
        if can_pack(self.backbone):
            return packed_features(self.backbone, whole, field, size)
        return torch.cat([*map(self.backbone, whole), self.backbone.field_features(field, size)], dim=1)
