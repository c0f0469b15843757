"""Importing this module, before torch, gives the process the emulated card."""

from tests.emulated import driver

_reported_devices = driver.load()

import torch  # noqa: E402

if torch.version.cuda is None:
    raise driver.UnavailableError(
        f"it needs a torch that was built for CUDA, and this is {torch.__version__}"
    )

from tests.emulated import emulator  # noqa: E402

emulator.install(_reported_devices)
