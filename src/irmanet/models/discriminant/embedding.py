"""The embedding of ``experiment=best``: whitened features from one pass through a frozen backbone."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet import ops
from irmanet.models.backbone import Backbone
from irmanet.models.discriminant.prototypes import NearestPrototype, Whitening
from irmanet.models.discriminant.upright import CorrectingEmbedder, Upright, corrected, inverted


def features_of(backbone: Backbone, views: Tensor, size: int) -> Tensor:
    """From ``(B, views, S, S)`` to each view's pooled maps and final embedding, concatenated."""
    return torch.cat([backbone.field_features(view, size, True) for view in views.split(1, dim=1)], dim=1)


def width_of(backbone: Backbone) -> int:
    """The number of features of one view."""
    return backbone.width + (backbone.final_width if backbone.taps else 0)


class Summary(NamedTuple):
    """Takes the features that say least about position: the last tap's mean map, and the final embedding."""

    channels: int
    cells: int
    final_width: int

    @classmethod
    def of(cls, backbone: Backbone) -> Self:
        cells, final_width = backbone.grid**2, backbone.final_width
        return cls((backbone.field_width - final_width) // cells, cells, final_width)

    @property
    def width(self) -> int:
        return self.channels + self.final_width

    def parts(self, features: Tensor) -> list[Tensor]:
        """Return the mean map, if the backbone has taps, and the final embedding."""
        start, final = features.shape[1] - self.final_width, features[:, -self.final_width :]
        if not self.channels:
            return [final]
        cells = features[:, start - self.channels * self.cells : start].unflatten(1, (-1, self.cells))
        return [cells.mean(2), final]


class WhitenedFeatures(CorrectingEmbedder):
    """Maps inputs to embeddings of length one: the whitened features, and then the unwhitened ``Summary``.

    The unwhitened summary serves the flags.

    ``upright`` reads the same features. Only an image that seems rotated or inverted is embedded again,
    corrected, and the correction stays if both heads together clearly prefer it.

    Args:
        backbone: The arguments of the ``Backbone``.
        views: The number of channels, each of which the backbone sees by itself.
        rank: The rank of the whitening.
        upright: The arguments of ``Upright``, or None to correct no rotation or inversion.
        padded: Whether the inputs are padded with black.
        least_margin: A correction stays if the margin of ``upright``, times the factor by which it raises
            the cosine to the nearest class, exceeds this.
        summary_weight: The weight of the unwhitened summary, which should hardly move a search.
        map_weight: The weight of the mean map in the summary, where the final embedding weighs 1.
        pretrained: An existing backbone to use, in training.
    """

    def __init__(
        self,
        backbone: dict[str, Any],
        views: int,
        rank: int,
        classes: int,
        upright: dict[str, int] | None,
        padded: bool,
        least_margin: float,
        summary_weight: float,
        map_weight: float,
        *,
        pretrained: Backbone | None = None,
    ) -> None:
        super().__init__()
        self.arguments = {
            "backbone": backbone,
            "views": views,
            "rank": rank,
            "classes": classes,
            "upright": upright,
            "padded": padded,
            "least_margin": least_margin,
            "summary_weight": summary_weight,
            "map_weight": map_weight,
        }
        architecture, size, grid, taps = (backbone[key] for key in ("architecture", "size", "grid", "taps"))
        self.backbone = pretrained or Backbone(architecture, size, grid, taps=taps, overviews=True)
        self._summary = Summary.of(self.backbone)
        width = views * width_of(self.backbone)
        self.classifier = NearestPrototype(Whitening(width, rank), torch.zeros(classes, width))
        self.upright = Upright(**upright) if upright else None
        self._padded, self._least_margin = padded, least_margin
        self._summary_weight, self._map_weight = summary_weight, map_weight

    def embed_and_correct(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        def second_pass(rows: Tensor | slice, alterations: Tensor) -> Tensor:
            return self._features(inputs[rows], alterations)

        features, alterations = self.corrected_features(self._features(inputs), second_pass)
        return self.of_features(features), alterations

    def embed_corrected(self, inputs: Tensor, alterations: Tensor) -> Tensor:
        """Embed the inputs after correcting the given alterations."""
        return self.of_features(self._features(inputs, alterations))

    def corrected_features(
        self, features: Tensor, second_pass: Callable[[Any, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Replace the features of altered images, and return the number of each image's alteration too.

        Args:
            second_pass: From an index of rows, and their alterations, to their corrected features.
        """
        if self.upright is None:
            return features, features.new_zeros(features.shape[0], dtype=torch.long)
        alterations, margins = self.upright(features[:, -self.backbone.field_width :])
        if torch.compiler.is_exporting():  # A graph cannot pick rows, so it computes them all.
            others = second_pass(slice(None), alterations)
        elif len(tried := alterations.nonzero()[:, 0]):
            others = features.index_copy(0, tried, second_pass(tried, alterations[tried]))
        else:
            return features, alterations
        floor = self.upright.cosine_floor.value
        before, after = (self.classifier.cosines(one).amax(1).clamp(min=floor) for one in (features, others))
        kept = (alterations > 0) & (margins * after > self._least_margin * before)
        return others.where(kept[:, None], features), alterations * kept

    def of_features(self, features: Tensor) -> Tensor:
        *maps, final = map(F.normalize, self._summary.parts(features))
        # A middle block shows unseen anatomy better than the final embedding does.
        summary = F.normalize(torch.cat([*(self._map_weight * one for one in maps), final], dim=1))
        return F.normalize(
            torch.cat([self.classifier.metric(features), self._summary_weight * summary], dim=1)
        )

    def _features(self, inputs: Tensor, alterations: Tensor | None = None) -> Tensor:
        views = ops.to_unit(inputs)
        if alterations is not None:
            views = corrected(torch.cat([views, inverted(views, self._padded)], dim=1), alterations)
        return features_of(self.backbone, views, self.backbone.size)
