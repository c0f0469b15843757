"""The embedding of ``experiment=best``: whitened features from one pass through a frozen backbone."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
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

    def __call__(self, features: Tensor) -> Tensor:
        return torch.cat(self.parts(features), dim=1)


class TwoWhitenings(nn.Module):
    """Joins a whitening of all features with one of their summary.

    The pooled maps tell similar classes apart best. The summary depends less on how an image was made and
    framed, and in one whitening with the maps it would hardly count.
    """

    def __init__(self, whole: Whitening, coarse: Whitening, summary: Summary, coarse_weight: float) -> None:
        super().__init__()
        self.whole, self.coarse, self._summary, self._coarse_weight = whole, coarse, summary, coarse_weight

    def forward(self, features: Tensor) -> Tensor:
        coarse = self._coarse_weight * self.coarse(self._summary(features))
        return F.normalize(torch.cat([self.whole(features), coarse], dim=1))


Prototypes = NearestPrototype[TwoWhitenings]


class WhitenedFeatures(CorrectingEmbedder):
    """Maps inputs to embeddings of length one: the whitened features, and then the unwhitened ``Summary``.

    The unwhitened summary serves the flags.

    ``upright`` reads the same features. Only an image that seems rotated or inverted is embedded again,
    corrected, and the correction stays if it brings the image nearer to a prototype.

    Args:
        backbone: The arguments of the ``Backbone``.
        views: The number of channels, each of which the backbone sees by itself.
        ranks: The ranks of the two whitenings.
        upright: The arguments of ``Upright``, or None to correct no rotation or inversion.
        padded: Whether the inputs are padded with black.
        least_margin: The margin of ``upright`` above which a correction is tried.
        coarse_weight: The weight of the whitened summary, where all whitened features weigh 1.
        summary_weight: The weight of the unwhitened summary, which should hardly move a search.
        map_weight: The weight of the mean map in the summary, where the final embedding weighs 1.
        pretrained: An existing backbone to use, in training.
    """

    def __init__(
        self,
        backbone: dict[str, Any],
        views: int,
        ranks: list[int],
        classes: int,
        upright: dict[str, int] | None,
        padded: bool,
        least_margin: float,
        coarse_weight: float,
        summary_weight: float,
        map_weight: float,
        *,
        pretrained: Backbone | None = None,
    ) -> None:
        super().__init__()
        self.arguments = {
            "backbone": backbone,
            "views": views,
            "ranks": ranks,
            "classes": classes,
            "upright": upright,
            "padded": padded,
            "least_margin": least_margin,
            "coarse_weight": coarse_weight,
            "summary_weight": summary_weight,
            "map_weight": map_weight,
        }
        architecture, size, grid, taps = (backbone[key] for key in ("architecture", "size", "grid", "taps"))
        self.backbone = pretrained or Backbone(architecture, size, grid, taps=taps, overviews=True)
        self._summary = Summary.of(self.backbone)
        widths = views * width_of(self.backbone), self._summary.width
        whole, coarse = map(Whitening, widths, ranks)
        self.classifier = NearestPrototype(
            TwoWhitenings(whole, coarse, self._summary, coarse_weight), torch.zeros(classes, sum(widths))
        )
        self.upright = Upright(**upright) if upright else None
        self._padded, self._least_margin = padded, least_margin
        self._summary_weight, self._map_weight = summary_weight, map_weight

    def embed_and_correct(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = self._features(inputs)
        alterations = self.suspected(features)
        if self.upright is None:
            return self.of_features(features), alterations
        if torch.compiler.is_exporting():  # A graph cannot pick rows, so it computes them all.
            return self.better_of(features, self._features(inputs, alterations), alterations)
        others = features.clone()
        if len(tried := alterations.nonzero()[:, 0]):
            others[tried] = self._features(inputs[tried], alterations[tried])
        return self.better_of(features, others, alterations)

    def embed_corrected(self, inputs: Tensor, alterations: Tensor) -> Tensor:
        """Embed the inputs after correcting the given alterations."""
        return self.of_features(self._features(inputs, alterations))

    def suspected(self, features: Tensor) -> Tensor:
        """Return the number of the alteration that is worth correcting in each image, or 0."""
        if self.upright is None:
            return features.new_zeros(features.shape[0], dtype=torch.long)
        alterations, margins = self.upright(features[:, -self.backbone.field_width :])
        return alterations * (margins > self._least_margin)

    def better_of(self, as_given: Tensor, others: Tensor, alterations: Tensor) -> tuple[Tensor, Tensor]:
        """Embed the features as given or the corrected ``others``, and return the alterations that stay."""
        before, after = (self.classifier.cosines(features).amax(1) for features in (as_given, others))
        kept = (alterations > 0) & (after > before)
        return self.of_features(others.where(kept[:, None], as_given)), alterations * kept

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
