"""One pass over files and folder trees, which reports an unreadable file instead of stopping."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from irmanet.annotator import Annotator, Outputs, Prediction
from irmanet.archive.progress import Delegate, Progress
from irmanet.errors import IrmanetError, first_few
from irmanet.readers.files_to_read import files_to_read
from irmanet.readers.images import UnreadableImageError
from irmanet.terminal import progress, tell

T = TypeVar("T")
Result = tuple[Prediction, Outputs] | UnreadableImageError


class Reading:
    """The files that a command names, and the count of those that it could not read."""

    def __init__(self, annotator: Annotator, paths: Sequence[Path]) -> None:
        self._annotator, self.paths = annotator, paths
        self.files: list[Path] = []
        with progress("listing", None, "file") as bar:
            for path in files_to_read(paths):
                self.files.append(path)
                bar.update()
        self._unreadable = 0
        self._earlier: Path | None = None
        if not self.files:
            raise IrmanetError(f"There are no image files in {first_few([str(path) for path in paths])}.")

    def protect(self, out: Path | None, force: bool) -> None:
        """Never replace an earlier result with none, or with one that a mistyped path cut short."""
        if out is not None and out.exists() and out.stat().st_size:
            self._earlier = out
            if not force and (missing := [str(path) for path in self.paths if not path.exists()]):
                raise IrmanetError(
                    f"There is no {first_few(missing)}, so {out} stays as it is. Check the path."
                )

    def results(self) -> Iterator[Result]:
        return self.watched(self._annotator.stream(self.files), len(self.files))

    def kept_results(self, kept: Progress, delegate: Delegate | None) -> Iterator[Result]:
        """Like ``results``, but what was done before is not done again."""
        results = self.watched(kept.annotate(self.files, delegate), len(self.files))
        for path, result in zip(self.files, results, strict=True):
            if isinstance(result, UnreadableImageError):
                yield result
            else:
                yield self._annotator.predictions([path], result.outputs)[0], result.outputs

    def readable(self) -> Iterator[tuple[Prediction, Outputs]]:
        return (result for result in self.results() if not isinstance(result, UnreadableImageError))

    def watched(self, results: Iterable[T], count: int) -> Iterator[T]:
        """Pass results on, with a progress bar and a line for each file that could not be read."""
        with progress("annotating", count) as bar:
            for result in results:
                if isinstance(result, UnreadableImageError):
                    self._unreadable += 1
                    tell(str(result))
                bar.update()
                yield result
        if self._earlier and self._unreadable == len(self.files):
            raise IrmanetError(f"None of these files could be read, so {self._earlier} stays as it is.")

    def exit_code(self) -> int:
        if self._unreadable:
            tell(f"{self._unreadable} of {len(self.files)} files could not be read.")
        return int(self._unreadable > 0)
