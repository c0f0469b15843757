"""Faster linear layers in float32 on AMD's processors.

torch multiplies float32 matrices with Intel's MKL, which leaves an AMD processor's AVX-512 unused. oneDNN
also comes with torch, and uses it. The results differ only by rounding.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_LEAST_FLOPS = 8e6  # Below this, copying the input and the output costs what oneDNN saves.


def fast_linear_layers(images: Tensor) -> AbstractContextManager[object]:
    """Run large linear layers through oneDNN, if that is faster and a network only infers on these images."""
    infers = not (torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing())
    is_allowed = bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    return (
        _LinearInOneDnn() if infers and is_allowed and images.is_cpu and onednn_is_faster() else nullcontext()
    )


@cache
def onednn_is_faster() -> bool:
    capabilities, backends = torch.cpu.get_capabilities(), torch.backends
    has_both = backends.mkl.is_available() and backends.mkldnn.is_available()
    return has_both and "AMD" in capabilities.get("cpu_name", "") and bool(capabilities.get("avx512_f"))


class _LinearInOneDnn(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is F.linear and len(args) > 1 and _gains(*args[:2]):
            rows = args[0].flatten(0, -2).to_mkldnn()  # oneDNN takes at most five dimensions.
            return function(rows, *args[1:], **kwargs or {}).to_dense().unflatten(0, args[0].shape[:-1])
        return function(*args, **kwargs or {})


def _gains(inputs: Tensor, weight: Tensor) -> bool:
    """Whether oneDNN is faster for one image's rows. A batch's size must not decide how it is rounded."""
    is_plain = inputs.dtype == weight.dtype == torch.float32 and inputs.ndim > 2 and weight.ndim == 2
    return is_plain and inputs.numel() > 0 and 2 * inputs.shape[1:].numel() * len(weight) >= _LEAST_FLOPS
