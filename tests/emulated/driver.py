"""A stand-in for NVIDIA's driver, which answers the two questions that torch's C++ asks before any op."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

# The emulator relies on torch's private names. After an upgrade, try it and then change this.
TORCH = "2.14"

_NAME = "libcuda.so.1"
_SOURCE = r"""
signed char emulated_devices = 0;

/* c10::cuda::device_count(). Loaded first, this one wins over torch's own. */
signed char _ZN3c104cuda12device_countEv(void) { return emulated_devices; }

/* Autograd asks this of every device before a backward pass. */
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *active = 0;
    return 0;
}
"""


class UnavailableError(Exception):
    """Says why no GPU can be emulated on this machine."""


def load() -> ctypes.c_int8:
    """Build and load the driver. Returns the number of devices that it reports, which starts at 0."""
    if "torch" in sys.modules:
        raise RuntimeError("The emulated driver must be loaded before torch.")
    if sys.platform != "linux":
        raise UnavailableError("it needs Linux")
    if not version("torch").startswith(f"{TORCH}."):
        raise UnavailableError(f"it is written for torch {TORCH}, and this is {version('torch')}")
    if _has_real_driver():
        raise UnavailableError("this machine has NVIDIA's driver, so run `make test-gpu`")
    if not shutil.which("cc"):
        raise UnavailableError("it needs a C compiler, `cc`")
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "driver.c"), Path(folder, _NAME)
        source.write_text(_SOURCE)
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{_NAME}", "-o", library, source]
        try:
            subprocess.run(command, check=True, capture_output=True)
            driver = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        except (subprocess.CalledProcessError, OSError) as error:
            raise UnavailableError(f"its driver could not be built: {error}") from error
    return ctypes.c_int8.in_dll(driver, "emulated_devices")


def _has_real_driver():
    try:
        ctypes.CDLL(_NAME)
    except OSError:
        return False
    return True
