"""Deciding at the end of training whether a model predicts in bfloat16.

Counting changed labels cannot show that 99.5% stay the same: that takes 600 held-out images without a change,
and training images lie too far from the boundaries between classes. So a few images show how much bfloat16
moves the logits, and all held-out images show how often a move of that size changes a label.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from irmanet.core.hardware import has_bfloat16
from irmanet.core.terminal import log
from irmanet.errors import first_line, out_of_memory
from irmanet.models.annotator.annotator import Annotator
from irmanet.models.annotator.calibration import HeldOut
from irmanet.models.bfloat16 import backbones_of, float32_is_asked, gains_from_bfloat16, in_bfloat16
from irmanet.models.heads import logits_of
from irmanet.models.inference import in_batches
from irmanet.models.inputs.cache import InputCache
from irmanet.ops import true_float32

_MOST_CHANGED = 0.005
_TRIED_IMAGES = 16
# Small errors change labels in proportion to their size. Magnified, they reach this many times as many of
# the held-out images, so the estimate no longer hangs on whether one image happens to be a near tie.
_MAGNIFIED = 16
_LEAST_HELD_OUT = 25  # With fewer, a single near tie would take up most of the limit.
_MOST_HELD_OUT = 2048


def choose_precision(
    annotator: Annotator, held_out: HeldOut, cache: InputCache, device: torch.device
) -> None:
    """Turn ``annotator.allow_bfloat16`` on if that is faster on ``device``, and keeps 99.5% of the labels."""
    count, backbones = len(held_out.positions), backbones_of(annotator)
    if float32_is_asked() or not (backbones and has_bfloat16(device)):
        return
    # bfloat16 has only 8 significant bits, too few for a deeper input or to leave a number as it is.
    if annotator.prepare.resolution.bits > 8 or annotator.scheme.is_regression:
        return
    if not all(gains_from_bfloat16(backbone.to(device)) for backbone in backbones):
        return
    if count < _LEAST_HELD_OUT:
        log(f"The model predicts in float32: checking bfloat16 takes {_LEAST_HELD_OUT} validation images.")
        return
    tried = held_out.positions[:: -(-count // _TRIED_IMAGES)].tolist()
    inputs = list(_inputs(annotator.to(device).eval(), cache, tried, "trying bfloat16"))
    try:
        errors = _logit_errors(annotator, inputs)
    except (RuntimeError, TypeError) as error:
        if out_of_memory(error):
            raise
        log(f"The model predicts in float32, since its backbone fails in bfloat16: {first_line(error)}")
        return
    changed = share_changed(annotator, held_out.probabilities[:: -(-count // _MOST_HELD_OUT)], errors)
    annotator.allow_bfloat16 = changed <= _MOST_CHANGED
    chosen = "bfloat16 where the hardware has it" if annotator.allow_bfloat16 else "float32"
    log(f"The model predicts in {chosen}. bfloat16 keeps an estimated {1 - changed:.2%} of its labels.")


def share_changed(annotator: Annotator, probabilities: Tensor, errors: Tensor) -> float:
    """Estimate the share of labels that change if a row of ``errors`` is added to an image's logits.

    Args:
        probabilities: The head's output for held-out images.
    """
    if not errors.isfinite().all():
        return 1.0
    multilabel, calibration = annotator.scheme.is_multilabel, annotator.calibration.cpu()
    logits = logits_of(probabilities) if multilabel else probabilities.log()

    def labels(moved: Tensor) -> np.ndarray:
        calibrated = calibration(moved.sigmoid() if multilabel else moved.softmax(1))
        return np.array(annotator.decoded(calibrated.double().numpy())[0])

    usual = labels(logits)
    changes = [labels(logits + _MAGNIFIED * error) != usual for error in chain(errors, -errors)]
    return float(np.mean(changes)) / _MAGNIFIED


def embed_as_predicted(
    annotator: Annotator, cache: InputCache, positions: np.ndarray, device: torch.device
) -> Tensor:
    """Embed these records in the precision and the batches of ``predict``. bfloat16 rounds by the batch."""
    inputs = _inputs(annotator.to(device).eval(), cache, positions.tolist(), "embedding")
    return _embedded(annotator, annotator.predicting_embed, inputs)


@torch.no_grad()
@true_float32()
def _logit_errors(annotator: Annotator, inputs: Sequence[Tensor]) -> Tensor:
    logits, device = annotator.head.get_submodule("layers"), annotator.device
    exact, rounded = (
        logits(_embedded(annotator, embed, iter(inputs)).to(device))
        for embed in (annotator.embed, in_bfloat16(annotator.embed, device))
    )
    return (rounded - exact).cpu()


def _embedded(annotator: Annotator, embed: nn.Module, inputs: Iterator[Tensor]) -> Tensor:
    def work(batch: list[Tensor]) -> Tensor:
        with torch.no_grad(), true_float32():
            return embed(torch.stack(batch)).cpu()

    return torch.stack(list(in_batches(annotator, work, inputs)))


def _inputs(annotator: Annotator, cache: InputCache, positions: Sequence[int], task: str) -> Iterator[Tensor]:
    for stacks in cache.stacks(annotator.prepare.layers, positions, task):
        with torch.no_grad(), true_float32():
            batch = annotator.prepare.assemble(stacks)
        yield from batch
