"""Checks of a job's plugins, training settings and initial weights, before any job starts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch

from irmanet.archive.searching import keeps_run_index
from irmanet.core.files import read_csv
from irmanet.core.terminal import log
from irmanet.data.dataset import DataSet
from irmanet.data.records import Record
from irmanet.data.seen import SeenImages
from irmanet.errors import IrmanetError, first_few
from irmanet.methods.network import Network
from irmanet.models.pretrained import local_folder
from irmanet.models.retrieval import Index
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import RunFolder
from irmanet.runs.format1 import seen_images
from irmanet.runs.run_data import RunData
from irmanet.training.trainer import check_extensions

# For unchecked weights, the data set last warned about. A sweep's jobs share it, so they warn only once.
_told: WeakValueDictionary[Path, DataSet] = WeakValueDictionary()


class _Ancestor(NamedTuple):
    """Weights that a job descends from. Their training images are known only while they are in their run."""

    weights: Path
    run: RunFolder | None = None
    is_fold: bool = False
    seen: SeenImages | None = None


def require_unseen(network: Network, data: RunData) -> None:
    """Refuse initial weights that have seen held-out images, and warn where that cannot be checked."""
    if network.allow_overlap:
        return
    records = data.dataset.records
    test = [records[at] for at in data.splits[0].test]
    val = [records[at] for split in data.splits for at in split.val]
    if not test and not val:
        return
    if network.pretrained and not network.init and (folder := local_folder(network.timm_name)):
        _tell_unchecked(folder, data.dataset)
    for weights, run, is_fold, seen in _ancestors(network.init):
        if not (run and seen):
            _tell_unchecked(weights, data.dataset)
            continue
        # That run's validation images may be used for validation again. A fold's model had different ones.
        again = set() if is_fold else _ids(_validation_of(run, seen), val)
        counts = {"test": len(_ids(seen, test)), "validation": len(_ids(seen, val) - again)}
        if found := [f"{count} {side} images" for side, count in counts.items() if count]:
            raise IrmanetError(
                f"model.init: {run.path} has seen {' and '.join(found)} of this run, or their patients, "
                "which would flatter the figures. Keep that run's data and split, or put those images on the "
                "training side. If the figures do not matter, or two sites' patients only happen to have the "
                "same ids, add model.allow_overlap=true."
            )


def seen_before(network: Network | None) -> list[SeenImages]:
    """Return the images that a job's initial weights were trained on."""
    return [ancestor.seen for ancestor in _ancestors(network.init if network else None) if ancestor.seen]


def _tell_unchecked(weights: Path, dataset: DataSet) -> None:
    if _told.get(weights) is dataset:
        return
    _told[weights] = dataset
    log(
        f"irmanet cannot check whether the weights in {weights} were trained on this run's test or "
        "validation images, which would flatter the figures. Only a run's folder with its index/ records "
        "that, so give model.init such a folder if there is one."
    )


def _ancestors(init: Path | None) -> Iterator[_Ancestor]:
    """Yield these weights, then the initial weights of their run, and so on as far as runs record it."""
    met = set()
    while init and init not in met:
        met.add(init)
        yield (ancestor := _ancestor(init))
        earlier = ancestor.run.config()["model"].get("init") if ancestor.run and ancestor.run.exists else None
        init = Path(earlier) if earlier else None
        if init and not init.exists() and ancestor.seen and ancestor.seen.inherited:
            return  # The earlier run is gone, but this ancestor has recorded the images that it saw.


def _ancestor(weights: Path) -> _Ancestor:
    if not weights.exists():
        return _Ancestor(weights)
    folder = weights if weights.is_dir() else weights.parent
    is_fold = folder.parent.name == "folds" and not keeps_run_index(folder)
    if is_fold:
        folder = folder.parents[1]
    elif folder.name == "model" and not keeps_run_index(folder):
        folder = folder.parent
    elif not weights.is_dir():
        return _Ancestor(weights)
    if not keeps_run_index(folder):  # An index/ beside a copied model may hold any images.
        return _Ancestor(weights)
    run, index = RunFolder(folder), folder / "index"
    seen = SeenImages.load(index) or (seen_images(run, Index.load(index)) if Index.exists(index) else None)
    return _Ancestor(weights, run, is_fold, seen)


def _validation_of(run: RunFolder, seen: SeenImages) -> SeenImages:
    rows = read_csv(file) if (file := run.path / "split.csv").is_file() else []
    names = {row["image_id"] for row in rows if row["split"] == "val"}
    images = {name: hashes for name, hashes in seen.images.items() if name in names}
    return replace(seen, images=images, patients=frozenset(), inherited=())


def _ids(seen: SeenImages, records: Sequence[Record]) -> set[str]:
    return {item.record.id for item in seen.among(records)} if records else set()


def check_parts(config: RunConfig, has_model: bool) -> None:
    """Run the checks of the network and the trainer's plugins, which need no data.

    Args:
        has_model: Whether the job goes on from a trained model, and so needs no initial weights.
    """
    with torch.random.fork_rng(devices=[]):
        if not has_model:
            config.method.check_network()
        if config.method.main_stages:
            check_extensions(config.trainer)


def check_against_data(config: RunConfig, data: RunData, is_new: bool) -> None:
    """Check the settings against the data. Only a new run is checked for overlap with initial weights."""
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
    """Refuse augmentation that an earlier release accepted. A run that began with it can still resume."""
    with torch.random.fork_rng(devices=[]):
        config.method.check_augmentation(config.scheme, config.trainer)


def require_same_sources(config: RunConfig, has_model: bool) -> None:
    """Refuse user code or initial weights that changed since the launch: the run would not reproduce."""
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
