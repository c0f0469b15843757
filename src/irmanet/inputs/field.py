"""The input of a model that looks at the exposed field, beside the whole radiograph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from irmanet import ops
from irmanet.inputs.prepare import Layer, Prepare, by_shape
from irmanet.ops.constants import Constants
from irmanet.ops.field import FIELD_SEARCH
from irmanet.ops.geometry import Padding, to_square


class Stretch(Constants):
    """``clipped`` is the share of the field's pixels that become black, and the share that become white."""

    clipped: float


class _Field(NamedTuple):
    """Where an image's field is, and the grey levels that it spans."""

    rows: slice
    columns: slice
    black: float
    white: float

    @classmethod
    def of(cls, original: Tensor, box: Sequence[float], clipped: float) -> "_Field":
        rows, columns = map(_span, (box[:2], box[2:]), original.shape[-2:])
        ranks = original[..., rows, columns].flatten().bincount(minlength=256).cumsum(0)
        black = int((ranks <= clipped * ranks[-1]).sum())
        white = int((ranks < (1 - clipped) * ranks[-1]).sum())
        return cls(rows, columns, black / 255, max(white, black + 1) / 255)

    def cut_from(self, images: Tensor) -> Tensor:
        return ((images[..., self.rows, self.columns] - self.black) / (self.white - self.black)).clamp(0, 1)


class ViewsAndField(Prepare):
    """``(B, C, size, size)`` bytes: each layer made square, and then the exposed field, padded with black.

    Args:
        negatives: Whether the same views of the radiograph's negative follow. Padding stays black in
            them, so they cannot be had by inverting the others.
    """

    field_search = FIELD_SEARCH
    stretch = Stretch(clipped=0.01)

    def __init__(
        self, layers: list[dict[str, Any]], paddings: Sequence[Padding], size: int, negatives: bool
    ) -> None:
        super().__init__()
        self.arguments = {"layers": layers, "paddings": list(paddings), "size": size, "negatives": negatives}
        self.layers = [*(Layer(**layer) for layer in layers), Layer(name="original")]
        self.paddings: list[Padding] = [*paddings, "constant"]
        self.size, self.negatives = size, negatives

    def assemble(self, stacks: Sequence[Tensor]) -> Tensor:
        pairs = zip(stacks, self._fields([stack[-1:] for stack in stacks]), strict=True)
        return torch.cat([ops.to_bytes(self._views(ops.to_unit(own)[None], field)) for own, field in pairs])

    def unrounded(self, layers: Tensor, original: Tensor) -> Tensor:
        return self._views(layers, *self._fields([original]))

    def _views(self, layers: Tensor, field: _Field) -> Tensor:
        *whole, original = layers.split(1, dim=1)
        views = list(zip([*whole, field.cut_from(original)], self.paddings, strict=True))
        views += [(1 - view, padding) for view, padding in views] if self.negatives else []
        return torch.cat([to_square(view, padding, self.size) for view, padding in views], dim=1)

    def _fields(self, originals: Sequence[Tensor]) -> list[_Field]:
        search = self.field_search
        small = torch.stack(by_shape(lambda batch: ops.resize(ops.to_unit(batch), search.side), originals))
        pairs = zip(originals, ops.exposed_field(small, search).tolist(), strict=True)
        return [_Field.of(original, box, self.stretch.clipped) for original, box in pairs]


def _span(ends: Sequence[float], length: int) -> slice:
    start = min(round(ends[0] * length), length - 1)
    return slice(start, max(round(ends[1] * length), start + 1))
