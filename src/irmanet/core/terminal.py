"""Messages, progress bars and tables. Results go to standard output, all else to standard error."""

import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from tqdm import tqdm

_SECONDS_PER_LINE = 30


def log(message: str) -> None:
    """Log a line to standard error without tearing a progress bar."""
    _write(_printable(message), sys.stderr)


def progress(description: str, total: int | None, unit: str = "image", done: int = 0) -> tqdm:
    """A progress display for long work: a bar on a terminal, and elsewhere an occasional plain line."""
    counts: dict[str, Any] = {"desc": description, "total": total, "initial": done, "unit": unit}
    if sys.stderr.isatty():
        return tqdm(**counts, delay=1, mininterval=0.2, leave=False)
    line = "{desc}: {n}/{total} {unit}s, {remaining} left" if total else "{desc}: {n} {unit}s"
    pause = _SECONDS_PER_LINE
    return _ProgressLines(**counts, bar_format=line, delay=pause, mininterval=pause, miniters=1, leave=False)


class _ProgressLines(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # tqdm passes an empty message to wipe its bar.
            log(str(self))

    def clear(self, nolock: bool = False) -> None:
        """Do nothing, since a logged line cannot be erased."""


def show(heading: str, *details: str) -> None:
    """Print one result of many, with its details indented."""
    _write("\n  ".join(map(_printable, (heading, *details))), sys.stdout)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], title: str = "", note: str = ""
) -> None:
    """Print cells as plain text: nothing in them is read as markup, and nothing is cut."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for name in header:
        table.add_column(_printable(name), overflow="fold")
    for row in rows:
        table.add_row(*map(_printable, row))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000)
    if title:
        console.print(_printable(title), style="bold")
    console.print(table)
    console.print(f"{note}\n" if note else "", style="dim")


def print_metrics(metrics: Mapping[str, float]) -> None:
    print_table(["metric", "value"], ([name, f"{value:.4g}"] for name, value in metrics.items()))


def as_typed(folder: Path) -> str:
    """A folder as a user would type it: shell-quoted, and relative if it is below the working folder."""
    return shlex.quote(str(as_relative(folder)))


def as_relative(folder: Path) -> Path:
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder


def _write(text: str, stream: TextIO) -> None:
    # tqdm draws its bars again after every line, which would flood a log file.
    write = tqdm.write if sys.stderr.isatty() else print
    write(text, file=stream)


def _printable(text: str) -> str:
    """Escape control characters, so that a label or a file name cannot control the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)
