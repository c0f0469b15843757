"""Which device, how many of them, which precision, and whether to compile.

A GPU that the driver lists need not work: the driver can be too old for this build of torch, or the build
can lack kernels for the card. Only trying tells. A tiny op takes a CUDA context with its memory, so it is
left to the process that computes. A process that only checks and launches jobs at most starts the driver.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator, PositiveInt

from irmanet.core.environment import restored, usable_memory
from irmanet.core.settings import Settings
from irmanet.core.terminal import log
from irmanet.errors import IrmanetError, first_line, out_of_memory

Precision = Literal["32-true", "bf16-mixed", "16-mixed"]
_SHORT_NAMES = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]

_CPU, _GPU = torch.device("cpu"), torch.device("cuda")
# Lightning sets this to 1, whereupon torch.cuda.is_available() counts the cards without starting the driver.
_COUNT_ONLY = "PYTORCH_NVML_BASED_CUDA_CHECK"
_BUILDS = "https://pytorch.org/get-started/locally"
# Why each device that this process has tried cannot be used, or None if it has computed.
_faults: dict[torch.device, str | None] = {}


def choose_device(wanted: str | torch.device | None = None) -> torch.device:
    """Return the device to compute on: ``wanted``, or else a GPU if there is one that works.

    Raises:
        IrmanetError: If a wanted GPU does not work, or if the GPU is busy or full.
    """
    device = torch.device(wanted) if wanted else _GPU if _gpus() else _CPU
    if device.type == "cuda" and not _works(device, compute=True, required=bool(wanted)):
        return _CPU
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Whether a device computes in bfloat16 natively. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("amx_tile", "avx512_bf16")))


def _gpus() -> int:
    """Count the visible GPUs without starting the driver. None counts once the first has failed."""
    return 0 if _faults.get(_GPU) else torch.cuda.device_count()


def _works(device: torch.device, compute: bool, required: bool) -> bool:
    """Start the driver and, with ``compute``, run a tiny op. Raise or log once if that fails."""
    if device not in _faults:
        try:
            with warnings.catch_warnings(action="ignore"):  # torch's warnings would repeat the fault.
                torch.cuda.init()
                if compute:
                    torch.ones(1, device=device).add(1).item()
                    _faults[device] = None
        except Exception as error:  # torch also raises AssertionError and DeferredCudaCallError here.
            if out_of_memory(error) or "busy or unavailable" in str(error):
                # The card itself is sound, and the CPU could take days over what it does in an hour.
                raise IrmanetError(
                    f"The GPU is busy or full ({first_line(error)}). Stop the programs that use it "
                    "(nvidia-smi lists them), name another in CUDA_VISIBLE_DEVICES, or leave that variable "
                    "empty to use the CPU."
                ) from None
            _faults[device] = _describe(error)
            if not required:
                log(f"Going on with the CPU, since the GPU cannot be used: {_faults[device]}")
    if (fault := _faults.get(device)) and required:
        raise IrmanetError(f"The GPU cannot be used: {fault} Or choose cpu as the accelerator or device.")
    return not fault


def _describe(error: Exception) -> str:
    """Say why CUDA failed, and the way out."""
    build = f"torch {torch.__version__}"
    if "too old" in str(error) or "driver version is insufficient" in str(error):
        return (
            f"its driver is too old for {build}. Update the driver, or install torch and torchvision for "
            f"the CUDA version that nvidia-smi shows ({_BUILDS})."
        )
    if "no kernel image" in str(error):
        return (
            f"{build} has no kernels for this card. Install torch and torchvision for a CUDA version that "
            f"supports it ({_BUILDS})."
        )
    cause = first_line(error).partition(". ")[0].rstrip(".")
    return f"{build} says: {cause}. Check nvidia-smi and CUDA_VISIBLE_DEVICES."


def _as_mode(value: object) -> object:
    return ("default" if value else None) if isinstance(value, bool) else value


class Hardware(Settings):
    accelerator: Literal["auto", "cpu", "gpu", "cuda"]
    devices: PositiveInt | Literal["auto"]
    precision: Annotated[Precision | Literal["auto"], BeforeValidator(lambda v: _SHORT_NAMES.get(str(v), v))]
    compile: Annotated[CompileMode | None, BeforeValidator(_as_mode)]

    @property
    def on_gpu(self) -> bool:
        """Whether the job is meant for GPUs. ``auto`` trusts a visible GPU until it is tried and fails."""
        return _gpus() > 0 if self.accelerator == "auto" else self.accelerator != "cpu"

    @property
    def device(self) -> torch.device:
        """The device to compute on. This tries the GPU, so a process that only launches must not ask."""
        return choose_device(None if self.accelerator == "auto" else _GPU if self.on_gpu else _CPU)

    @property
    def processes(self) -> int:
        if self.devices == "auto":
            return torch.cuda.device_count() if self.on_gpu else 1
        return self.devices

    @property
    def chosen_precision(self) -> Precision:
        """The precision to use. ``auto`` takes bfloat16 only if it is native."""
        if self.precision != "auto":
            return self.precision
        return "bf16-mixed" if has_bfloat16(_GPU if self.on_gpu else _CPU) else "32-true"

    @property
    def memory(self) -> int:
        """The memory of one device, in bytes."""
        if self._start_driver():
            return torch.cuda.get_device_properties(0).total_memory
        return usable_memory()

    @property
    def gpu_name(self) -> str | None:
        return torch.cuda.get_device_name() if self._start_driver() else None

    def require(self) -> None:
        """Refuse hardware that this machine lacks."""
        self._start_driver()
        if self.on_gpu and (found := torch.cuda.device_count()) < max(1, self.processes):
            raise IrmanetError(
                f"trainer.accelerator={self.accelerator} with trainer.devices={self.devices} needs more "
                f"than the {found} GPUs here. Lower the number, or use trainer.accelerator=cpu."
            )
        if not self.on_gpu and self.precision == "16-mixed":
            raise IrmanetError("trainer.precision=16-mixed needs a GPU. Use bf16-mixed or 32-true.")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Choose the device for a job in this process. A job on the CPU sees no GPU while it runs.

        Lightning, torch's optimisers and its compiler call CUDA whenever a card is visible, even for
        a model on the CPU. That takes the card's memory, and fails if the card is unusable or busy.
        """
        device = self.device
        self.require()
        if device.type == "cuda" or not torch.cuda.device_count():
            yield
            return
        # The driver reads CUDA_VISIBLE_DEVICES only as it starts, and a later job may want the GPU.
        with restored({_COUNT_ONLY: "0"}), warnings.catch_warnings(action="ignore"):
            torch.cuda.is_available()
        with restored({"CUDA_VISIBLE_DEVICES": "", _COUNT_ONLY: "1"}):
            yield

    def _start_driver(self) -> bool:
        """Return whether the job has a GPU whose driver starts. This takes no CUDA context."""
        if not (self.on_gpu and torch.cuda.device_count()):
            return False
        return _works(_GPU, compute=False, required=self.accelerator != "auto")
