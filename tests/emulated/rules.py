"""What CUDA refuses that a CPU accepts, and which ops make the host wait for the device."""

import warnings
from functools import cache

import torch
from torch import Tensor

COPIES = {"_to_copy", "copy_", "_foreach_copy_"}
_INDEXED_WRITES = {"index_put", "index_put_", "_index_put_impl_"}
_INDEXING = {"index", *_INDEXED_WRITES}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# Beside pointwise ops, these take a CPU tensor without dimensions as a number.
_TAKE_NUMBERS = {"fill", "masked_fill", "index_fill", "where", "floor_divide", "rsub", *_INDEXING}
_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "addmv", "addbmm", "baddbmm", "convolution"}
# Their result is a Python value, has a shape that depends on values, or is checked on the host.
_WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq"),
}
# From the documentation of torch.use_deterministic_algorithms.
_NOT_DETERMINISTIC = {
    *(f"_adaptive_avg_pool{n}d_backward" for n in (2, 3)),
    *(f"fractional_max_pool{n}d_backward" for n in (2, 3)),
    *(f"grid_sampler_{n}d_backward" for n in (2, 3)),
    *(f"reflection_pad{n}d_backward" for n in (1, 2, 3)),
    *(f"upsample_{kind}d_backward" for kind in ("linear1", "bilinear2", "bicubic2", "trilinear3")),
    *(f"_upsample_{kind}2d_aa_backward" for kind in ("bilinear", "bicubic")),
    *("adaptive_max_pool2d_backward", "avg_pool3d_backward", "_ctc_loss_backward", "nll_loss2d_forward"),
    *("max_unpool2d", "max_unpool3d", "histc", "put_"),
}


def check(op, arguments, options, tensors):
    """Raise what CUDA would for an op that computes on the device. ``tensors`` are all its tensors."""
    name = op.overloadpacket.__name__
    if name not in COPIES:
        _check_devices(op, name, arguments, tensors)
    if (generator := options.get("generator")) is not None and generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in _PRODUCTS and not (tensors[0].is_floating_point() or tensors[0].is_complex()):
        raise NotImplementedError(f"\"{name}_cuda\" not implemented for '{tensors[0].dtype}'")
    if not _runs_on_cuda(op):
        raise NotImplementedError(f"Could not run '{op.name()}' with arguments from the 'CUDA' backend.")
    if torch.are_deterministic_algorithms_enabled() and _is_not_deterministic(op, name, tensors):
        message = (
            f"{name}_cuda does not have a deterministic implementation, but you set "
            "'torch.use_deterministic_algorithms(True)'."
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=1)


@cache
def has_kernel(op, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@cache
def is_random(op):
    return torch.Tag.nondeterministic_seeded in op.tags


@cache
def _runs_on_cuda(op):
    backends = ("CUDA", "SparseCUDA", "SparseCsrCUDA")
    return any(torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key) for key in backends)


def _check_devices(op, name, arguments, tensors):
    if name in _INDEXING:
        if arguments[0].is_cpu:
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        tensors = [value for value in arguments[2:] if isinstance(value, Tensor)]
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    if not on_host or name.startswith("new_") or name.endswith("_like"):
        return
    takes_numbers = (
        torch.Tag.pointwise in op.tags
        or name.startswith("_foreach")
        or not _TAKE_NUMBERS.isdisjoint((name, name.removesuffix("_")))
        or (name.endswith("_") and _is_pointwise(name[:-1]))
    )
    writes_to_host = name.endswith("_") and on_host[0] is arguments[0]
    if writes_to_host or not takes_numbers or any(tensor.ndim for tensor in on_host):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"cuda:0 and cpu! (in {op})"
        )


def _is_pointwise(name):
    packet = getattr(torch.ops.aten, name, None)
    return packet and any(torch.Tag.pointwise in getattr(packet, one).tags for one in packet.overloads())


def _is_not_deterministic(op, name, tensors):
    if name == "bincount":
        return len(tensors) > 1  # With weights.
    return name in _NOT_DETERMINISTIC or op is torch.ops.aten.median.dim


def _crosses(name, arguments, options):
    """Whether the op is a copy between the host and the device."""
    if name == "copy_":
        return arguments[0].is_cuda != arguments[1].is_cuda
    return (
        name == "_to_copy" and (options.get("device") or arguments[0].device).type != arguments[0].device.type
    )


def needs_kernel(op, arguments, options):
    """Whether the op runs code on the card. Views, allocations and plain transfers do not."""
    name = op.overloadpacket.__name__
    return not (op.is_view or name in _ALLOCATIONS or _crosses(name, arguments, options))


def waits(op, arguments, options):
    """Whether the host has to wait until the device has caught up."""
    name = op.overloadpacket.__name__
    if _crosses(name, arguments, options):
        return not (options.get("non_blocking") or (name == "copy_" and True in arguments[2:]))
    if name in _INDEXING:
        indices = [index for index in arguments[1] if index is not None]
        masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
        if name in _INDEXED_WRITES and len(masks) == len(indices) == 1 and arguments[2].is_cpu:
            return masks[0].is_cpu  # Torch turns `x[mask] = number` into masked_fill_.
        return bool(masks) or any(index.is_cpu for index in indices)
    if op is torch.ops.aten.repeat_interleave.Tensor:
        return options.get("output_size") is None
    return name in _WAITING
