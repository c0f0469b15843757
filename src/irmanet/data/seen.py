"""What a model was trained on, as hashes by which its images and patients are recognised elsewhere."""

import hmac
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from scipy.cluster.hierarchy import DisjointSet

from irmanet.data.copies import copy_pairs
from irmanet.data.records import LeftOut, Record
from irmanet.files import read_json, write_json

FORMAT = 1
FILE = "seen.json"
KNOWN_PATIENT = "the model was trained on this patient"


@dataclass(frozen=True)
class SeenImages:
    """Kept beside a run's index, and so never in its model or in MLflow.

    Attributes:
        salt: Random for each run, so that two runs' files do not show who is in both.
        images: By name, the digest of the pixels and the perceptual hash.
        patients: Their salted hashes.
        inherited: The same of the runs whose weights it started from.
    """

    salt: bytes
    images: dict[str, tuple[str | None, bytes | None]]
    patients: frozenset[str]
    inherited: Sequence["SeenImages"] = ()

    @classmethod
    def of(cls, records: Sequence[Record], sources: Iterable["SeenImages"] = ()) -> Self:
        salt = secrets.token_bytes(16)
        images = {record.id: (record.content, record.perceptual_hash) for record in records}
        patients = frozenset(hashed for record in records for hashed in _salted_ids(salt, record))
        inherited = {one.salt: replace(one, inherited=()) for own in sources for one in (own, *own.inherited)}
        return cls(salt, images, patients, list(inherited.values()))

    def save(self, folder: Path) -> None:
        inherited = [source._stored() for source in self.inherited]
        write_json(folder / FILE, {"format": FORMAT, **self._stored(), "inherited": inherited})

    def _stored(self) -> dict[str, Any]:
        images = {name: [content, bits and bits.hex()] for name, (content, bits) in self.images.items()}
        return {"salt": self.salt.hex(), "patients": sorted(self.patients), "images": images}

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        return cls._restored(read_json(folder / FILE, FORMAT)) if (folder / FILE).is_file() else None

    @classmethod
    def _restored(cls, stored: dict[str, Any]) -> Self:
        images = {name: (own, bits and bytes.fromhex(bits)) for name, (own, bits) in stored["images"].items()}
        inherited = list(map(cls._restored, stored.get("inherited", ())))
        return cls(bytes.fromhex(stored["salt"]), images, frozenset(stored["patients"]), inherited)

    def among(self, records: Sequence[Record], by_patient: bool = True) -> list[LeftOut]:
        """Those of these records that the model has seen, or whose patient it has."""
        found: dict[str, LeftOut] = {}
        for seen in (*self.inherited, self):
            for record, twin in zip(records, seen._twins(records), strict=True):
                if twin is not None:
                    found[record.id] = LeftOut(record, f"the model was trained on it, as {twin}", leaks=True)
                elif by_patient and not seen.patients.isdisjoint(_salted_ids(seen.salt, record)):
                    found.setdefault(record.id, LeftOut(record, KNOWN_PATIENT, leaks=True))
        return list(found.values())

    def _twins(self, records: Sequence[Record]) -> list[str | None]:
        hashes = [*(bits for _, bits in self.images.values()), *(r.perceptual_hash for r in records)]
        copies = DisjointSet(range(len(hashes)))
        for pair in copy_pairs(hashes):
            copies.merge(*pair)
        by_group = {copies[position]: name for position, name in enumerate(self.images)}
        by_content = {content: name for name, (content, _) in self.images.items()}
        return [
            by_content.get(record.content) or by_group.get(copies[position])
            for position, record in enumerate(records, start=len(self.images))
        ]


def _salted_ids(salt: bytes, record: Record) -> list[str]:
    """Case 3 need not be patient 3."""
    ids = (record.patient, record.case and f"case {record.case}")
    return [hmac.digest(salt, name.encode(), "sha256").hex()[:32] for name in ids if name]
