"""Hashes of a model's training images, patients and groups, used to recognise them in other data sets."""

import hmac
import secrets
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from irmanet.core.files import read_json, replacing, write_json
from irmanet.data import detail
from irmanet.data.copies import copy_groups, find_copies
from irmanet.data.groups import group_ids
from irmanet.data.records import LeftOut, Record, Signature
from irmanet.errors import IrmanetError

FORMAT = 2  # Format 1 has no detail maps.
FILE = "seen.json"
MAPS_FILE = "seen.bin"  # The detail maps, one after another. As text they would take gigabytes to read.
KNOWN_PATIENT = "the model was trained on this patient"
KNOWN_GROUP = "the model was trained on this group"


@dataclass(frozen=True)
class SeenImages:
    """A run's training images and patients. Stored beside its index, never in its model or in MLflow.

    Attributes:
        salt: Random for each run, so that two runs' files do not show who is in both.
        images: Each image's signature, by name.
        patients: The salted hashes of the patient ids.
        inherited: The ``SeenImages`` of the runs whose weights this run started from, and of the
            images that it was adapted on.
        unlabelled: Whether the model was only adapted on these images, without their labels.
        grouping: The run's ``data.group``.
        groups: The salted hashes of the groups' ids.
    """

    salt: bytes
    images: dict[str, Signature]
    patients: frozenset[str]
    inherited: Sequence["SeenImages"] = ()
    unlabelled: bool = False
    grouping: str | None = None
    groups: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls, records: Sequence[Record], sources: Iterable["SeenImages"] = (), grouping: str | None = None
    ) -> Self:
        salt = secrets.token_bytes(16)
        images = {record.id: record.signature for record in records}
        patients = frozenset(hashed for record in records for hashed in _salted_ids(salt, record))
        groups = frozenset(hashed for record in records for hashed in _salted_groups(salt, record, grouping))
        runs = (run for source in sources for run in (source, *source.inherited))
        inherited = {run.salt: replace(run, inherited=()) for run in runs}
        return cls(salt, images, patients, list(inherited.values()), grouping=grouping, groups=groups)

    @classmethod
    def of_unlabelled(cls, records: Sequence[Record]) -> Self:
        return replace(cls.of(records), unlabelled=True)

    def save(self, folder: Path) -> None:
        images = (image for run in (self, *self.inherited) for image in run.images.values())
        with replacing(folder / MAPS_FILE) as partial, partial.open("wb") as file:
            file.writelines(image.detail for image in images if image.detail)
        inherited = [source._stored() for source in self.inherited]
        write_json(folder / FILE, {"format": FORMAT, **self._stored(), "inherited": inherited})

    def _stored(self) -> dict[str, Any]:
        images = {
            name: [content, bits and bits.hex(), bool(has_map)]
            for name, (content, bits, has_map) in self.images.items()
        }
        stored: dict[str, Any] = {
            "salt": self.salt.hex(),
            "patients": sorted(self.patients),
            "images": images,
        }
        stored |= {"grouping": self.grouping, "groups": sorted(self.groups)} if self.groups else {}
        return stored | ({"unlabelled": True} if self.unlabelled else {})

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        if not (folder / FILE).is_file():
            return None
        with closing(_stored_maps(folder / MAPS_FILE)) as maps:
            return cls._restored(read_json(folder / FILE, FORMAT), maps)

    @classmethod
    def _restored(cls, stored: dict[str, Any], maps: Iterator[bytes]) -> Self:
        images = {
            name: Signature(content, bits and bytes.fromhex(bits), next(maps) if any(has_map) else None)
            for name, (content, bits, *has_map) in stored["images"].items()
        }
        inherited = [cls._restored(source, maps) for source in stored.get("inherited", ())]
        salt, patients = bytes.fromhex(stored["salt"]), frozenset(stored["patients"])
        grouping, groups = stored.get("grouping"), frozenset(stored.get("groups", ()))
        return cls(salt, images, patients, inherited, stored.get("unlabelled", False), grouping, groups)

    def among(
        self, records: Sequence[Record], by_patient: bool = True, unlabelled: bool = False
    ) -> list[LeftOut]:
        """The records whose image, patient or group the model was trained on.

        Args:
            by_patient: Whether the ids of patients and groups count, or only the pixels.
            unlabelled: Whether to look among the images that it was adapted on instead.
        """
        found: dict[str, LeftOut] = {}
        for seen in (one for one in (*self.inherited, self) if one.unlabelled == unlabelled):
            for record, twin in zip(records, seen._twins(records), strict=True):
                if twin is not None:
                    found[record.id] = LeftOut(record, f"the model was trained on it, as {twin}", leaks=True)
                elif by_patient and (reason := seen._known_id(record)):
                    found.setdefault(record.id, LeftOut(record, reason, leaks=True))
        return list(found.values())

    def _known_id(self, record: Record) -> str | None:
        """Say which of a record's ids was seen, if any."""
        if not self.patients.isdisjoint(_salted_ids(self.salt, record)):
            return KNOWN_PATIENT
        if record.patient and self.patients:  # A group has one patient, so an equal id is a coincidence.
            return None
        return KNOWN_GROUP if self.groups & _salted_groups(self.salt, record, self.grouping) else None

    def _twins(self, records: Sequence[Record]) -> list[str | None]:
        images = [*self.images.values(), *(record.signature for record in records)]
        names, groups = list(self.images), copy_groups(find_copies(images, known=len(self.images)))
        by_copy = {at: names[group[0]] for group in groups if group[0] < len(names) for at in group}
        by_content = {image.content: name for name, image in self.images.items()}
        return [
            by_content.get(record.content) or by_copy.get(position)
            for position, record in enumerate(records, start=len(self.images))
        ]


def _stored_maps(path: Path) -> Generator[bytes, None, None]:
    """Yield the stored detail maps. Raise if more maps are asked for than the file holds."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        while len(packed := file.read(detail.BYTES)) == detail.BYTES:
            yield packed
    raise IrmanetError(
        f"{path} is missing or cut short, so the images that the model was trained on cannot be recognised. "
        f"Copy it from where {FILE} beside it came from."
    )


def _salted_ids(salt: bytes, record: Record) -> list[str]:
    """Salted hashes of a record's patient and case, kept apart since case 3 need not be patient 3."""
    ids = (record.patient, record.case and f"case {record.case}")
    return [_salted(salt, name) for name in ids if name]


def _salted_groups(salt: bytes, record: Record, grouping: str | None) -> set[str]:
    return {_salted(salt, f"group {name}") for name in group_ids(record, grouping)} if grouping else set()


def _salted(salt: bytes, name: str) -> str:
    return hmac.digest(salt, name.encode(), "sha256").hex()[:32]
