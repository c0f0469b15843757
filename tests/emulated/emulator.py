"""An emulated CUDA card: tensors carry the device ``cuda:0``, and the CPU's kernels compute their values.

Autograd, autocast, the optimisers and Lightning all take their CUDA branches. An op raises where CUDA
would (see ``rules``), and each wait for the device is counted. Speed, cuDNN and NCCL are not emulated,
and memory only as the sum of the living tensors' bytes.

Run tests on it with ``make test-emulated``, or one file with

    python -m pytest -p tests.emulated.plugin tests/emulated/test_emulator.py

Every test gets a fresh ``Card`` from the fixture ``card``:

    card.fault = OLD_DRIVER          # Or NO_KERNELS. `torch.cuda.is_available()` stays true.
    card.memory = card.used + 2**20  # More raises torch.OutOfMemoryError. `mem_get_info` follows.
    card.capability = (7, 5)         # A card without bfloat16.
    card.ops["convolution"]          # How often each op ran on the device.
    card.syncs                       # The host's waits, by ("op", "file.py:line").
    with card.watching() as seen:    # `seen.ops`, `seen.syncs` and `seen.host_ops` of this block.

An empty ``CUDA_VISIBLE_DEVICES`` hides the card. The children of ``harness.start`` and ``stopping.kill``
have a default card of their own. Other child processes, and other threads, have none.
"""

import os
import sys
import warnings
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.emulated import rules

OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver by "
    "downloading and installing a new version from the URL: http://www.nvidia.com/Download/index.aspx "
    "Alternatively, go to: https://pytorch.org to install a PyTorch version that has been compiled with "
    "your version of the CUDA driver."
)
NO_KERNELS = (
    "CUDA error: no kernel image is available for execution on the device\n"
    "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below "
    "might be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"
)
NAME = "Emulated GPU"

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda", 0)
_TORCH_FOLDER = str(Path(torch.__file__).parent) + os.sep


@dataclass(eq=False)
class Counts:
    ops: Counter = field(default_factory=Counter)
    syncs: Counter = field(default_factory=Counter)
    host_ops: Counter = field(default_factory=Counter)


class Card:
    """The card's properties, which a test may change, and what has happened on it."""

    def __init__(self):
        self.used = 0
        self._storages = set()
        self.generator = torch.Generator()
        self.reset()

    def reset(self):
        """Back to a working card with nothing counted. Tensors that are still alive stay in ``used``."""
        self.fault, self.memory, self.capability = None, 80 * 2**30, (9, 0)
        self.initialised, self.sync_debug_mode, self.peak = False, "default", self.used
        self._counts = [Counts()]
        self.ops, self.syncs = self._counts[0].ops, self._counts[0].syncs

    @contextmanager
    def watching(self):
        self._counts.append(counts := Counts())
        try:
            yield counts
        finally:
            self._counts.remove(counts)

    def initialise(self):
        if not _device_count():
            raise RuntimeError("No CUDA GPUs are available")
        if self.fault == OLD_DRIVER:
            raise RuntimeError(OLD_DRIVER)
        first, self.initialised = not self.initialised, True
        if first and self.fault == NO_KERNELS:
            torch.cuda._check_capability()  # Torch's own warning.

    def count_op(self, name):
        for counts in self._counts:
            counts.ops[name] += 1

    def count_host_op(self, name):
        # Inference mode does not take these apart, and they should count as they do on the card.
        name = {"conv2d": "convolution", "linear": "addmm"}.get(name, name)
        for counts in self._counts:
            counts.host_ops[name] += 1

    def count_sync(self, name):
        frame = sys._getframe()
        while frame.f_code.co_filename == __file__ or frame.f_code.co_filename.startswith(_TORCH_FOLDER):
            frame = frame.f_back
        for counts in self._counts:
            counts.syncs[name, f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1
        if self.sync_debug_mode in ("error", 2):
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_debug_mode in ("warn", 1):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def allocate(self, values):
        """Charge a tensor's storage to the card for as long as the storage lives."""
        if values.layout != torch.strided or id(storage := values.untyped_storage()) in self._storages:
            return
        size, free = storage.nbytes(), self.memory - self.used
        if size > max(free, 0):
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB. GPU 0 has a total capacity "
                f"of {self.memory / 2**20:.2f} MiB of which {free / 2**20:.2f} MiB is free."
            )
        self._storages.add(id(storage))
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._release, id(storage), size).atexit = False

    def _release(self, key, size):
        self._storages.discard(key)
        self.used -= size

    @contextmanager
    def drawing(self):
        """Draw from the card's generator. As with CUDA, the CPU's seed has no say and does not advance."""
        host = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host)


