"""Traces the images that a job's initial weights were trained on, to keep them out of its tests."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from irmanet.archive.searching import keeps_run_index
from irmanet.core.files import read_csv
from irmanet.core.terminal import log
from irmanet.data.dataset import DataSet
from irmanet.data.records import Record
from irmanet.data.seen import SeenImages
from irmanet.errors import IrmanetError
from irmanet.methods.network import Network
from irmanet.models.pretrained import local_folder
from irmanet.models.retrieval import Index
from irmanet.runs.folder import Run
from irmanet.runs.format1 import seen_images
from irmanet.runs.layout import File
from irmanet.runs.run_data import RunData

# For unchecked weights, the data set last warned about. A sweep's jobs share it, so they warn only once.
_warned: WeakValueDictionary[Path, DataSet] = WeakValueDictionary()


class _Ancestor(NamedTuple):
    """Weights that a job descends from. Their training images are known only while they are in their run."""

    weights: Path
    run: Run | None = None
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
        _warn_unchecked(folder, data.dataset)
    for weights, run, is_fold, seen in _ancestors(network.init):
        if not (run and seen):
            _warn_unchecked(weights, data.dataset)
            continue
        # That run's validation images may be used for validation again. A fold's model had different ones.
        again = set() if is_fold else _ids(_validation_of(run, seen), val)
        counts = {"test": len(_ids(seen, test)), "validation": len(_ids(seen, val) - again)}
        if found := [f"{count} {split} images" for split, count in counts.items() if count]:
            raise IrmanetError(
                f"model.init: {run.path} has seen {' and '.join(found)} of this run, or their patients or "
                "groups, so the metrics would be optimistic. Keep that run's data and split, or move those "
                "images to the training split. If the metrics do not matter, or two sites' patients only "
                "happen to have the same ids, add model.allow_overlap=true."
            )


def seen_before(network: Network | None) -> list[SeenImages]:
    """Return the images that a job's initial weights were trained on."""
    return [ancestor.seen for ancestor in _ancestors(network.init if network else None) if ancestor.seen]


def _warn_unchecked(weights: Path, dataset: DataSet) -> None:
    if _warned.get(weights) is dataset:
        return
    _warned[weights] = dataset
    log(
        f"irmanet cannot check whether the weights in {weights} were trained on this run's test or "
        "validation images, which would make the metrics optimistic. Only a run's folder with its index/ "
        "records that, so give model.init such a folder if there is one."
    )


def _ancestors(init: Path | None) -> Iterator[_Ancestor]:
    """Yield these weights, then the initial weights of their run, and so on as far as runs record it."""
    met = set()
    while init and init not in met:
        met.add(init)
        yield (ancestor := _ancestor(init))
        run = ancestor.run
        earlier = run.stored_config["model"].get("init") if run and run.exists else None
        init = Path(earlier) if earlier else None
        if init and not init.exists() and ancestor.seen and ancestor.seen.inherited:
            return  # The earlier run is gone, but this ancestor has recorded the images that it saw.


def _ancestor(weights: Path) -> _Ancestor:
    if not weights.exists():
        return _Ancestor(weights)
    folder = weights if weights.is_dir() else weights.parent
    is_fold = folder.parent.name == File.FOLD_MODELS and not keeps_run_index(folder)
    if is_fold:
        folder = folder.parents[1]
    elif folder.name == File.MODEL and not keeps_run_index(folder):
        folder = folder.parent
    elif not weights.is_dir():
        return _Ancestor(weights)
    if not keeps_run_index(folder):  # An index/ beside a copied model may hold any images.
        return _Ancestor(weights)
    run, index = Run(folder), folder / File.INDEX
    seen = SeenImages.load(index) or (seen_images(run, Index.load(index)) if Index.exists(index) else None)
    return _Ancestor(weights, run, is_fold, seen)


def _validation_of(run: Run, seen: SeenImages) -> SeenImages:
    rows = read_csv(file) if (file := run.path / File.SPLIT).is_file() else []
    names = {row["image_id"] for row in rows if row["split"] == "val"}
    images = {name: hashes for name, hashes in seen.images.items() if name in names}
    return replace(seen, images=images, patients=frozenset(), groups=frozenset(), inherited=())


def _ids(seen: SeenImages, records: Sequence[Record]) -> set[str]:
    return {item.record.id for item in seen.among(records)} if records else set()
