"""The disk cache of each image's hashes, working copy, layers and features, keyed by the image's pixels.

Every image has a standard working copy, from which its hashes come. An input that needs more pixels or bits
gets a further copy. Two files can differ in that copy alone, so it is found by the digest of the file.
"""

import io
import zlib
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from irmanet.core.files import exclusive, file_digest, replacing, state_of, write_text
from irmanet.core.fingerprints import digest
from irmanet.core.terminal import progress
from irmanet.data.copies import perceptual_hash
from irmanet.data.detail import detail_map
from irmanet.data.readers.decoding import STANDARD, Resolution
from irmanet.data.readers.images import (
    Copier,
    UnreadableImageError,
    read_copies,
    read_radiograph,
    read_working_copy,
    with_file_digest,
)
from irmanet.data.readers.parallel import read_each
from irmanet.data.records import Record
from irmanet.errors import IrmanetError

ORIGINAL = "original"
# Part of the store's path: raise it when a file would be read or hashed, or a layer computed, differently.
VERSION = 4

T = TypeVar("T")
Entry = tuple[str, str]  # A folder of the store, and a digest that names a file in it.


class Hashes(NamedTuple):
    """What identifies an image. ``Record`` has the same fields, and explains them."""

    file: str
    content: str
    perceptual_hash: bytes | None
    detail: bytes | None
    reduced: str | None = None

    @property
    def working_copy(self) -> str:
        return self.reduced or self.content


def pixel_digest(pixels: np.ndarray) -> str:
    """A digest of the pixels, which is equal for one picture saved in two lossless formats."""
    return digest(repr(pixels.shape).encode() + pixels.tobytes())


def identify(paths: Iterable[Path]) -> Iterator[Hashes | UnreadableImageError]:
    """Decode files and hash them, without storing anything."""
    return read_each(_identify, paths)


def with_exact_digests(records: Sequence[Record]) -> list[Record]:
    """Fill in ``exact`` where different files have the same featureless working copy.

    Such a copy does not identify a picture: the files may differ only in low bits or fine detail.
    """
    files: dict[str, dict[str | None, Path]] = defaultdict(dict)
    for record in records:
        if record.content and not (record.perceptual_hash or record.detail):
            files[record.content][record.file] = record.path
    unclear = {file: path for group in files.values() if len(group) > 1 for file, path in group.items()}
    digests = zip(unclear, read_each(_exact_digest, unclear.values()), strict=True)
    exact = {file: found for file, found in digests if isinstance(found, str)}
    return [
        replace(record, exact=exact[record.file]) if record.file in exact else record for record in records
    ]


def _exact_digest(path: Path) -> str:
    return pixel_digest(read_radiograph(path))


def count_pixels(path: Path) -> int:
    """Count a file's pixels at its full size, which a working copy does not show."""
    return read_radiograph(path).size


def _identify(path: Path) -> Hashes:
    return _hashes(path, read_working_copy(path))


def _hashes(path: Path, whole: np.ndarray) -> Hashes:
    return Hashes(file_digest(path), pixel_digest(whole), perceptual_hash(whole), detail_map(whole))


