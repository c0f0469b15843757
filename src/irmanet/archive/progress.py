"""Annotating files so that each is read once, however often the command is stopped."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import compress, tee
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch

from irmanet.annotator import Annotator, Outputs
from irmanet.annotator.streaming import side_by_side
from irmanet.archive.journal import Journal
from irmanet.files import FileState, state_of
from irmanet.fingerprints import fingerprint
from irmanet.readers.images import UnreadableImageError, with_file_digest, working_copies
from irmanet.readers.parallel import read_each
from irmanet.terminal import tell

# Has other processes put these files into the journal.
Delegate = Callable[["Progress", Sequence[Path]], None]
_DIGEST_BYTES = 16


class Needs(NamedTuple):
    """What a command wants of each file, beyond its probabilities."""

    embeddings: bool = False
    digests: bool = False


class Annotated(NamedTuple):
    """A file as it was before it was read, the digest of its bytes if that is needed, and its outputs."""

    state: FileState
    digest: str
    outputs: Outputs


class Progress:
    """A model's outputs for files, which count until a file is changed.

    Args:
        folder: The journal's.
    """

    def __init__(self, annotator: Annotator, needs: Needs, folder: Path) -> None:
        self.annotator, self.needs = annotator, needs
        self.journal = Journal(folder, fingerprint(annotator.fingerprint(), needs))

    def annotate(
        self, files: Sequence[Path], delegate: Delegate | None = None
    ) -> Iterator[Annotated | UnreadableImageError]:
        """Each file's result, in order. A file that could not be read is tried again each time."""
        states = list(map(state_of, files))
        left = [state.key not in self.journal for state in states]
        if not all(left):
            tell(f"{left.count(False)} of {len(files)} files were done before.")
        if delegate and any(left):
            delegate(self, [Path(os.path.realpath(path)) for path in compress(files, left)])
            self.journal.refresh()
            left = [state.key not in self.journal for state in states]
        with closing(self._compute(compress(files, left))) as computed:
            for state, is_left in zip(states, left, strict=True):
                result = next(computed) if is_left else None
                if isinstance(result, bytes):
                    self.journal[state.key] = result
                yield result if isinstance(result, UnreadableImageError) else self.recall(state)

    def recall(self, state: FileState) -> Annotated:
        record = self.journal[state.key]
        values = torch.tensor(np.frombuffer(record, "<f4", offset=_DIGEST_BYTES))[None]
        classes = len(self.annotator.classes)
        probabilities, embeddings = values[:, 2 : 2 + classes], values[:, 2 + classes :]
        outputs = Outputs(embeddings, probabilities, values[:, 0], values[:, 1].long())
        return Annotated(state, record[:_DIGEST_BYTES].hex(), outputs)

    def _compute(self, files: Iterable[Path]) -> Generator[bytes | UnreadableImageError, None, None]:
        read = partial(working_copies, reduced=self.annotator.read_reduced)
        with closing(read_each(partial(with_file_digest, read, self.needs.digests), files)) as results:
            first, second = tee(results)
            copies = (own if isinstance(own, UnreadableImageError) else own[0] for own in first)
            for outputs, own in zip(side_by_side(self.annotator, copies), second, strict=True):
                if isinstance(outputs, UnreadableImageError):
                    yield outputs
                else:
                    yield self._record(outputs, cast(tuple[np.ndarray, str], own)[1])

    def _record(self, outputs: Outputs, digest: str) -> bytes:
        parts = [outputs.novelties, outputs.alterations, outputs.probabilities]
        parts += [outputs.embeddings] if self.needs.embeddings else []
        values = np.concatenate([np.asarray(part).ravel() for part in parts]).astype("<f4")
        return bytes.fromhex(digest).ljust(_DIGEST_BYTES) + values.tobytes()
