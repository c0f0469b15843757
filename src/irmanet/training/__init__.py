"""All of Lightning: the modules, the DataModule, the Trainer, its callbacks and checkpoints, and stages."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Autoencoder", "Classifier", "MLPHead", "RadiographDataModule", "RadiographDataset"]

if TYPE_CHECKING:
    from irmanet.training.classifier import Classifier
    from irmanet.training.datamodule import RadiographDataModule
    from irmanet.training.loaders import RadiographDataset
    from irmanet.training.modules import Autoencoder, MLPHead
else:

    def __getattr__(name: str) -> object:
        # Loading Lightning takes seconds, which reading a run's curves should not pay.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        data = {"RadiographDataModule": "datamodule", "RadiographDataset": "loaders"}
        module = {**data, "Classifier": "classifier"}.get(name, "modules")
        return getattr(import_module(f"{__name__}.{module}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
