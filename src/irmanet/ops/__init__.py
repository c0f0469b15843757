"""Pure, batched functions on ``(B, C, H, W)`` tensors, for CPU and GPU, with the papers' defaults.

The classes are the same ops as ``nn.Module``s, which also take single images and bytes.
"""

# kornia and Numba are slow to load, so the ops that use them import them when they are called.
from irmanet.ops.contrast import clahe, clahe_of_each, high_pass
from irmanet.ops.denoising import nl_means, nl_means_of_each
from irmanet.ops.descriptors import dense_sift, hog, radon
from irmanet.ops.field import exposed_field
from irmanet.ops.geometry import pad_to_square, resize
from irmanet.ops.numerics import to_bytes, to_unit, true_float32
from irmanet.ops.transforms import CLAHE, HighPass, Layered, NLMeans, PadToSquare, Radon

__all__ = [
    "CLAHE",
    "HighPass",
    "Layered",
    "NLMeans",
    "PadToSquare",
    "Radon",
    "clahe",
    "clahe_of_each",
    "dense_sift",
    "exposed_field",
    "high_pass",
    "hog",
    "nl_means",
    "nl_means_of_each",
    "pad_to_square",
    "radon",
    "resize",
    "to_bytes",
    "to_unit",
    "true_float32",
]
