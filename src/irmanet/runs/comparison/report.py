"""``irmanet report``: writes a comparison as tables and plots in each format, with users' text escaped."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import astuple
from os.path import realpath
from pathlib import Path

from irmanet.core.files import replacing, require_suffix, write_csv, write_text
from irmanet.core.outputs import output_file
from irmanet.core.pages import image_uri, write_page
from irmanet.core.terminal import log, print_table
from irmanet.errors import IrmanetError
from irmanet.evaluation.intervals import Estimate
from irmanet.evaluation.metrics import MACRO_MEANS
from irmanet.evaluation.vector_plots import as_pdf, as_svg
from irmanet.runs.comparison.grids import Cell
from irmanet.runs.comparison.layout import compare, why_uncompared
from irmanet.runs.comparison.measures import MEASURES, further_measures, usual_measure
from irmanet.runs.comparison.plots import KINDS, interval_plot, learning_plot, overlays, plots_of
from irmanet.runs.comparison.results import RunResult, as_scored, read_results
from irmanet.runs.comparison.tables import Section, TuningSummary

# Reduces each tuning to its best trial and the named runs, and also returns the tunings' summaries.
BestTrials = Callable[[list[RunResult], list[Path]], tuple[list[RunResult], dict[Path, TuningSummary]]]

_DEFAULT = Path("outputs/report.html")
_PLOT_FORMATS = {".pdf": as_pdf, ".svg": as_svg}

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


def report(
    folders: Sequence[Path],
    best_trials: BestTrials,
    *,
    out: Sequence[Path] | None,
    force: bool,
    measure: str | None,
    baseline: str | None,
    positive: str | None,
    plot: Sequence[str] | None,
    out_of_fold: bool,
    groups: bool,
) -> None:
    """Compare the runs below these folders, print the tables, and write the report to each file in ``out``.

    Args:
        plot: The kinds of plot that a PDF or SVG file gets. By default, it gets all.
    """
    files = {realpath(file): file for file in out or [_DEFAULT]}.values()
    suffixes = [require_suffix(file, *_WRITERS, *_PLOT_FORMATS) for file in files]
    if plot and _PLOT_FORMATS.keys().isdisjoint(suffixes):
        raise IrmanetError(f"--plot chooses what a PDF or SVG file shows. Add --out {plot[0]}.pdf.")
    runs, tunings = best_trials(read_results(folders), [*folders, *([Path(baseline)] if baseline else [])])
    runs = as_scored(runs, out_of_fold, groups)
    places = {realpath(run.folder): str(run.folder) for run in runs}
    named = baseline and places.get(realpath(baseline), baseline)
    inputs = [table for run in runs for folder in {run.folder, run.tables} for table in folder.glob("*.csv")]
    with ExitStack() as stack:
        partials = []
        for file in files:
            overwrite = force or file.absolute() == _DEFAULT.absolute()
            partials.append(stack.enter_context(output_file(file, "report", overwrite, inputs)))
        comparisons = compare(runs, MEASURES[measure] if measure else usual_measure(runs), named, positive)
        sections = [Section(comparison, tunings) for comparison in comparisons]
        print_report(sections)
        for suffix, partial in zip(suffixes, partials, strict=True):
            if suffix in _PLOT_FORMATS:
                write_plots(partial, sections, plot or KINDS)
            else:
                _WRITERS[suffix](partial, sections)
    for file in files:
        print(f"Wrote {file}")
    if named and (reason := why_uncompared(comparisons, named)):
        log(f"Nothing was compared with the baseline {baseline}: {reason}.")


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
        uri=lambda plot: image_uri(as_svg([plot]), "svg+xml"),
        interval_plot=interval_plot,
        learning_plot=learning_plot,
        overlays=overlays,
    )


def write_plots(path: Path, sections: Sequence[Section], kinds: Sequence[str]) -> None:
    """Write the plots of these kinds as the pages of a PDF file, or below each other in an SVG file."""
    if not (plots := plots_of(sections, kinds)):
        raise IrmanetError(
            f"These runs give no plot for {path}. ROC and precision-recall curves need test probabilities, "
            "intervals need test images, and a learning curve needs several values of split.train_fraction."
        )
    with replacing(path) as partial:
        partial.write_bytes(_PLOT_FORMATS[path.suffix.lower()](plots))


def markdown(sections: Sequence[Section]) -> str:
    lines = []
    for section in sections:
        lines += [f"## {_for_markdown(section.title)}", ""]
        for table in section.tables():
            rows = [[_for_markdown(text) for text in row] for row in (table.header, *table.rows)]
            rows.insert(1, ["---"] * len(table.header))
            lines += [f"### {_for_markdown(table.title)}", ""]
            lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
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
    """Write one row for each cell, with unrounded means, for further analysis."""
    factors = dict.fromkeys(f for section in sections for run in section.comparison.runs for f in run.factors)
    rows = [row for section in sections for row in _cell_rows(section, factors)]
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(path, header, (list(map(row.get, header)) for row in rows))


def _cell_rows(section: Section, factors: dict[str, None]) -> Iterator[dict[str, object]]:
    for grid in section.comparison.grids:
        for (row, column), cell in grid.cells.items():
            run, change = cell.runs[0], grid.changes.get((row, column))
            values: dict[str, object] = {
                "data": run.data,
                "test_set": run.test_set[:6],
                **factors,
                **run.factors,
            }
            values |= {"measure": cell.measure.title, "runs": len(cell.runs), "finished": cell.finished}
            values |= _estimate("mean", "", cell.estimate) | {"seed_std": cell.seed_spread}
            values |= {"fold_mean": cell.mean_of("cv_mean/test"), "fold_std": cell.mean_of("cv_std/test")}
            values |= {"validation": cell.validation, "best": row in grid.best(column)}
            values |= {"baseline": grid.baseline_in(column)}
            values |= _estimate("change", "change_", change.estimate if change else None)
            values |= {"p": change and change.p, "adjusted_p": change and change.adjusted_p}
            for name in dict.fromkeys(
                [*MACRO_MEANS, "sample_f1", *further_measures(section.comparison.runs)]
            ):
                other = Cell(cell.runs, MEASURES[name])
                values |= _estimate(name, f"{name}_", other.estimate)
                values |= {f"{name}_seed_std": other.seed_spread, f"{name}_validation": other.validation}
            values |= {"train_images": run.metrics.get("train/images"), "positive": run.positive}
            values |= {"folders": cell.folders}
            if tuning := section.tunings.get(run.folder):
                values |= {"command": tuning.command}
                values |= {f"importance {key}": share for key, share in tuning.importances.items()}
            yield values


def _estimate(name: str, prefix: str, estimate: Estimate | None) -> dict[str, object]:
    numbers = astuple(estimate) if estimate else [None] * 3
    return dict(zip((name, f"{prefix}low", f"{prefix}high"), numbers, strict=True))


_WRITERS: dict[str, Callable[[Path, Sequence[Section]], object]] = {
    ".html": write_report_page,
    ".csv": write_cells,
    ".md": lambda path, sections: write_text(path, markdown(sections)),
    ".tex": lambda path, sections: write_text(path, latex(sections)),
}


def _for_markdown(text: str) -> str:
    # An underscore inside a word, and brackets that no link target follows, mean nothing to Markdown.
    return re.sub(r"[\\`*<>|&~$#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(:\[]", r"\\\g<0>", " ".join(text.split()))


def _for_latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in " ".join(text.split()))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens, as before a flag, would become a dash.
