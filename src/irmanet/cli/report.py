"""Compare runs: tables in the terminal, and one self-contained page."""

from argparse import ArgumentParser
from contextlib import ExitStack
from os.path import realpath
from pathlib import Path

from irmanet.cli.arguments import add_force, run_path

_DEFAULT = Path("outputs/report.html")
_MEASURES = (
    *("accuracy", "auroc", "average_precision", "f1", "sensitivity", "specificity", "sample_f1"),
    *("error", "wildcard_error", "retrieval_accuracy", "retrieval_error"),
)


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "folders",
        metavar="DIR",
        type=run_path,
        nargs="+",
        help="runs, sweeps, evaluations, or a folder of them",
    )
    parser.add_argument(
        "--out",
        type=Path,
        action="append",
        metavar="FILE",
        help=".html, .csv, .md or .tex; may be given several times; default outputs/report.html",
    )
    add_force(parser)
    parser.add_argument(
        "--measure",
        choices=_MEASURES,
        help="default accuracy; for several labels, sample_f1; for autoencoders, retrieval_error",
    )
    parser.add_argument("--baseline", help="a row's name or a run's folder; default the first finished row")
    parser.add_argument(
        "--positive", metavar="LABEL", help="with two classes, the finding; default the runs' scheme.positive"
    )
    arguments = parser.parse_intermixed_args(argv)

    from irmanet.core.files import require_suffix, write_text
    from irmanet.core.outputs import output_file
    from irmanet.core.terminal import log
    from irmanet.launch.tuning.summary import with_best_trials
    from irmanet.runs.comparison import formats
    from irmanet.runs.comparison.layout import compare, why_uncompared
    from irmanet.runs.comparison.results import MEASURES, usual_measure
    from irmanet.runs.comparison.tables import Section
    from irmanet.runs.results import read_results

    outputs = {
        out: require_suffix(out, ".html", ".csv", ".md", ".tex")
        for out in {realpath(out): out for out in arguments.out or [_DEFAULT]}.values()
    }
    named = [*arguments.folders, *([Path(arguments.baseline)] if arguments.baseline else [])]
    runs, searches = with_best_trials(read_results(arguments.folders), named)
    measure = MEASURES[arguments.measure] if arguments.measure else usual_measure(runs)
    folders = {realpath(result.folder): str(result.folder) for result in runs}
    baseline = arguments.baseline and folders.get(realpath(arguments.baseline), arguments.baseline)
    tables = [table for result in runs for table in result.folder.glob("*.csv")]
    with ExitStack() as stack:
        partials = {}
        for out, suffix in outputs.items():
            force = arguments.force or out.absolute() == _DEFAULT.absolute()
            partials[stack.enter_context(output_file(out, "report", force, tables))] = suffix
        comparisons = compare(runs, measure, baseline, arguments.positive)
        sections = [Section(comparison, searches) for comparison in comparisons]
        formats.print_report(sections)
        for partial, suffix in partials.items():
            if suffix == ".html":
                formats.write_report_page(partial, sections)
            elif suffix == ".csv":
                formats.write_cells(partial, sections)
            else:
                write_text(
                    partial, formats.markdown(sections) if suffix == ".md" else formats.latex(sections)
                )
    for out in outputs:
        print(f"Wrote {out}")
    if baseline and (reason := why_uncompared(comparisons, baseline)):
        log(f"Nothing was compared with the baseline {arguments.baseline}: {reason}.")
    return 0
