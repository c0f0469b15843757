"""The ops as ``nn.Module``s, to compose with kornia's and torchvision's transforms."""

from collections.abc import Sequence
from numbers import Integral
from typing import ClassVar, Literal, get_args

import torch
from torch import Tensor, nn

from irmanet.ops.contrast import KNEE, clahe, high_pass
from irmanet.ops.denoising import nl_means
from irmanet.ops.descriptors import radon
from irmanet.ops.geometry import Padding, pad_to_square, to_square
from irmanet.ops.numerics import to_bytes, to_unit

LayerName = Literal["original", "nlmeans", "clahe", "highpass"]

_ROUNDING = 1e-3  # Interpolation leaves values slightly outside [0, 1].


class _Transform(nn.Module):
    """Checks an image or a batch, and passes it to ``_apply_op`` as a batch of floats."""

    _needs_grey: ClassVar[bool] = True
    _needs_unit_range: ClassVar[bool] = True
    _gives_images: ClassVar[bool] = True

    def __init__(self, **arguments: object) -> None:
        super().__init__()
        self._arguments = list(arguments)
        vars(self).update(arguments)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._arguments)

    def forward(self, images: Tensor) -> Tensor:
        self._check(images)
        batch = to_unit(images.as_subclass(Tensor) if _is_tv_tensor(images) else images)
        # A CPU cannot resize in half precision.
        batch = batch.to(torch.promote_types(batch.dtype, torch.float32))
        result = self._apply_op(batch) if images.ndim == 4 else self._apply_op(batch[None])[0]
        if images.is_floating_point():
            result = result.to(images.dtype)
        elif self._gives_images:
            result = to_bytes(result)
        return result.as_subclass(type(images)) if _is_tv_tensor(images) else result

    def _apply_op(self, batch: Tensor) -> Tensor:
        raise NotImplementedError

    def _check(self, images: object) -> None:
        name = type(self).__name__
        if not isinstance(images, Tensor):
            raise TypeError(
                f"{name} takes a tensor, got {type(images).__name__}. "
                "Convert images first, for example with torchvision's v2.ToImage()."
            )
        if not (images.dtype == torch.uint8 or images.is_floating_point()):
            raise TypeError(f"{name} takes uint8, or floats in [0, 1], got {images.dtype}.")
        shape, channels = tuple(images.shape), "1" if self._needs_grey else "C"
        expected = f"{name} takes ({channels}, H, W) or (B, {channels}, H, W), got {shape}."
        if images.ndim not in (3, 4) or not images.numel():
            raise ValueError(expected + (" Add the channel with image[None]." if images.ndim == 2 else ""))
        if self._needs_grey and shape[-3] != 1:
            hint = " Convert colour images first, for example with torchvision's Grayscale()."
            raise ValueError(expected + (hint if shape[-3] == 3 else ""))
        # Reading a GPU's values would make every training step wait for it.
        if self._needs_unit_range and images.is_floating_point() and images.is_cpu:
            low, high = (value.item() for value in images.detach().aminmax())
            if not (low >= -_ROUNDING and high <= 1 + _ROUNDING):
                raise ValueError(
                    f"{name} takes floats in [0, 1], got values from {low:.4g} to {high:.4g}. "
                    f"Scale or clamp them first, and normalise only after {name}."
                )

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(
                f"{type(self).__name__}: {name} must be {expected}, got {getattr(self, name)!r}."
            )

    def _require_count(self, name: str, least: int) -> None:
        value = getattr(self, name)
        self._require(name, isinstance(value, Integral) and int(value) >= least, f"an integer from {least}")


def _is_tv_tensor(images: Tensor) -> bool:
    """Whether torchvision's v2 transforms know the tensor by its class. Importing them would take seconds."""
    return any(kind.__name__ == "TVTensor" for kind in type(images).__mro__)


class CLAHE(_Transform):
    """Contrast-limited adaptive histogram equalisation: ``clahe`` as a module, and ``input=clahe``'s layer.

    Takes ``(1, H, W)`` or ``(B, 1, H, W)``, as bytes or floats in [0, 1], and keeps the shape and dtype.

    Args:
        limit: The contrast limit in the unit of MATLAB's ``adapthisteq``, from 0 (no change) to 1 (no limit).
        tiles: Number of tiles along each side.
    """

    limit: float
    tiles: int

    def __init__(self, limit: float = 0.01, tiles: int = 8) -> None:
        super().__init__(limit=limit, tiles=tiles)
        self._require("limit", 0 <= limit <= 1, "from 0 to 1 (OpenCV's clipLimit is 1 + 255 * limit)")
        self._require_count("tiles", 1)

    def _apply_op(self, batch: Tensor) -> Tensor:
        return clahe(batch, float(self.limit), self.tiles)


