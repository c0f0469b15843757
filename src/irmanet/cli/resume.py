"""Continue a run or a sweep where it stopped, or train a finished one further."""

from argparse import ArgumentParser

from irmanet.cli.arguments import run_path
from irmanet.core.environment import paused_gc
from irmanet.core.nodes import nodes
from irmanet.core.signals import stop_request


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("target", metavar="DIR", help="a run or a sweep, a checkpoint, or an MLflow run id")
    parser.add_argument(
        "overrides",
        metavar="OVERRIDE",
        nargs="*",
        default=[],
        help="other hardware, such as trainer.devices=2; longer training, such as trainer.max_epochs=12; "
        "or where the data is now",
    )
    parser.add_argument(
        "--trust",
        metavar="PACKAGE",
        action="append",
        default=[],
        help="let a run that you did not launch yourself run the code of this package",
    )
    arguments = parser.parse_intermixed_args(argv)

    with paused_gc():
        from irmanet.launch.resuming import resume

    # A run id is left as it is, since output_root=FOLDER may say where to look for it.
    target = str(run_path(arguments.target)) if "/" in arguments.target else arguments.target
    with stop_request.listening():
        return 0 if nodes.lead(lambda: resume(target, arguments.overrides, arguments.trust)) else 1
