"""Mixup and CutMix, for any loss that takes the targets of plain images.

A mixed batch is still ``(inputs, targets)``: each image gets the target of one of its two sources, drawn
by their shares. Any step that reads these targets therefore minimises the mixed loss on average.
``mixed_loss`` computes that average exactly, from a ``Mix`` that the targets carry as an attribute.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from irmanet.errors import IrmanetError

_ATTRIBUTE = "mix"


class Mix(NamedTuple):
    """The targets of the two sources of each image in a batch.

    Attributes:
        major: The targets of the sources with the larger share.
        minor: The targets of the other sources.
        share: The larger share, which is one number for the batch. As a tensor, it causes no recompiling.
    """

    major: Tensor
    minor: Tensor
    share: Tensor


class Mixing:
    """Mixes each image of a batch with another, by torchvision's ``MixUp`` or ``CutMix``.

    With both, each batch gets one of them, at even odds. All random numbers are drawn on the CPU.

    Args:
        mixup: The alpha of the Beta distribution of mixup's shares, or 0 for no mixup.
        cutmix: The same for CutMix.
    """

    def __init__(self, mixup: float, cutmix: float) -> None:
        from torchvision.transforms import v2  # Slow to load, and most runs do not mix.

        if not (mixup >= 0 and cutmix >= 0):
            raise IrmanetError(f"mixup={mixup} and cutmix={cutmix} must both be 0 or more.")
        alphas = {v2.MixUp: float(mixup), v2.CutMix: float(cutmix)}
        self._transform = v2.RandomChoice([kind(alpha=alpha) for kind, alpha in alphas.items() if alpha])

    def __call__(
        self, images: Tensor, targets: np.ndarray, send: Callable[[np.ndarray], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the mixed images and their drawn targets, which ``send`` copies to the images' device."""
        # With each image as a class of its own, the mixed labels are the shares of all images in each result.
        images, shares = self._transform(images, torch.eye(len(images)))
        # Unmixed images have no second source. Their minor target has no weight, so any will do.
        largest, sources = shares.topk(min(2, len(images)))
        drawn = send(targets[shares.multinomial(1)[:, 0].numpy()])
        major, minor = (send(targets[sources[:, rank].numpy()]) for rank in (0, -1))
        setattr(drawn, _ATTRIBUTE, Mix(major, minor, send(largest[0, 0].numpy())))
        return images, drawn


def mix_of(targets: Tensor) -> Mix | None:
    """Return the sources of a mixed batch, or None for any other batch."""
    return getattr(targets, _ATTRIBUTE, None)


def mixed_loss(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, targets: Tensor) -> Tensor:
    """Return the loss or, for a mixed batch, the losses on both sources' targets weighted by their shares."""
    mix = mix_of(targets)
    if mix is None:
        return loss(logits, targets)
    return mix.share * loss(logits, mix.major) + (1 - mix.share) * loss(logits, mix.minor)


def major_targets(targets: Tensor) -> Tensor:
    """Return the targets or, for a mixed batch, those of the sources with the larger share."""
    mix = mix_of(targets)
    return targets if mix is None else mix.major
