"""``data.unlabelled``: the images that a model adapts to, without any that would leak into its scores."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

from irmanet.core.files import exclusive
from irmanet.core.spelling import column_name
from irmanet.core.terminal import log
from irmanet.data.copies import find_copies
from irmanet.data.dataset import DataSet, read_images
from irmanet.data.groups import Grouping, group_of
from irmanet.data.image_store import ImageStore
from irmanet.data.patients import NO_COLUMN, lack_patients, with_dicom_patients
from irmanet.data.readers.tables import NoHeaderError, read_table
from irmanet.data.records import Record, by_name, spread
from irmanet.data.sources import FolderSource, Source, TableSource
from irmanet.data.splits import Split, linked_groups
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import Scheme

_MOST_IMAGES = 2048  # Enough to see what a hospital's images look like, and a few minutes on a CPU.
_LEAST_IMAGES = 50  # With fewer, the share of changed answers is too coarse to check.


def list_unlabelled(source: Source) -> list[Record]:
    """List a sample of the images in the folder or the table ``source.unlabelled``, without any labels."""
    if (path := source.unlabelled) is None:
        return []
    if not path.exists():
        raise IrmanetError(f"data.unlabelled: {path} does not exist. Name a folder or a table of images.")
    pattern = getattr(source, "patient_pattern", None)
    try:
        if path.is_dir():
            listed = FolderSource(name="folder", root=path, patient_pattern=pattern).listed(need_labels=False)
        elif isinstance(source, TableSource):
            listed = _in_table(source.model_copy(update={"file": path, "split": "none", "code_column": None}))
        else:
            listed = _in_table(TableSource(name="table", file=path, split="none", patient_pattern=pattern))
    except IrmanetError as error:
        raise IrmanetError(f"data.unlabelled: {error}") from error
    if len(listed) < _LEAST_IMAGES:
        raise IrmanetError(
            f"data.unlabelled: {path} has {len(listed)} images, and adapting takes at least {_LEAST_IMAGES}."
        )
    return [replace(record, labels={}, split=None) for record in spread(by_name(listed), _MOST_IMAGES)]


def _in_table(table: TableSource) -> list[Record]:
    """List a table's images. It may be a single column, with or without a heading."""
    try:
        return table.listed()
    except IrmanetError as error:
        if len(read_table(table.file, encoding=table.encoding, header=False).columns) > 1:
            if not (table.header and isinstance(error, NoHeaderError)):
                raise
            # The usual advice is to change data.image or data.header, which the training table needs.
            raise IrmanetError(
                f"{table.file} has several columns. Head its column of images '{table.image}'. "
                "If it is a plain list, put quotes around the names that hold a comma or a semicolon."
            ) from error
    first, *others = table.model_copy(update={"header": False, "image": "1", "patient": None}).listed()
    return [first, *others] if first.path.exists() else others


def read_unlabelled(
    source: Source, dataset: DataSet, scheme: Scheme, splits: Sequence[Split], cache_root: Path, reduced: bool
) -> list[Record]:
    """Read the images to adapt to. Leave out labelled images, and those related to any held-out image."""
    if not (listed := list_unlabelled(source)):
        return []
    store = ImageStore(cache_root)
    with exclusive(store.root):
        records, unreadable = read_images(listed, partial(store.admit, reduced=reduced))
    if unreadable:
        log(f"data.unlabelled: going on without {first_few(list(map(str, unreadable)), '; ', limit=3)}")
    by_headers = (getattr(source, "patient", None) or "").casefold() != NO_COLUMN
    if by_headers and lack_patients(records):
        records = with_dicom_patients(records, unless_all_alike=True)
    held_out = {at for split in splits for at in (*split.val.tolist(), *split.test.tolist())}
    labelled = {r.content for r in dataset.records if scheme.label(r.labels) is not None}
    group = column_name(getattr(source, "group", None) or "")
    related = _related([*dataset.records, *records], len(dataset.records), held_out, by_headers, group)
    apart = [record for at, record in enumerate(records, len(dataset.records)) if at not in related]
    # A blank image has no hash, and nothing to learn from.
    usable = list({r.content: r for r in apart if r.perceptual_hash and r.content not in labelled}.values())
    log(
        f"data.unlabelled: {len(usable)} of {len(listed)} images can be adapted to. "
        f"{len(records) - len(apart)} share a picture, patient or group with a test or validation image."
    )
    known = {record.content for record in dataset.records}
    nameless = sum(not (record.patient or record.content in known) for record in usable)
    if nameless and any(dataset.records[at].patient for at in held_out):
        log(
            f"{nameless} unlabelled images name no patient, so they could be of a test or validation image's "
            "patient. If so, list them with their patients in a table, and give that as data.unlabelled."
        )
    ungrouped = sum(not (record.group or record.content in known) for record in usable)
    if ungrouped and group and group not in get_args(Grouping):
        log(
            f"{ungrouped} unlabelled images have no '{group}', so they could be in a test or validation "
            "image's group. If so, give data.unlabelled a table with that column."
        )
    if len(usable) < _LEAST_IMAGES:
        log(f"The model is not adapted, which takes at least {_LEAST_IMAGES} images.")
        return []
    return usable


def _related(
    images: Sequence[Record], known: int, held_out: set[int], by_headers: bool, group: str
) -> set[int]:
    """The positions of the images that share a picture, a patient or a group with a held-out image.

    Args:
        images: The data set's ``known`` records, and then the unlabelled ones.
        by_headers: Whether to compare DICOM headers too, whose ids may differ from a table's.
        group: The value of ``data.group``.
    """
    links = find_copies([image.signature for image in images], known)
    namings = [images, with_dicom_patients(images, unless_all_alike=True)] if by_headers else [images]
    for grouping in get_args(Grouping):
        if grouping == group:  # No table need list the unlabelled images, so their files name the groups.
            namings.append([replace(one, group=group_of(one.path.resolve(), grouping)) for one in images])
    linked = (positions for named in namings for positions in linked_groups(named, links))
    return {at for positions in linked if not held_out.isdisjoint(positions) for at in positions}
