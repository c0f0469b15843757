"""What a model was trained on, as hashes by which its images and patients are recognised elsewhere."""

import hmac
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from scipy.cluster.hierarchy import DisjointSet

from irmanet.data.copies import copy_pairs
from irmanet.data.dataset import LeftOut
from irmanet.data.records import Record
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
    """

    salt: bytes
    images: dict[str, tuple[str | None, bytes | None]]
    patients: frozenset[str]

    @classmethod
    def of(cls, records: Sequence[Record]) -> Self:
        salt = secrets.token_bytes(16)
        images = {record.id: (record.content, record.perceptual_hash) for record in records}
        return cls(salt, images, frozenset(hashed for r in records for hashed in _salted_ids(salt, r)))

    def save(self, folder: Path) -> None:
        images = {name: [content, bits and bits.hex()] for name, (content, bits) in self.images.items()}
        write_json(
            folder / FILE,
            {"format": FORMAT, "salt": self.salt.hex(), "patients": sorted(self.patients), "images": images},
        )

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        if not (folder / FILE).is_file():
            return None
        stored = read_json(folder / FILE, FORMAT)
        images = {
            name: (content, bits and bytes.fromhex(bits))
            for name, (content, bits) in stored["images"].items()
        }
        return cls(bytes.fromhex(stored["salt"]), images, frozenset(stored["patients"]))

    def among(self, records: Sequence[Record]) -> list[LeftOut]:
        """Those of these records that the model has seen, or whose patient it has."""
        twins, found = self._twins(records), []
        for record, twin in zip(records, twins, strict=True):
            if twin is not None:
                found.append(LeftOut(record, f"the model was trained on it, as {twin}", leaks=True))
            elif not self.patients.isdisjoint(_salted_ids(self.salt, record)):
                found.append(LeftOut(record, KNOWN_PATIENT, leaks=True))
        return found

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