class NLMeans(_Transform):
    """Denoising by non-local means: ``nl_means`` as a module, and ``input=nlmeans``'s layer.

    Takes ``(1, H, W)`` or ``(B, 1, H, W)``, as bytes or floats in [0, 1], and keeps the shape and dtype.

    Args:
        strength: Higher values smooth more.
        patch_radius: 4 compares 9x9 patches.
        search_radius: 4 searches a 9x9 window.
    """

    strength: float
    patch_radius: int
    search_radius: int

    def __init__(self, strength: float = 0.05, patch_radius: int = 4, search_radius: int = 4) -> None:
        super().__init__(strength=strength, patch_radius=patch_radius, search_radius=search_radius)
        self._require("strength", strength > 0, "above 0")
        self._require_count("patch_radius", 0)
        self._require_count("search_radius", 0)

    def _apply_op(self, batch: Tensor) -> Tensor:
        return nl_means(batch, self.strength, self.patch_radius, self.search_radius)


class HighPass(_Transform):
    """Faint, fine detail made strong: ``high_pass`` as a module, and the layer that ``input=highpass`` adds.

    Takes ``(1, H, W)`` or ``(B, 1, H, W)``, as bytes or floats in [0, 1], and keeps the shape and dtype.

    Args:
        knee: The difference in grey up to which the result is about linear.
    """

    knee: float

    def __init__(self, knee: float = KNEE) -> None:
        super().__init__(knee=knee)
        self._require("knee", knee > 0, "above 0")

    def _apply_op(self, batch: Tensor) -> Tensor:
        return high_pass(batch, self.knee)


class Layered(_Transform):
    """Versions of a grey image as the channels of one image. The defaults give ``input=layered``'s layers.

    Takes ``(1, H, W)`` or ``(B, 1, H, W)``, as bytes or floats in [0, 1]. The result has the same dtype, and
    one channel for each layer.

    Args:
        layers: ``original``, ``nlmeans``, ``clahe`` or ``highpass`` for each channel.
        clahe_limit: The ``limit`` of ``CLAHE``.
        nlmeans_strength: The ``strength`` of ``NLMeans``.
    """

    layers: tuple[LayerName, ...]

    def __init__(
        self,
        layers: Sequence[LayerName] = ("original", "nlmeans", "clahe"),
        clahe_limit: float = 0.01,
        nlmeans_strength: float = 0.05,
    ) -> None:
        super().__init__(layers=(layers,) if isinstance(layers, str) else tuple(layers))
        names = get_args(LayerName)
        self._require("layers", bool(layers) and set(self.layers) <= set(names), f"among {', '.join(names)}")
        if "nlmeans" in self.layers:
            self.nlmeans = NLMeans(nlmeans_strength)
        if "clahe" in self.layers:
            self.clahe = CLAHE(clahe_limit)
        if "highpass" in self.layers:
            self.highpass = HighPass()

    def _apply_op(self, batch: Tensor) -> Tensor:
        versions = {"original": batch} | {name: op(batch) for name, op in self.named_children()}
        return torch.cat([versions[name] for name in self.layers], dim=1)


class PadToSquare(_Transform):
    """Centring in a square: ``pad_to_square`` as a module. The default is ``input=padded``'s padding.

    Takes ``(C, H, W)`` or ``(B, C, H, W)``, as bytes or floats, and keeps the dtype. Put it before a kornia
    container, or last in one: the container draws its parameters for the shape that enters it.

    Args:
        padding: What fills the gaps: ``repeat``, ``constant`` or ``noise``. ``squash`` stretches the image.
        size: The side to scale the square to. None keeps the image's longer side.
    """

    _needs_grey = _needs_unit_range = False
    padding: Padding
    size: int | None

    def __init__(self, padding: Padding = "repeat", size: int | None = None) -> None:
        super().__init__(padding=padding, size=size)
        self._require("padding", padding in get_args(Padding), f"one of {', '.join(get_args(Padding))}")
        if size is not None:
            self._require_count("size", 1)

    def _apply_op(self, batch: Tensor) -> Tensor:
        return to_square(batch, self.padding, self.size) if self.size else pad_to_square(batch, self.padding)


class Radon(_Transform):
    """The Radon transform: ``radon`` as a module, which keeps the channel's dimension.

    Takes ``(1, N, N)`` or ``(B, 1, N, N)``, as bytes or floats. The result is floats of shape
    ``(1, angles, ceil(N * sqrt(2)))``, or a batch of them. Bytes count as values in [0, 1].

    Args:
        angles: Number of directions in [0°, 180°).
        normalise: Whether to divide each projection by its maximum, as ``features=radon`` does.
    """

    _needs_unit_range = _gives_images = False
    angles: int
    normalise: bool

    def __init__(self, angles: int = 16, normalise: bool = False) -> None:
        super().__init__(angles=angles, normalise=normalise)
        self._require_count("angles", 1)

    def _apply_op(self, batch: Tensor) -> Tensor:
        height, width = batch.shape[-2:]
        if height != width:
            raise ValueError(f'Radon takes squares, got {height}x{width}. Put PadToSquare("constant") first.')
        projections = radon(batch, self.angles)[:, None]
        if not self.normalise:
            return projections
        return projections / projections.amax(-1, keepdim=True).clamp(min=1e-12)  # An empty one stays zero.
