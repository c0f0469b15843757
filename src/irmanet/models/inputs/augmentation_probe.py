"""Detects whether a user's augmentation mixes or mirrors images, by running it on synthetic images."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product

import torch
from torch import Tensor, nn

from irmanet.core.seeding import seed_generators

_BATCH, _SMALL_SIDE, _TRIALS = 8, 32, 30
_PROBABILITIES = ("p", "p_batch", "prob", "probability")
_MIXED = 0.03  # Of an image's standard deviation. A statistic of the batch moves its pixels by less.
_FLAT = 0.8  # The share of a ramp's variance that a plane must still explain after the augmentation.


class AugmentationProbe:
    """Runs copies of an augmentation side by side, so that all have the same state, and compares results.

    Args:
        build: Makes a new copy.
        size: The side of the images in training.
    """

    def __init__(self, build: Callable[[], nn.Module], size: int, channels: int) -> None:
        self._build = build
        # Small images are quicker, but a crop can need the real size, and a probability may not take 1.
        for may_force, side in product((True, False), (min(size, _SMALL_SIDE), size)):
            self._may_force, self._grey = may_force, torch.full((_BATCH, channels, side, side), 0.25)
            with suppress(Exception):
                _run(self._copy(always=self._may_force), self._grey, seed=0)
                break

    def mixes_images(self) -> bool:
        """Whether an image's result depends on what the batch's other images show, as in mixup or CutMix.

        The other images' pixels are shuffled, which leaves statistics such as the batch's mean as they are.
        """
        random, repeatable = torch.Generator().manual_seed(0), True
        for (first, second, control), seed in self._trials():
            images = torch.rand(self._grey.shape, generator=random)
            kept = torch.randperm(_BATCH, generator=random) < _BATCH // 2
            is_kept = kept.view(-1, 1, 1, 1)
            if repeatable:
                shuffled = images.flatten(2)[..., torch.randperm(images[0, 0].numel(), generator=random)]
                plain, again = _run(first, images, seed), _run(control, images, seed)
                changed = _run(second, images.where(is_kept, shuffled.view_as(images)), seed)
                repeatable = plain.shape == again.shape and plain.allclose(again, equal_nan=True)
                if repeatable and plain.shape == changed.shape and _differ(plain[kept], changed[kept]):
                    return True
            else:  # The step has a generator that no seed reaches. NaN still shows where pixels go.
                with suppress(Exception):
                    if _run(first, images.where(is_kept, torch.nan), seed)[kept].isnan().any():
                        return True
        return False

    def mirrors_images(self) -> bool:
        """Whether the step ever mirrors an image, about any axis. Rotating or inverting does not count."""
        ramp = torch.linspace(-0.15, 0.15, self._grey.shape[-1])
        batches = (self._grey, self._grey + ramp, self._grey + ramp[:, None])
        for steps, seed in self._trials():
            plain, across, down = (_run(*pair, seed) for pair in zip(steps, batches, strict=True))
            if plain.shape == across.shape == down.shape:
                # Subtracting the plain result takes out padding and noise.
                slopes, explained = _fit_planes(torch.stack([across - plain, down - plain], dim=1).mean(2))
                if ((slopes.det() < 0) & (explained > _FLAT).all(1)).any():
                    return True
        return False

    def _trials(self) -> Iterator[tuple[Sequence[nn.Module], int]]:
        """Yield three copies and a seed. In half of the trials, the step's probabilities are set to 1."""
        for half, always in enumerate((self._may_force, False)):
            copies = [self._copy(always) for _ in range(3)]
            yield from ((copies, half * _TRIALS + trial) for trial in range(_TRIALS))

    def _copy(self, always: bool) -> nn.Module:
        seed_generators(0)
        step = self._build()
        for module, name in product(step.modules() if always else (), _PROBABILITIES):
            if isinstance(chance := vars(module).get(name), float) and 0 < chance < 1:
                setattr(module, name, 1.0)
        return step


def _run(step: nn.Module, images: Tensor, seed: int) -> Tensor:
    seed_generators(seed)
    with warnings.catch_warnings(action="ignore"):
        return step(images.clone()).detach().float()


def _differ(plain: Tensor, changed: Tensor) -> bool:
    return bool(((plain - changed).abs().flatten(1).mean(1) > _MIXED * plain.std()).any())


def _fit_planes(images: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a plane to each ``(S, S)`` image. Return its slopes across and down, and its explained variance."""
    axis = torch.linspace(-1, 1, images.shape[-1])
    planes = torch.stack(torch.meshgrid(axis, axis, indexing="xy")).flatten(1)
    centred = (images - images.mean((-2, -1), keepdim=True)).flatten(-2)
    slopes = centred @ (planes / planes.norm(dim=1, keepdim=True)).T
    return slopes, slopes.square().sum(-1) / centred.square().sum(-1).clamp(min=1e-6)
