"""Augmenting training batches with kornia on their device, and probing what a custom augmentation does."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from irmanet.core.fingerprints import fingerprint
from irmanet.core.plugins.registry import Choice, Registry, shape_of
from irmanet.core.plugins.sources import source_digests
from irmanet.core.seeding import seed_generators
from irmanet.core.settings import Fraction, Settings

_BATCH, _SMALL_SIDE, _TRIALS = 8, 32, 30
_PROBABILITIES = ("p", "p_batch", "prob", "probability")
_MIXED = 0.03  # Of an image's standard deviation. A statistic of the batch moves its pixels by less.
_FLAT = 0.8  # The share of a ramp's variance that a plane must still explain after the augmentation.

# The steps that have passed `require_true_labels`, since most jobs of a sweep share theirs.
_probed: set[str] = set()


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


class AugmentSettings(Settings):
    """How far augmentation may change each property, either way. Zero or false leaves it alone."""

    rotation: float = Field(ge=0, le=180)
    shift: Fraction
    zoom: Fraction
    brightness: Fraction
    contrast: Fraction
    saturation: Fraction
    crop: Fraction
    flip: bool
    extra: tuple[Choice, ...] = ()

    @property
    def key(self) -> dict[str, Any]:
        """The settings for a fingerprint, with the source digests of the user's steps."""
        values = self.model_dump(exclude=None if self.extra else {"extra"})
        return values | ({"sources": source_digests(values)} if self.extra else {})

    def extras(self) -> nn.Sequential:
        """The user's own steps."""
        return nn.Sequential(*(registry.build(choice) for registry, choice in self._plugins()))

    def check(self, size: int, channels: int) -> None:
        """Run the user's steps on a tiny batch."""
        images = torch.rand(2, channels, size, size, generator=torch.Generator().manual_seed(0))
        for registry, choice in self._plugins():
            step = registry.build(choice)
            with registry.trying(choice, f"on images of {shape_of(images)}"):
                changed = step(images.clone())
            is_batch = isinstance(changed, Tensor) and changed.ndim == 4 and changed.is_floating_point()
            if not (is_batch and changed.shape == (*images.shape[:2], changed.shape[3], changed.shape[3])):
                raise registry.error(
                    choice,
                    f"returned {shape_of(changed)} for images of {shape_of(images)}. An augmentation returns "
                    "as many square images of floats, with as many channels.",
                )
            registry.require_tensors(choice, step)

    def require_true_labels(self, size: int, channels: int, mirrors: bool = False) -> None:
        """Refuse a user's step that would make an image's label wrong.

        Args:
            mirrors: Whether mirror images are trained on with mirrored labels (``recipe.mirror``).
        """
        for registry, choice in self._plugins():
            if (key := fingerprint(choice, source_digests(choice), size, channels, mirrors)) in _probed:
                continue
            probe = AugmentationProbe(partial(registry.build, choice), size, channels)
            with registry.trying(choice, "on a batch of made-up images"):
                if probe.mixes_images():
                    raise registry.error(
                        choice,
                        "mixes the images of a batch, but their labels would not be mixed. Leave it out. "
                        "A step of augment.extra must change each image by itself. In fine-tuning, "
                        "recipe.mixup=0.2 or recipe.cutmix=1 mixes the images with their labels.",
                    )
                if mirrors and probe.mirrors_images():
                    raise registry.error(
                        choice,
                        "mirrors an image but keeps its IRMA code, which contradicts recipe.mirror. "
                        "Leave it out, or set recipe.mirror=false.",
                    )
            _probed.add(key)

    def _plugins(self) -> list[tuple[Registry[nn.Module], Choice]]:
        return [(Registry(f"augment.extra.{at}", nn.Module), choice) for at, choice in enumerate(self.extra)]

    def build(self, size: int, channels: int = 1, extras: nn.Module | None = None) -> nn.Sequential:
        """Build the augmentation as one module on floats in [0, 1]. Crops come out ``size`` pixels wide."""
        from kornia import augmentation as K  # Slow to load, and predicting does not augment.

        steps: list[nn.Module] = []
        if self.crop:
            steps.append(K.RandomResizedCrop((size, size), scale=(1 - self.crop, 1.0), ratio=(0.75, 1.33)))
        if self.flip:
            steps.append(K.RandomHorizontalFlip())
        if self.rotation or self.shift or self.zoom:
            shift, zoom = (self.shift, self.shift), _around_one(self.zoom)
            steps.append(K.RandomAffine(self.rotation, shift, zoom, padding_mode="border", p=1))
        if self.brightness:
            steps.append(K.RandomBrightness(_around_one(self.brightness)))
        if self.contrast:
            steps.append(K.RandomContrast(_around_one(self.contrast)))
        if self.saturation and channels == 3:
            steps.append(K.RandomSaturation(_around_one(self.saturation)))
        return nn.Sequential(*steps, self.extras() if extras is None else extras)


class Noise(nn.Module):
    """Adds Gaussian noise to feature vectors, which kornia does not take."""

    def __init__(self, deviation: float) -> None:
        super().__init__()
        self._deviation = deviation

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors + self._deviation * torch.randn_like(vectors)


def _around_one(spread: float) -> tuple[float, float]:
    return 1 - spread, 1 + spread
