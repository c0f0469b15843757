"""What ``predict``, ``index``, ``search`` and ``explain`` share: their request, and one pass over its files.

The pass skips unreadable files, but stops if a disk has vanished.
"""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from irmanet.archive.prediction_cache import Delegate, PredictionCache
from irmanet.core.environment import paused_gc
from irmanet.core.files import require_suffix
from irmanet.core.outputs import output_file
from irmanet.core.terminal import log, progress
from irmanet.data.readers.files import deleted_files, files_to_read, is_reachable
from irmanet.data.readers.images import UnreadableImageError
from irmanet.errors import IrmanetError, first_few
from irmanet.models.annotator import Annotator, Outputs, Prediction

T = TypeVar("T")
Result = tuple[Prediction, Outputs] | UnreadableImageError


def interval_of(prediction: Prediction) -> str | None:
    """Return a regression's interval as it is displayed, or None for a class."""
    return None if prediction.low is None else f"90%: {prediction.low:g} to {prediction.high:g}"


class Request(NamedTuple):
    """A command's model and files.

    Attributes:
        trust: The packages whose code the model may run.
        force: Whether to replace an output in any case.
        code_table: The official IRMA code table, for every code's terms.
    """

    run: Path
    paths: Sequence[Path]
    trust: Sequence[str]
    force: bool
    code_table: Path | None = None

    def load_model(self, delegate: Delegate | None = None) -> Annotator:
        """Load the model. If a ``delegate`` does the work, the GPU is left to the delegate."""
        with paused_gc():
            return Annotator.load(self.run, "cpu" if delegate else None, self.trust)

    @contextmanager
    def output(self, out: Path | None, command: str, *suffixes: str) -> Iterator[Path | None]:
        """Yield the path to write to, if there is an ``out``, and move that file to ``out`` at the end."""
        if out is None:
            yield None
            return
        require_suffix(out, *suffixes)
        with output_file(out, command, self.force, [*self.paths, self.code_table]) as partial:
            yield partial
        print(f"Wrote {out}")


class Reading:
    """A pass over the files that a command names, which records the files that it could not read.

    A command with an output stops at the end of the pass if a disk seems to have gone. Its
    earlier output then stays, and its prediction cache holds every result so far.

    Attributes:
        out: The command's output, which files that vanish midway would cut short.
        expected: The images that have earlier results. Each must be found again, or be clearly deleted.
        unreadable: The error of each file so far that could not be read.
    """

    def __init__(self, annotator: Annotator, paths: Sequence[Path]) -> None:
        self._annotator, self.paths = annotator, paths
        self.files: list[Path] = []
        # Missing from the start, unlike the files that vanish between now and their turn.
        self._absent = {path for path in paths if not os.path.lexists(path)}
        with progress("listing", None, "file") as bar:
            for path in files_to_read(paths):
                self.files.append(path)
                if _is_there_but_no_file(path):
                    self._absent.add(path)
                bar.update()
        self.unreadable: list[UnreadableImageError] = []
        self._vanished: list[Path] = []
        self.expected: Iterable[str] = ()
        self.out: Path | None = None
        self._earlier: Path | None = None
        if not self.files:
            raise IrmanetError(f"There are no image files in {first_few([str(path) for path in paths])}.")

    def protect(self, out: Path | None, force: bool) -> None:
        """Keep an earlier output from being replaced by an empty one, or one cut short by a mistyped path."""
        self.out = self.out or out
        if out is not None and out.exists() and out.stat().st_size:
            self._earlier = out
            if not force and (missing := [str(path) for path in self.paths if not path.exists()]):
                raise IrmanetError(
                    f"There is no {first_few(missing)}, so {out} stays as it is. Check the path."
                )

    def results(
        self, cache: PredictionCache | None = None, delegate: Delegate | None = None
    ) -> Iterator[Result]:
        """Yield each file's result in order, by way of the prediction cache if there is one."""
        if cache is None:
            yield from self.watched(self._annotator.stream(self.files), len(self.files))
            return
        results = self.watched(cache.annotate(self.files, delegate), len(self.files))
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
                    self.unreadable.append(result)
                    if self.out and self._has_vanished(result):
                        self._vanished.append(result.path)
                    else:
                        log(str(result))
                bar.update()
                yield result
        self._refuse_if_files_vanished()
        if self._earlier and len(self.unreadable) == len(self.files):
            raise IrmanetError(f"None of these files could be read, so {self._earlier} stays as it is.")
        if unreachable := self._expected_but_unreachable():
            raise IrmanetError(
                f"Files with earlier results cannot be reached in {_folders_of(unreachable)}. Is a disk not "
                f"mounted? {self._outcome()} Mount it and run the command again. If you deleted the files, "
                "add --force."
            )

    def _has_vanished(self, error: UnreadableImageError) -> bool:
        return error.path not in self._absent and (error.is_missing or not is_reachable(error.path))

    def _refuse_if_files_vanished(self) -> None:
        """Raise if files vanished during the pass, unless they were clearly deleted.

        They count as deleted if they are still gone, and at least half of each folder's files remain.
        """
        if not (vanished := self._vanished):
            return
        lost = Counter(path.parent for path in vanished)
        left = Counter(path.parent for path in self.files if path.parent in lost and is_reachable(path))
        if lost - left or any(map(os.path.lexists, vanished)):
            raise IrmanetError(
                f"{len(vanished)} of {len(self.files)} files vanished from {_folders_of(vanished)} while the "
                f"command ran. Was a disk unmounted? {self._outcome()} Run the command again once the files "
                "are back, or at once if you deleted them."
            )
        for path in vanished:
            log(f"{path}: it was deleted while the command ran.")

    def _expected_but_unreachable(self) -> list[Path]:
        if not (expected := set(map(os.path.abspath, self.expected))):
            return []
        # Shards name a file by its real path, with symbolic links resolved.
        named = {Path(spell(path)) for path in self.paths for spell in (os.path.abspath, os.path.realpath)}
        names = map(os.path.abspath, (error.path for error in self.unreadable))
        errors = dict(zip(names, self.unreadable, strict=True))
        listed = set(map(os.path.abspath, self.files))
        missing = [Path(name) for name in expected if name in errors and errors[name].is_unreachable]
        missing += [
            path
            for path in map(Path, expected - listed)
            if not named.isdisjoint(path.parents) and not is_reachable(path)
        ]
        readable = [name for name in listed if name not in errors]
        images = (Path(spell(name)) for name in readable for spell in (str, os.path.realpath))
        return list(set(missing) - deleted_files(missing, images, named))

    def _outcome(self) -> str:
        return f"{self.out} {'stays as it is' if self.out and self.out.exists() else 'is not written'}."

    def exit_code(self) -> int:
        if self.unreadable:
            log(f"{len(self.unreadable)} of {len(self.files)} files could not be read.")
        return int(bool(self.unreadable))


def _is_there_but_no_file(path: Path) -> bool:
    """Whether a path exists but is no regular file, such as a broken link or an unlistable folder."""
    try:
        mode = path.lstat().st_mode
    except FileNotFoundError:
        return False
    except (OSError, ValueError):
        return True
    return not (stat.S_ISREG(mode) or (is_reachable(path) and path.is_file()))


def _folders_of(files: Iterable[Path]) -> str:
    return first_few(sorted({str(path.parent) for path in files}), limit=3)