card = Card()


class CudaTensor(Tensor):
    """A tensor on the card. It has no data of its own: ``on_host`` is a CPU tensor with its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        card.allocate(values)
        place = {}
        if values.layout == torch.strided:
            place = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=_CUDA, **place)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})

    # Torch implements the following by reading a tensor's memory, and refuses them for subclasses.

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(
                "can't convert cuda:0 device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __repr__(self):
        return f"{repr(self.on_host)[:-1]}, device='cuda:0')"


class _Dispatcher(TorchDispatchMode):
    """Sees the ops that bring a first tensor onto the card, such as ``.cuda()`` and ``zeros(device=...)``."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not types and not (kwargs and kwargs.get("device")):
            card.count_host_op(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})
        return _dispatch(op, args, kwargs or {})


def _map_tensors(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_map_tensors(function, part) for part in value])
    return value


def _dispatch(op, arguments, options):
    tensors = []

    def unwrap(tensor):
        tensors.append(tensor)
        return tensor.on_host if isinstance(tensor, CudaTensor) else tensor

    host_arguments = _map_tensors(unwrap, arguments)
    host_options = {key: _map_tensors(unwrap, value) for key, value in options.items()}
    from_card, target = any(isinstance(tensor, CudaTensor) for tensor in tensors), options.get("device")
    to_card = target.type == "cuda" if target else from_card
    if not (from_card or to_card):
        return op(*arguments, **options)
    if rules.has_kernel(op, "CompositeImplicitAutograd"):
        # Autograd takes such an op apart, but inference mode skips autograd.
        with _Dispatcher():
            return op.decompose(*arguments, **options)

    _admit(op, arguments, options, tensors)
    if target and to_card:
        host_options["device"] = _CPU
    result = _compute(op, host_arguments, host_options)
    if op._schema.is_mutable:
        return _map_tensors(lambda values: _written(values, tensors), result)
    if op.is_view:  # A view is an inference tensor exactly if its base is.
        with torch.inference_mode(tensors[0].is_inference()):
            return _map_tensors(CudaTensor, result)
    return _map_tensors(CudaTensor, result) if to_card else result


def _admit(op, arguments, options, tensors):
    """Raise if the card would not run this op, and otherwise count it."""
    if card.fault or not card.initialised:
        card.initialise()
    if card.fault == NO_KERNELS and rules.needs_kernel(op, arguments, options):
        raise torch.AcceleratorError(NO_KERNELS)
    name = op.overloadpacket.__name__
    if not op.is_view:
        rules.check(op, arguments, options, tensors)
        if rules.waits(op, arguments, options):
            card.count_sync(name)
    card.count_op(name)


def _compute(op, arguments, options):
    with torch._C._DisableAutocast():  # CUDA's autocast has acted already, and the CPU's must not.
        if not rules.is_random(op):
            return op(*arguments, **options)
        with card.drawing():
            return op(*arguments, **options)


def _written(values, tensors):
    """The result of an in-place op: the caller's own tensor, in the shape that the op has given it."""
    for tensor in tensors:
        if tensor is values:
            return tensor
        if isinstance(tensor, CudaTensor) and tensor.on_host is values:
            if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
                with no_dispatch():
                    tensor.data = CudaTensor(values)
            return tensor
    return CudaTensor(values)


