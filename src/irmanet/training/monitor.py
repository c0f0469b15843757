"""The monitored value, which early stopping, the best epoch and pruning go by."""

from collections.abc import Iterable
from typing import NamedTuple

from pytorch_lightning import LightningModule
from torchmetrics import Metric, MetricCollection

from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.irma.error import error_name
from irmanet.training.curves import AUROC, BUILT_IN, SCORES
from irmanet.training.settings import Length

MONITOR_KEYS = ("trainer.monitor", "trainer.monitor_mode")
_HIGHER_IS_BETTER = {name: name.endswith(("accuracy", "auroc")) for name in (*BUILT_IN, *SCORES)}


class Monitor(NamedTuple):
    """The name of a logged value, and its direction."""

    name: str
    higher_is_better: bool


def monitored(settings: Length, module: LightningModule | None = None) -> Monitor:
    """Return what ``trainer.monitor`` means for a stage's module. The stage ``autoencoder`` has only a loss.

    Raises:
        IrmanetError: If neither irmanet, a torchmetric of the module nor the user says the direction.
    """
    if getattr(module, "stage", "").rpartition("/")[2] == "autoencoder":
        return Monitor("val_loss", False)
    name, mode = settings.monitor, settings.monitor_mode
    if name in _HIGHER_IS_BETTER and mode and (mode == "max") != _HIGHER_IS_BETTER[name]:
        raise IrmanetError(f"trainer.monitor_mode={mode} would seek the worst {name}. Leave it out.")
    if mode:
        return Monitor(name, mode == "max")
    directions = (_directions(module) if module else {}) | _HIGHER_IS_BETTER
    if name not in directions:
        known = sorted(directions.keys() - {*SCORES} | {AUROC})
        raise IrmanetError(
            f"trainer.monitor={name}: irmanet cannot tell whether lower or higher is better. If your code "
            f"logs that name, add trainer.monitor_mode=min or max. It can tell for {', '.join(known)}."
        )
    return Monitor(name, directions[name])


def _directions(module: LightningModule) -> dict[str, bool]:
    """Return ``higher_is_better`` of the module's torchmetrics that state it, by name."""
    metrics: dict[str, Metric] = {}
    for name, child in module.named_children():
        if isinstance(child, Metric):
            metrics[name] = child
        elif isinstance(child, MetricCollection) and name != "test_metrics":
            metrics.update(child.items())
    return {name: one.higher_is_better for name, one in metrics.items() if one.higher_is_better is not None}


def error_curve(scheme: Scheme | None) -> str | None:
    """Return the name of the curve of the scheme's hierarchical or absolute error, if it has one."""
    if scheme and scheme.is_ordered:
        return "val_mae"
    name = scheme and error_name(scheme)
    return f"val_{name}_mean" if name else None


def built_in_names(scheme: Scheme | None) -> list[str]:
    """Return the names that irmanet logs in a stage that learns this scheme's labels."""
    return [*BUILT_IN, AUROC, *filter(None, [error_curve(scheme)])]


def never_logged(name: str, offered: Iterable[str]) -> str:
    """Return the message for a ``trainer.monitor`` that nothing logs."""
    needs = " It needs a class that some validation images have and others lack." * (name == AUROC)
    return f"trainer.monitor={name}: nothing logs that name.{needs} Choose from {', '.join(sorted(offered))}."
