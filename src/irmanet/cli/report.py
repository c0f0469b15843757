"""Compare runs: tables in the terminal, one self-contained page, and plots for a paper."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_force, run_path
from irmanet.core.environment import paused_gc

# The keys of `MEASURES`, whose import would slow down --help and Tab completion.
_MEASURES = (
    *("accuracy", "auroc", "average_precision", "f1", "sensitivity", "specificity", "ppv", "npv"),
    *("kappa", "mae", "rmse", "r2", "sample_f1"),
    *("error", "wildcard_error", "retrieval_accuracy", "retrieval_error"),
)
_PLOTS = ("roc", "precision_recall", "intervals", "learning")  # Likewise, `KINDS`.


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
        help=".html, .csv, .md or .tex, or for the plots .pdf or .svg; may be given several times; "
        "default outputs/report.html",
    )
    parser.add_argument(
        "--plot",
        choices=_PLOTS,
        action="append",
        help="what a .pdf or .svg shows; may be given several times; default all",
    )
    add_force(parser)
    parser.add_argument(
        "--measure",
        choices=_MEASURES,
        help="default accuracy; for several labels, sample_f1; for grades, kappa; for numbers, mae; "
        "for autoencoders, retrieval_error",
    )
    parser.add_argument(
        "--out-of-fold",
        action="store_true",
        help="compare on all folds' held-out images; default without test images",
    )
    parser.add_argument("--groups", action="store_true", help="compare the predictions for each data.group")
    parser.add_argument("--baseline", help="a row's name or a run's folder; default the first finished row")
    parser.add_argument(
        "--positive", metavar="LABEL", help="with two classes, the finding; default the runs' scheme.positive"
    )
    arguments = parser.parse_intermixed_args(argv)

    with paused_gc():
        from irmanet.launch.study import with_best_trials
        from irmanet.runs.comparison.report import report

    report(best_trials=with_best_trials, **vars(arguments))
    return 0
