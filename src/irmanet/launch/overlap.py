"""Whether the weights that a job starts from were trained on the images that it holds out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from irmanet.archive.own_index import keeps_own_index
from irmanet.data.records import Record
from irmanet.data.seen import SeenImages
from irmanet.errors import IrmanetError
from irmanet.files import read_csv
from irmanet.launch.format1.seen import seen_images
from irmanet.methods.network import Network
from irmanet.retrieval import Index
from irmanet.runs.folder import RunFolder
from irmanet.runs.run_data import RunData


def require_unseen(network: Network, data: RunData) -> None:
    if network.allow_overlap:
        return
    records = data.dataset.records
    test = [records[at] for at in data.splits[0].test]
    val = [records[at] for split in data.splits for at in split.val]
    for run, is_fold in _ancestors(network.init):
        if not (seen := _seen_by(run)):
            continue
        # What that run only validated on may validate again. A fold's model has other validation images.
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
    """What the weights that a job starts from were trained on."""
    return [seen for run, _ in _ancestors(network.init if network else None) if (seen := _seen_by(run))]


def _ancestors(init: Path | None) -> Iterator[tuple[RunFolder, bool]]:
    """The run that holds these weights, the one that it started from, and so on while they exist."""
    met = set()
    while init and init.exists() and init not in met:
        met.add(init)
        folder = init if init.is_dir() else init.parent
        is_fold = folder.parent.name == "folds" and not keeps_own_index(folder)
        if is_fold:
            folder = folder.parents[1]
        elif folder.name == "model" and not keeps_own_index(folder):
            folder = folder.parent
        elif not init.is_dir():
            return
        yield (run := RunFolder(folder)), is_fold
        earlier = run.config()["model"].get("init") if run.exists else None
        init = Path(earlier) if earlier else None


def _seen_by(run: RunFolder) -> SeenImages | None:
    index = run.path / "index"
    return SeenImages.load(index) or (seen_images(run, Index.load(index)) if Index.exists(index) else None)


def _validation_of(run: RunFolder, seen: SeenImages) -> SeenImages:
    rows = read_csv(file) if (file := run.path / "split.csv").is_file() else []
    names = {row["image_id"] for row in rows if row["split"] == "val"}
    images = {name: hashes for name, hashes in seen.images.items() if name in names}
    return replace(seen, images=images, patients=frozenset(), inherited=())


def _ids(seen: SeenImages, records: Sequence[Record]) -> set[str]:
    return {item.record.id for item in seen.among(records)} if records else set()
