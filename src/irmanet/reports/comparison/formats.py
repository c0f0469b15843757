"""A report for the terminal, HTML, Markdown, LaTeX and CSV. Whatever users named stays plain text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path

from irmanet.files import write_csv
from irmanet.reports.comparison import overview
from irmanet.reports.comparison.plots import interval_plot, learning_plot
from irmanet.reports.comparison.tables import Section
from irmanet.reports.pages import image_uri, write_page
from irmanet.terminal import print_table

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "±": r"$\pm$",
    "[": "{[}",  # After \\, a bracket would open an optional argument.
    "*": "{*}",
}

_CSV_FIGURES = ("mean", "low", "high", "seed_std", "fold_mean", "fold_std", "validation")
_CSV_CHANGES = ("change", "change_low", "change_high", "p", "adjusted_p")


def print_report(sections: Sequence[Section]) -> None:
    for section in sections:
        print(f"{section.title}\n")
        for table in section.tables():
            print_table(table.header, table.rows, table.title, table.note)


def write_report_page(path: Path, sections: Sequence[Section]) -> None:
    write_page(
        path,
        "report.html",
        sections=sections,
        plot=lambda *what: image_uri(interval_plot(*what), "svg+xml"),
        learning_plot=lambda *what: image_uri(learning_plot(*what), "svg+xml"),
    )


def markdown(sections: Sequence[Section]) -> str:
    lines = []
    for section in sections:
        lines += [f"## {_for_markdown(section.title)}", ""]
        for table in section.tables():
            rows = [[_for_markdown(text) for text in row] for row in (table.header, *table.rows)]
            rows.insert(1, ["---"] * len(table.header))
            lines += [
                f"### {_for_markdown(table.title)}",
                "",
                *(f"| {' | '.join(row)} |" for row in rows),
                "",
            ]
            lines += [_for_markdown(table.note), ""] if table.note else []
    return "\n".join(lines)


def latex(sections: Sequence[Section]) -> str:
    lines = [r"% Needs \usepackage{booktabs,adjustbox}."]
    for section in sections:
        for table in section.tables():
            header, *rows = (" & ".join(map(_for_latex, row)) + r" \\" for row in (table.header, *table.rows))
            lines += [
                r"\begin{table}[htbp]\centering",
                rf"\caption{{{_for_latex(f'{table.title}. {section.title}. {table.note}'.strip())}}}",
                r"\begin{adjustbox}{max width=\linewidth}",
                rf"\begin{{tabular}}{{{'l' * len(table.header)}}}",
                *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
                r"\end{tabular}\end{adjustbox}\end{table}",
                "",
            ]
    return "\n".join(lines)


def write_cells(path: Path, sections: Sequence[Section]) -> None:
    """One row for each cell, with unrounded means, for further analysis."""
    factors = list(
        dict.fromkeys(f for section in sections for run in section.comparison.runs for f in run.factors)
    )
    header = ["data", "test_set", *factors, "measure", "runs", "finished", *_CSV_FIGURES, "best", "baseline"]
    searches = {
        folder: {"command": search.command} | {f"importance {k}": v for k, v in search.importances.items()}
        for section in sections
        for folder, search in section.searches.items()
    }
    of_searches = list(dict.fromkeys(name for columns in searches.values() for name in columns))
    rows = (
        [*row, *map(searches.get(folder, {}).get, of_searches)]
        for folder, row in _cell_rows(sections, factors)
    )
    header += [*_CSV_CHANGES, *overview.CSV_COLUMNS, "train_images", "positive", *of_searches]
    write_csv(path, header, rows)


def _cell_rows(sections: Sequence[Section], factors: Sequence[str]) -> Iterator[tuple[Path, list[object]]]:
    for grid in (grid for section in sections for grid in section.comparison.grids):
        for (row, column), cell in grid.cells.items():
            run, change = cell.runs[0], grid.changes.get((row, column))
            figures: list[object] = [
                *(run.data, run.test_set[:6], *map(run.factors.get, factors)),
                *(cell.measure.title, len(cell.runs), cell.finished),
                *(astuple(cell.estimate) if cell.estimate else [None] * 3),
                *(
                    cell.seed_spread,
                    cell.mean_of("cv_mean/test"),
                    cell.mean_of("cv_std/test"),
                    cell.validation,
                ),
                *(row in grid.best(column), grid.baseline_in(column)),
                *((*astuple(change.estimate), change.p, change.adjusted_p) if change else [None] * 5),
                *overview.csv_cells(cell),
                *(run.metrics.get("train/images"), run.positive),
            ]
            yield run.folder, figures


def _for_markdown(text: str) -> str:
    # An underscore inside a word, and brackets that no link target follows, mean nothing to Markdown.
    return re.sub(r"[\\`*<>|&~$#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(:\[]", r"\\\g<0>", " ".join(text.split()))


def _for_latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in " ".join(text.split()))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens, as before a flag, would become a dash.
