"""The prediction cache: a journal of a model's outputs, so that a resumed command reads no file twice."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from irmanet.core.files import FileState, state_of
from irmanet.core.fingerprints import fingerprint
from irmanet.core.journal import Journal
from irmanet.core.terminal import log
from irmanet.data.readers.images import VERSION as READER_VERSION
from irmanet.data.readers.images import UnreadableImageError, is_read_as_in_version_2
from irmanet.models.annotator import Annotator, Outputs
from irmanet.models.inference import annotate_each

# A function that makes other processes annotate these files into the journal.
Delegate = Callable[["PredictionCache", Sequence[Path]], None]
_DIGEST_BYTES = 16


class Needs(NamedTuple):
    """What a command needs from each file, besides its probabilities."""

    embeddings: bool = False
    digests: bool = False


class Annotated(NamedTuple):
    """A file's state before it was read, the digest of its bytes if needed, and the model's outputs."""

    state: FileState
    digest: str
    outputs: Outputs


class PredictionCache:
    """A model's outputs for each file, valid until the file changes, in a journal in ``folder``.

    Attributes:
        model: The Annotator's fingerprint.
    """

    def __init__(self, annotator: Annotator, needs: Needs, folder: Path) -> None:
        self.annotator, self.needs, self.model = annotator, needs, annotator.fingerprint()
        # By what is allowed and not by what is used, since shards may run on other hardware.
        precision = ["bfloat16"] if annotator.may_use_bfloat16 else []
        self.journal = Journal(folder, fingerprint(self.model, needs, READER_VERSION, *precision))
        self._of_version_2 = Journal(folder, fingerprint(self.model, needs, 2))
        self._folders = Journal(folder, "folders")
        self._with_agreement = annotator.novelty.has_neighbours

    def done_before(self) -> list[str]:
        """Return one file of each folder that has cached results. The journal's keys are only digests."""
        return [os.fsdecode(name) for name in self._folders.values()]

    def annotate(
        self, files: Sequence[Path], delegate: Delegate | None = None
    ) -> Iterator[Annotated | UnreadableImageError]:
        """Each file's result, in order. A file that could not be read is tried again each time."""
        states = list(map(state_of, files))
        for path, (key, *_) in zip(files, states, strict=True):
            if key in self._of_version_2 and key not in self.journal and is_read_as_in_version_2(path):
                self._keep(path, key, self._of_version_2[key])
        left = [state.key not in self.journal for state in states]
        if not all(left):
            log(f"{left.count(False)} of {len(files)} files were done before.")
        present = [is_left and state.size is not None for is_left, state in zip(left, states, strict=True)]
        if delegate and any(present):
            delegate(self, [Path(os.path.realpath(path)) for path in compress(files, present)])
            self.journal.refresh()
            left = [state.key not in self.journal for state in states]
            if any(left):
                log(f"The shards could not read {sum(left)} files, which are now tried here.")
        return self._results(files, states, left)

    def recall(self, state: FileState) -> Annotated:
        record, classes = self.journal[state.key], len(self.annotator.classes)
        values = torch.tensor(np.frombuffer(record, "<f4", offset=_DIGEST_BYTES))
        agreement, values = (values[:1], values[1:]) if self._with_agreement else (None, values)
        novelty, alteration, probabilities, embedding = values.tensor_split([1, 2, 2 + classes])
        outputs = Outputs(embedding[None], probabilities[None], novelty, alteration.long(), agreement)
        return Annotated(state, record[:_DIGEST_BYTES].hex(), outputs)

    def _results(
        self, files: Sequence[Path], states: Sequence[FileState], left: Sequence[bool]
    ) -> Iterator[Annotated | UnreadableImageError]:
        unread = compress(files, left)
        with closing(annotate_each(self.annotator, unread, self.needs.digests, reproducible=True)) as results:
            for path, state, is_left in zip(files, states, left, strict=True):
                result = next(results) if is_left else None
                if isinstance(result, tuple):
                    self._keep(path, state.key, _packed(*result, self._with_agreement, self.needs.embeddings))
                yield result if isinstance(result, UnreadableImageError) else self.recall(state)

    def _keep(self, path: Path, key: bytes, record: bytes) -> None:
        path = path.absolute()
        if (folder := hashlib.sha256(bytes(path.parent)).digest()[:16]) not in self._folders:
            self._folders[folder] = bytes(path)
        self.journal[key] = record


def _packed(outputs: Outputs, digest: str, with_agreement: bool, with_embedding: bool) -> bytes:
    """Pack the digest, then any agreement, the novelty, alteration, probabilities and any embedding."""
    parts = [outputs.agreements] if with_agreement else []
    parts += [outputs.novelties, outputs.alterations, outputs.probabilities]
    parts += [outputs.embeddings] if with_embedding else []
    values = np.concatenate([np.asarray(part).ravel() for part in parts]).astype("<f4")
    return bytes.fromhex(digest).ljust(_DIGEST_BYTES) + values.tobytes()
