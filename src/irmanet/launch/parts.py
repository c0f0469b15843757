"""Checks of a job's parts and training settings, so that a mistake in one is found before any job starts."""

import torch

from irmanet.config.run_config import RunConfig
from irmanet.errors import IrmanetError, first_few
from irmanet.launch.overlap import require_unseen
from irmanet.runs.run_data import RunData
from irmanet.training.extensions import check_extensions


def check_parts(config: RunConfig, has_model: bool) -> None:
    """What needs no data.

    Args:
        has_model: Whether the job goes on from a trained model, and so needs no first weights.
    """
    with torch.random.fork_rng(devices=[]):
        if not has_model:
            config.method.check_network()
        if config.method.main_stages:
            check_extensions(config.trainer)


def check_against_data(config: RunConfig, data: RunData, is_new: bool) -> None:
    """Only a new run is checked for overlap with its first weights. A stored run's split was accepted."""
    trainer, first = config.trainer, data.splits[0]
    config.method.check_mirroring(config.scheme, trainer)
    for key, is_set in {"patience": trainer.patience, "keep": trainer.keep == "best"}.items():
        if is_set and config.uses(f"trainer.{key}") and (not len(first.val) or _refits(config)):
            remedy = "Set split.refit=false" if _refits(config) else "Raise split.validation"
            raise IrmanetError(f"trainer.{key} needs validation images, and this model has none. {remedy}.")
    interval = trainer.flags.get("val_check_interval")
    batches = config.method.batches(min(len(split.train) for split in data.splits), trainer)
    if isinstance(interval, int) and 0 < batches < interval:
        raise IrmanetError(
            f"trainer.val_check_interval={interval} is more than an epoch's {batches} batches."
        )
    if (network := config.method.network) and is_new:
        require_unseen(network, data)


def check_new_job(config: RunConfig) -> None:
    """Refuse what an earlier release accepted. A run that began with it can still be resumed."""
    with torch.random.fork_rng(devices=[]):
        config.method.check_augmentation(config.scheme, config.trainer)


def require_same_sources(config: RunConfig, has_model: bool) -> None:
    """Half a run with one loss and half with another would be a result that nothing can repeat."""
    changed = [
        f"{module}, which {key} uses"
        for key, digests in config.code_digests().items()
        for module, digest in digests.items()
        if config.sources.get(module) != digest
    ]
    if (network := config.method.network) and not has_model:
        changed += [
            f"the weights of {key}"
            for key, now in network.weight_digests().items()
            if config.sources.get(key) != now
        ]
    if changed:
        raise IrmanetError(
            f"Changed since the run was launched: {first_few(changed, '; ', limit=3)}. "
            "Undo the change, or train a new run."
        )


def _refits(config: RunConfig) -> bool:
    return config.split.folds > 1 and config.split.refit