class ImageStore:
    """A content-addressed cache of working copies and of what is computed from them.

    Args:
        keeps_pixels: Whether working copies go to the disk. If not, a newly decoded copy stays in
            ``unstored`` until the caller clears that, and its file is decoded again if it is needed later.
    """

    def __init__(self, cache_root: Path, keeps_pixels: bool = True) -> None:
        self.root, self.keeps_pixels = cache_root.absolute() / f"images-v{VERSION}", keeps_pixels
        self.unstored: dict[str, np.ndarray] = {}
        self._sources: dict[str, tuple[Path, bool]] = {}  # By working copy: its file, and whether reduced.

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what the reading workers do not need, since they get the store with every file."""
        return {"root": self.root, "keeps_pixels": self.keeps_pixels}

    def admit(
        self, paths: Iterable[Path], reduced: bool, resolution: Resolution = STANDARD
    ) -> Iterator[Hashes | UnreadableImageError]:
        """Decode and store each file unless its bytes were seen before.

        Args:
            resolution: That of a further copy to make from the same decoding, for ``contents_at``.
        """
        for result in read_each(partial(self._read, resolution=resolution._replace(reduced=reduced)), paths):
            if isinstance(result, UnreadableImageError):
                yield result
                continue
            hashes, pixels, further = result
            if pixels is not None:
                self._add(hashes, pixels, reduced)
            if further is not None:
                self._add_further(hashes, resolution, further)
            yield hashes

    def contents_at(self, records: Sequence[Record], resolution: Resolution) -> list[str]:
        """Return the digest of each record's working copy at a resolution, and store the missing copies."""
        if resolution.is_standard:
            return [str(record.working_copy) for record in records]
        with exclusive(self.root):
            noted = ((self._get(_further_entry(record, resolution)) or b"").decode() for record in records)
            contents = [content if content and self.has(content, ORIGINAL) else "" for content in noted]
            if all(contents):
                return contents
            missing = [at for at, content in enumerate(contents) if not content]
            # The flag does nothing to a file whose standard copy was not reduced.
            wanted = resolution._replace(reduced=any(record.reduced for record in records))
            read = partial(with_file_digest, partial(read_copies, resolutions=[wanted]), True)
            with (
                closing(read_each(read, (records[at].path for at in missing))) as results,
                progress(f"reading images at {wanted.side} px, {wanted.bits} bits", len(missing)) as bar,
            ):
                for at, result in zip(missing, results, strict=True):
                    if isinstance(result, UnreadableImageError):
                        raise result
                    (pixels,), file = result
                    if file != records[at].file:
                        raise _changed(records[at].path)
                    contents[at] = self._add_further(records[at], resolution, pixels)
                    bar.update()
        return contents

    def admit_changed(self, paths: Sequence[Path], reduced: bool) -> Iterator[Hashes | UnreadableImageError]:
        """Like ``admit``, but do not even open a file whose size and timestamps are as in an earlier call."""
        states = [("states", state_of(path).key.hex()) for path in paths]
        noted = (
            self._noted(file.decode(), reduced) if (file := self._get(state)) else None for state in states
        )
        known = [hashes if hashes and self._is_complete(hashes) else None for hashes in noted]
        admitted = self.admit(
            (path for path, hashes in zip(paths, known, strict=True) if not hashes), reduced
        )
        for path, state, hashes in zip(paths, states, known, strict=True):
            result = hashes or next(admitted)
            if isinstance(result, Hashes):
                self._sources[result.working_copy] = path, bool(result.reduced)
                if not hashes:
                    self._put(state, result.file.encode())
            yield result

    def working_copies(self, contents: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield the working copies with these digests. Those not kept are decoded again."""
        absent = [content not in self.unstored and not self.has(content, ORIGINAL) for content in contents]
        sources = [self._sources[content] for content, decode in zip(contents, absent, strict=True) if decode]
        read = partial(read_working_copy, reduced=any(reduced for _, reduced in sources))
        with closing(read_each(read, (path for path, _ in sources))) as decoded:
            for content, decode in zip(contents, absent, strict=True):
                if not decode:
                    yield self.unstored[content] if content in self.unstored else self.load(content, ORIGINAL)
                elif isinstance(pixels := next(decoded), UnreadableImageError):
                    raise pixels
                elif pixel_digest(pixels) != content:
                    raise _changed(self._sources[content][0])
                else:
                    yield pixels

    def cached(
        self,
        items: Sequence[T],
        entry_of: Callable[[T], Entry],
        compute: Callable[[list[T]], Iterable[bytes]],
    ) -> list[bytes]:
        """Return each item's entry. ``compute`` makes the missing entries, and each is stored at once."""
        entries = list(map(entry_of, items))
        found = {entry: content for entry in set(entries) if (content := self._get(entry)) is not None}
        if missing := {entry: item for entry, item in zip(entries, items, strict=True) if entry not in found}:
            for entry, content in zip(missing, compute(list(missing.values())), strict=True):
                self._put(entry, content)
                found[entry] = content
        return [found[entry] for entry in entries]

    def has(self, content: str, layer: str) -> bool:
        return self._path(layer, f"{content}.npy").exists()

    def load(self, content: str, layer: str) -> np.ndarray:
        return np.load(self._path(layer, f"{content}.npy"))

    def save(self, content: str, layer: str, pixels: np.ndarray) -> None:
        """Store a layer. The caller holds ``exclusive(store.root / layer)``."""
        buffer = io.BytesIO()
        np.save(buffer, pixels)
        with replacing(self._path(layer, f"{content}.npy")) as partial:
            partial.write_bytes(buffer.getbuffer())

    def _read(
        self, path: Path, resolution: Resolution
    ) -> tuple[Hashes, np.ndarray | None, np.ndarray | None]:
        """Hash a file in a worker, which writes nothing. Return also the copies that are to be stored."""
        known = None
        with suppress(OSError):  # The reader will say why the file cannot be opened.
            known = self._noted(file_digest(path), resolution.reduced)
        if known and self._is_complete(known):
            return known, None, None
        copier = Copier(path)
        pixels, full_shape = copier.copy(Resolution(reduced=resolution.reduced))
        further = None if resolution.is_standard else copier.copy(resolution).pixels
        if known and known.working_copy == pixel_digest(pixels):
            return known, pixels, further
        if full_shape:
            whole = copier.copy(STANDARD).pixels
            return _hashes(path, whole)._replace(reduced=pixel_digest(pixels)), pixels, further
        return _hashes(path, pixels), pixels, further

    def _add_further(self, image: Hashes | Record, resolution: Resolution, pixels: np.ndarray) -> str:
        """Store a further copy, and return its digest. A small image's may be its standard copy."""
        content = pixel_digest(pixels)
        if not self.has(content, ORIGINAL):
            with exclusive(self.root / ORIGINAL):
                self.save(content, ORIGINAL, pixels)
        self._put(_further_entry(image, resolution), content.encode())
        return content

    def _is_complete(self, hashes: Hashes) -> bool:
        return not self.keeps_pixels or self.has(hashes.working_copy, ORIGINAL)

    def _add(self, hashes: Hashes, pixels: np.ndarray, reduced: bool) -> None:
        bits, detail = (b64encode(part or b"").decode() for part in (hashes.perceptual_hash, hashes.detail))
        with exclusive(self.root / ORIGINAL):
            if self.keeps_pixels:
                self.save(hashes.working_copy, ORIGINAL, pixels)
            else:
                self.unstored[hashes.working_copy] = pixels
            note = f"{hashes.content} {bits} {detail} {hashes.reduced or ''}"
            write_text(self._note(hashes.file, reduced), note)

    def _noted(self, file: str, reduced: bool) -> Hashes | None:
        try:
            content, bits, detail, smaller = self._note(file, reduced).read_text().split(" ")
        except OSError:
            return None
        return Hashes(file, content, b64decode(bits) or None, b64decode(detail) or None, smaller or None)

    def _note(self, file: str, reduced: bool) -> Path:
        """The path of the note that holds the image hashes for a file's digest."""
        return self._path("files-reduced" if reduced else "files", file)

    def _put(self, entry: Entry, content: bytes) -> None:
        # Waiting for the disk would take longer than computing many entries, so a checksum finds damage.
        with exclusive(self.root / entry[0]), replacing(self._path(*entry), durable=False) as partial:
            partial.write_bytes(_checksum(content) + content)

    def _get(self, entry: Entry) -> bytes | None:
        with suppress(OSError):
            stored = self._path(*entry).read_bytes()
            if stored[:4] == _checksum(content := stored[4:]):
                return content
        return None

    def _path(self, folder: str, name: str) -> Path:
        return self.root.joinpath(folder, name[:2], name)


def _further_entry(image: Hashes | Record, resolution: Resolution) -> Entry:
    """The entry that holds the digest of a file's further copy."""
    return f"files-{resolution.side}px-{resolution.bits}bits{'-reduced' * bool(image.reduced)}", str(
        image.file
    )


def _changed(path: Path) -> IrmanetError:
    return IrmanetError(f"{path} changed while the command ran. Run the command again.")


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)
