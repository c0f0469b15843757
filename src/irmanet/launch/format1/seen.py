"""What a model of format 1 was trained on. Its index has exact pixel digests, but no other hashes."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from irmanet.config.run_config import RunConfig
from irmanet.data.dataset import read_images
from irmanet.data.image_store import identify
from irmanet.data.patients import lack_patients, with_dicom_patients
from irmanet.data.records import Record
from irmanet.data.seen import SeenImages
from irmanet.errors import IrmanetError
from irmanet.retrieval import Index
from irmanet.runs.folder import RunFolder
from irmanet.terminal import tell


def seen_images(run: RunFolder, index: Index) -> SeenImages:
    """Hash the training files and look their patients up, as far as both are still in place."""
    listed = _listed(run)
    indexed = []
    for entry in index.entries:
        record = Record(entry.id, "", Path(entry.path), {}, content=entry.content)
        row = (listed or {}).get(entry.id, record)
        indexed.append(replace(record, patient=row.patient, case=row.case))
    readable, gone = read_images(indexed, identify)
    if listed is None:
        tell("This model's table of labels cannot be read, so the patients that it names are not recognised.")
    if gone:
        tell(f"{len(gone)} of its training files are gone, so only exact copies of those are recognised.")
    if lack_patients(indexed):
        readable = with_dicom_patients(readable, unless_all_alike=True)
    contents = {record.id: record.content for record in indexed}
    return SeenImages.of([*(replace(r, content=contents[r.id]) for r in readable), *(x.record for x in gone)])


def _listed(run: RunFolder) -> dict[str, Record] | None:
    with suppress(IrmanetError):
        if run.exists:
            config = RunConfig.parse(run.config())
            listed = config.data.listed(format2=True) if config.data.name == "table" else []
            return {record.id: record for record in listed}
    return None
