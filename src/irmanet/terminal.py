"""Messages, progress bars and tables. Results go to standard output, all else to standard error."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from tqdm import tqdm


def tell(message: str) -> None:
    """Write a line without tearing a progress bar."""
    tqdm.write(message, file=sys.stderr)


def progress(description: str, total: int | None, unit: str = "image", done: int = 0) -> tqdm:
    """A bar that shows only for long work, and is sparing in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=description, total=total, initial=done, unit=unit, delay=1, mininterval=interval, leave=False
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], title: str | None = None) -> None:
    """Print cells as plain text: nothing in them is read as markup, and nothing is cut."""
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else 1000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
