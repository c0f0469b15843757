"""The bag of keypoints: how often each visual word occurs in each quarter of an image."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet import ops
from irmanet.models.inputs.prepare import Layer, Prepare
from irmanet.ops.constants import Constants
from irmanet.ops.descriptors import DESCRIPTOR_WIDTH
from irmanet.ops.geometry import Padding

_CHUNK = 512  # Descriptors whose distances to all words fit a core's cache.


class Sift(Constants):
    """Descriptors with a mean gradient below ``least_contrast`` are zero."""

    least_contrast: float


class BagOfKeypoints(Prepare):
    """Dense SIFT counted by nearest word: ``(B, grid * grid * words)`` floats that sum to 1.

    Attributes:
        basis: The directions in which descriptors are compared, which makes the search approximate and fast.
        vocabulary: The words, in that basis.
    """

    basis: Tensor
    vocabulary: Tensor
    sift = Sift(least_contrast=0.005)

    def __init__(
        self,
        layers: list[dict[str, Any]],
        padding: Padding,
        height: int,
        sizes: Sequence[int],
        step: int,
        words: int,
        dimensions: int,
        grid: int,
    ) -> None:
        super().__init__()
        self.arguments = {
            "layers": layers,
            "padding": padding,
            "height": height,
            "sizes": list(sizes),
            "step": step,
            "words": words,
            "dimensions": dimensions,
            "grid": grid,
        }
        self.layers = [Layer(**layer) for layer in layers]
        self.padding, self.height, self.sizes, self.step, self.grid = padding, height, sizes, step, grid
        self.register_buffer("basis", torch.zeros(len(layers) * DESCRIPTOR_WIDTH, dimensions))
        self.register_buffer("vocabulary", torch.zeros(words, dimensions))

    def describe(self, stack: Tensor) -> Tensor:
        """One image's descriptors, ``(channels, scales, rows, columns, 128)``."""
        image = ops.to_unit(stack[None])
        if self.padding != "squash":  # A bag needs no square, so the unpadded inputs keep their shape.
            image = ops.pad_to_square(image, self.padding)
        scale = min(1.0, self.height / image.shape[-2])
        least = 3 * max(self.sizes) + self.step * self.grid
        height, width = (max(least, round(side * scale)) for side in image.shape[-2:])
        channels = ops.resize(image, (height, width)).transpose(0, 1)
        return ops.dense_sift(channels, self.sizes, self.step, self.sift.least_contrast)

    def assemble(self, stacks: Sequence[Tensor]) -> Tensor:
        # One image at a time: its descriptors alone take tens of megabytes.
        return torch.stack([self._histogram(self.describe(stack)) for stack in stacks])

    @ops.true_float32()
    def _histogram(self, descriptors: Tensor) -> Tensor:
        channels, scales, rows, columns, _ = descriptors.shape
        points = sum(map(torch.matmul, descriptors.flatten(1, 3), self.basis.chunk(channels)))
        words = self._nearest_words(torch.as_tensor(points)).view(scales, rows, columns)
        down, across = (torch.arange(n, device=words.device) * self.grid // n for n in (rows, columns))
        places = (down[:, None] * self.grid + across) * len(self.vocabulary) + words
        counts = places.flatten().bincount(minlength=self.grid**2 * len(self.vocabulary)).float()
        return F.normalize(counts.view(self.grid**2, -1), p=1, dim=1).flatten() / self.grid**2

    def _nearest_words(self, points: Tensor) -> Tensor:
        bias = -0.5 * self.vocabulary.square().sum(1)
        if points.is_cuda:
            return F.linear(points, self.vocabulary, bias).argmax(1)
        # NumPy's argmax is vectorised and torch's is not.
        closeness = (F.linear(chunk, self.vocabulary, bias).numpy() for chunk in points.split(_CHUNK))
        return torch.cat([torch.from_numpy(chunk.argmax(1)) for chunk in closeness])
