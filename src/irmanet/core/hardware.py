"""Which device, how many of them, which precision, and whether to compile."""

from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator, PositiveInt

from irmanet.core.environment import usable_memory
from irmanet.core.settings import Settings
from irmanet.errors import IrmanetError

Precision = Literal["32-true", "bf16-mixed", "16-mixed"]
_SHORT_NAMES = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


def _as_mode(value: object) -> object:
    return ("default" if value else None) if isinstance(value, bool) else value


class Hardware(Settings):
    accelerator: Literal["auto", "cpu", "gpu", "cuda"]
    devices: PositiveInt | Literal["auto"]
    precision: Annotated[Precision | Literal["auto"], BeforeValidator(lambda v: _SHORT_NAMES.get(str(v), v))]
    compile: Annotated[CompileMode | None, BeforeValidator(_as_mode)]

    @property
    def on_gpu(self) -> bool:
        return torch.cuda.is_available() if self.accelerator == "auto" else self.accelerator != "cpu"

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if self.on_gpu else "cpu")

    @property
    def processes(self) -> int:
        if self.devices == "auto":
            return torch.cuda.device_count() if self.on_gpu else 1
        return self.devices

    @property
    def chosen_precision(self) -> Precision:
        """The precision to use. ``auto`` takes bfloat16 only if native: emulated, float32 is faster."""
        if self.precision != "auto":
            return self.precision
        if self.on_gpu:
            return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "32-true"
        native = any(map(torch.cpu.get_capabilities().get, ("amx_tile", "avx512_bf16")))
        return "bf16-mixed" if native else "32-true"

    @property
    def memory(self) -> int:
        """The memory of one device, in bytes."""
        if self.on_gpu and torch.cuda.is_available():
            return torch.cuda.get_device_properties(0).total_memory
        return usable_memory()

    def require(self) -> None:
        """Refuse hardware that this machine lacks."""
        if self.on_gpu and (found := torch.cuda.device_count()) < max(1, self.processes):
            raise IrmanetError(
                f"trainer.accelerator={self.accelerator} with trainer.devices={self.devices} needs more "
                f"than the {found} GPUs here. Lower the number, or use trainer.accelerator=cpu."
            )
        if not self.on_gpu and self.precision == "16-mixed":
            raise IrmanetError("trainer.precision=16-mixed needs a GPU. Use bf16-mixed or 32-true.")
