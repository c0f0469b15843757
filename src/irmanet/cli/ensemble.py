"""Combine runs of one scheme, a run's folds, or runs of the four axes into a folder that works as a RUN."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_decode, add_force, add_trust, model_path
from irmanet.errors import IrmanetError


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "runs", metavar="RUN", type=model_path, nargs="+", help="a run with folds stands for all of them"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="a folder")
    add_force(parser)
    parser.add_argument(
        "--combine",
        choices=("mean", "vote"),
        default="mean",
        help="mean probability (default) or majority vote",
    )
    add_decode(parser)
    add_trust(parser)
    arguments = parser.parse_intermixed_args(argv)

    from irmanet.core.outputs import output_folder
    from irmanet.core.terminal import print_metrics
    from irmanet.evaluation.one_vs_rest import describe_metrics
    from irmanet.launch.ensembling import build_ensemble

    with output_folder(arguments.out, "ensemble", arguments.force, arguments.runs) as partial:
        metrics, positive = build_ensemble(
            arguments.runs, partial, arguments.combine, arguments.decode, arguments.trust
        )
        if not arguments.force:
            _require_same_model(arguments.out, partial, arguments.trust)
    if metrics:
        print_metrics({name: value for name, value in metrics.items() if name.startswith("test/")})
    if "test/f1" in metrics or "test/specificity" in metrics:
        print(describe_metrics(positive))
    print(f"Results: {arguments.out}")
    return 0


def _require_same_model(out: Path, new: Path, trust: list[str]) -> None:
    """Refuse to replace a different ensemble: its indexes, which can be anywhere, would stop working."""
    from irmanet.core.plugins.instantiate import packages_named
    from irmanet.models.annotator import Annotator
    from irmanet.models.annotator.storage import model_folder, read_description

    try:
        untrusted = packages_named(read_description(model_folder(out))) - set(trust)
        earlier = None if untrusted else Annotator.load(out, "cpu", trust).fingerprint()
    except (IrmanetError, FileNotFoundError):
        return
    if earlier != Annotator.load(new, "cpu", trust).fingerprint():
        raise IrmanetError(
            f"{out} holds another ensemble, and an index built with that one would not work with this one. "
            "Name another folder, or add --force to replace it."
        )
