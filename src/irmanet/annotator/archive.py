"""An Annotator at work on many files: annotating and indexing them as they stream by."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from irmanet.annotator.annotator import Annotator
from irmanet.annotator.predictions import Outputs, Prediction
from irmanet.annotator.storage import model_folder
from irmanet.errors import IrmanetError, first_few
from irmanet.readers.files_to_read import files_to_read
from irmanet.readers.images import UnreadableImageError
from irmanet.retrieval import Entry, Index
from irmanet.retrieval.index import likeliest_labels
from irmanet.retrieval.presence import stamped
from irmanet.terminal import progress, tell


class Reading:
    """One pass over files and folder trees, which reports an unreadable file instead of stopping."""

    def __init__(self, annotator: Annotator, paths: Sequence[Path]) -> None:
        self._annotator, self._paths = annotator, paths
        self._total, self._unreadable = sum(1 for _ in files_to_read(paths)), 0
        self._earlier: Path | None = None
        if not self._total:
            raise IrmanetError(f"There are no image files in {first_few([str(path) for path in paths])}.")

    def protect(self, out: Path | None, force: bool) -> None:
        """Never replace an earlier result with none, or with one that a mistyped path cut short."""
        if out is not None and out.exists() and out.stat().st_size:
            self._earlier = out
            if not force and (missing := [str(path) for path in self._paths if not path.exists()]):
                raise IrmanetError(
                    f"There is no {first_few(missing)}, so {out} stays as it is. Check the path."
                )

    def results(self) -> Iterator[tuple[Prediction, Outputs] | UnreadableImageError]:
        with progress("annotating", self._total) as bar:
            for result in self._annotator.stream(files_to_read(self._paths)):
                if isinstance(result, UnreadableImageError):
                    self._unreadable += 1
                    tell(str(result))
                bar.update()
                yield result
        if self._earlier and self._unreadable == self._total:
            raise IrmanetError(f"None of these files could be read, so {self._earlier} stays as it is.")

    def readable(self) -> Iterator[tuple[Prediction, Outputs]]:
        return (result for result in self.results() if not isinstance(result, UnreadableImageError))

    def exit_code(self) -> int:
        if self._unreadable:
            tell(f"{self._unreadable} of {self._total} files could not be read.")
        return int(self._unreadable > 0)


def own_index(run: Path) -> Path | None:
    """The index of a model's training images, if the model is still in its run."""
    home = model_folder(run).resolve().parent
    return home / "index" if keeps_own_index(home) and Index.exists(home / "index") else None


def keeps_own_index(folder: Path) -> bool:
    """Whether a folder is a run or an ensemble, whose ``index/`` holds the training images."""
    return any((folder / name).is_file() for name in ("run.json", "ensemble.json"))


def build_index(annotator: Annotator, results: Iterable[tuple[Prediction, Outputs]]) -> Index:
    """Index images under their predicted labels."""
    found: dict[str, tuple[Entry, torch.Tensor, int]] = {}
    for prediction, outputs in results:
        path, number = str(prediction.image.resolve()), int(outputs.probabilities.argmax())
        if annotator.thresholds:
            given = torch.from_numpy(annotator.thresholds.given(outputs.probabilities.numpy()))
            number = int(likeliest_labels(given.long(), outputs.probabilities))
        label = annotator.scheme.without_wildcards(prediction.label)
        with suppress(FileNotFoundError):  # It was deleted since it was read.
            found[path] = stamped(Entry(path, path, label, None, None)), outputs.embeddings, number
    if not found:
        raise IrmanetError("None of these files could be read, so there is nothing to index.")
    entries, embeddings, classes = zip(*found.values(), strict=True)
    model, multilabel = annotator.fingerprint(), annotator.scheme.is_multilabel
    return Index(entries, torch.cat(embeddings), torch.tensor(classes), annotator.ranking, model, multilabel)