def _device_count():
    return 0 if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else 1


def _properties(device=None):
    card.initialise()
    major, minor = (6, 1) if card.fault == NO_KERNELS else card.capability
    return SimpleNamespace(
        name=NAME, major=major, minor=minor, total_memory=card.memory, L2_cache_size=50 * 2**20
    )


def _memory_info(device=None):
    card.initialise()
    return max(card.memory - card.used, 0), card.memory


def _current_device():
    card.initialise()
    return 0


def _synchronize(device=None):
    card.initialise()
    card.count_sync("synchronize")


def _cuda_functions():
    """Replacements for the functions of ``torch.cuda`` that ask the driver."""
    return {
        "_lazy_init": card.initialise,
        "is_initialized": lambda: card.initialised,
        "is_available": lambda: _device_count() > 0,
        "device_count": _device_count,
        "current_device": _current_device,
        "set_device": lambda device: card.initialise(),
        "get_device_properties": _properties,
        "mem_get_info": _memory_info,
        "memory_allocated": lambda device=None: card.used,
        "memory_reserved": lambda device=None: card.used,
        "max_memory_allocated": lambda device=None: card.peak,
        "empty_cache": lambda: None,
        "synchronize": _synchronize,
        "set_sync_debug_mode": lambda mode: setattr(card, "sync_debug_mode", mode),
        "is_current_stream_capturing": lambda: False,
        "manual_seed": card.generator.manual_seed,
        "manual_seed_all": card.generator.manual_seed,
        "get_rng_state": lambda device=None: card.generator.get_state(),
        "set_rng_state": lambda state, device=None: card.generator.set_state(state),
        "get_rng_state_all": lambda: [card.generator.get_state()],
        "set_rng_state_all": lambda states: [card.generator.set_state(state) for state in states],
    }


def _on_card_if_asked(build):
    """Sparse constructors reach CUDA's own code without passing the dispatcher."""

    def building(*arguments, device=None, **options):
        given = any(isinstance(argument, CudaTensor) for argument in arguments)
        if not (torch.device(device).type == "cuda" if device else given):
            return build(*arguments, device=device, **options)
        on_host = _map_tensors(lambda tensor: getattr(tensor, "on_host", tensor), arguments)
        return CudaTensor(build(*on_host, **options))

    return building


def _attention(query, key, value, attn_mask=None, *arguments, **options):
    """Attention by its formula. To choose a fused kernel, torch would ask the card."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    return torch._scaled_dot_product_attention_math(query, key, value, attn_mask, *arguments, **options)[0]


def install(reported_devices):
    """Plug the card in, for the rest of this thread's life. The argument comes from ``driver.load``."""
    for name, function in _cuda_functions().items():
        setattr(torch.cuda, name, function)
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    Tensor.pin_memory = lambda tensor: tensor.clone()
    torch.sparse_csr_tensor = _on_card_if_asked(torch.sparse_csr_tensor)
    torch.nn.functional.scaled_dot_product_attention = _attention
    torch.backends.cudnn.enabled = False

    # Torch puts in a device guard that does nothing, but only while it sees no device. That guard
    # claims eight devices, and autograd expects the driver to agree.
    torch._C._ensureCUDADeviceGuardSet()
    reported_devices.value = 8

    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=...)` then copies by an op.
    torch.autograd.set_multithreading_enabled(False)  # Autograd's own threads would have no card.
    torch.__future__.set_swap_module_params_on_conversion(True)  # `Module.to` keeps its parameters.
    # As for plain CUDA tensors, optimisers and clipping then take all parameters in one call.
    torch.utils._foreach_utils._foreach_supported_types.append(CudaTensor)
    sys.modules["torch.optim.optimizer"]._foreach_supported_types.append(CudaTensor)
    _Dispatcher().__enter__()
