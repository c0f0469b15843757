"""Heat maps: which places of a radiograph raise a class's output.

They are integrated gradients (Sundararajan et al., 2017), from a blurred copy of the radiograph to the
radiograph. Gradients need no knowledge of a backbone's layers, and are finer than its last feature map.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import scipy  # It loads a submodule on first use, so predicting does not wait for the filters.
import torch
from torch import Tensor

from irmanet import ops
from irmanet.data.readers.images import AnyImage
from irmanet.errors import IrmanetError, first_few, first_line
from irmanet.irma import CODE_COLUMN
from irmanet.irma.schemes import LABEL_SEPARATOR
from irmanet.models.annotator.ensemble import Member
from irmanet.models.discriminant.upright import CorrectingEmbedder
from irmanet.models.inference import Prediction

_STEPS = 8
# Standard deviations, as shares of the image's longer side.
_BASELINE_BLUR, _SMOOTHING = 1 / 16, 1 / 85


@dataclass(frozen=True, eq=False)
class Explanation:
    """A prediction with a heat map of the evidence for one class.

    Attributes:
        label: The class that is explained.
        pixels: The radiograph at the size at which the model read it, ``(H, W)`` bytes.
        heat: ``(H, W)`` in [0, 1], scaled so that its maximum is 1.
    """

    prediction: Prediction
    label: str
    pixels: np.ndarray = field(repr=False)
    heat: np.ndarray = field(repr=False)


def require_explainable(model: Member, label: str | None) -> None:
    if label is not None and label not in model.classes:
        raise IrmanetError(f"The model has no class {label!r}. Name one of {first_few(model.classes)}.")
    if not model.reads_images:
        raise IrmanetError("This model was trained on precomputed features, so it cannot read images.")
    for traits in model.part_traits:
        if traits.no_gradients:
            raise IrmanetError(
                f"A heat map needs gradients, and this model's {traits.no_gradients} none. "
                "Explain a model without that part, such as one of experiment=best."
            )


def explanation_of(model: Member, prediction: Prediction, image: AnyImage, label: str | None) -> Explanation:
    """Explain ``label`` in an image: by default the likeliest predicted class, or else of any class."""
    (read,) = model.read([image])
    copies = dict(zip(model.resolutions, read, strict=True))
    pixels = ops.to_bytes(ops.to_unit(torch.from_numpy(max(read, key=np.size)))).numpy()
    if label is None:
        probabilities = prediction.probabilities
        given = prediction.label.split(LABEL_SEPARATOR) if model.thresholds else [prediction.label]
        label = max(probabilities, key=lambda name: (name in given, probabilities[name]))
    attributions = np.zeros(pixels.shape, np.float32)
    for network, network_label in _networks(model, label):
        if network_label in network.classes:
            found = _attributions(
                network, copies[network.resolutions[0]], network.classes.index(network_label)
            )
            if found.shape != pixels.shape:  # An ensemble's member has read a smaller copy.
                found = ops.resize(torch.from_numpy(found)[None, None], pixels.shape)[0, 0].numpy() * (
                    found.size / pixels.size
                )
            attributions += found
    # Signs alternate within a small detail, so a plain mean would peak beside it.
    squares = scipy.ndimage.gaussian_filter(
        attributions * np.abs(attributions), _SMOOTHING * max(pixels.shape)
    )
    heat = np.sqrt(squares.clip(min=0))
    return Explanation(prediction, label, pixels, heat / (heat.max() or 1))


def _networks(model: Any, label: str | None) -> Iterator[tuple[Member, str | None]]:
    """Yield the model or an ensemble's members, each with its name for the class ``label``."""
    if model.ensemble is None:
        yield model, label
        return
    for member in model.ensemble.members:
        is_one_axis = label is not None and member.scheme.name != model.scheme.name
        yield from _networks(member, member.scheme.label({CODE_COLUMN: label}) if is_one_axis else label)


@torch.inference_mode(False)
@ops.true_float32()
def _attributions(model: Member, pixels: np.ndarray, target: int) -> np.ndarray:
    """Return each pixel's integrated gradient of the class's logit, with a blurred copy as the baseline.

    A probability would hardly move near one, and depends on the other classes. Padding, scaling and
    cropping are differentiated too, so every copy of a pixel adds to that pixel.
    """
    from captum.attr import IntegratedGradients  # Slow to load, and only this needs it.

    head, temperature = model.head.get_submodule("layers"), model.calibration.temperature

    original = torch.tensor(pixels, device=temperature.device)[None, None]
    filtered = [layer.apply(original, model.prepare.filters) for layer in model.prepare.layers]
    layers = ops.to_unit(torch.cat(filtered, 1))
    embed: Any = model.embed
    if isinstance(model.embed, CorrectingEmbedder):  # Or a blurred copy might get another correction.
        with torch.no_grad():
            _, alterations = embed.embed_and_correct(model.prepare(list(original)))
        embed = partial(embed.embed_corrected, alterations=alterations)

    def logits(versions: Tensor) -> Tensor:
        return head(embed(model.prepare.unrounded(versions, original[0]))) / temperature

    try:
        attributions = IntegratedGradients(logits).attribute(
            layers,
            torch.from_numpy(_baseline(layers.cpu().numpy())).to(layers),
            target,
            n_steps=_STEPS,
            method="riemann_middle",
            internal_batch_size=1,  # A backward pass keeps all of a network's activations.
        )
    except RuntimeError as error:
        reason = first_line(error)
        raise IrmanetError(
            f"A heat map needs gradients, and torch could not compute them: {reason}"
        ) from error
    if not attributions.isfinite().all():
        raise IrmanetError("A heat map needs gradients, and those of this model's backbone are not finite.")
    return attributions.detach().sum((0, 1)).float().cpu().numpy()


def _baseline(layers: np.ndarray) -> np.ndarray:
    """Blur the layers but keep their grain, which would otherwise draw heat to every plain area."""
    grain = layers - scipy.ndimage.median_filter(layers, 3, axes=(2, 3))
    return scipy.ndimage.gaussian_filter(layers, _BASELINE_BLUR * max(layers.shape), axes=(2, 3)) + grain
