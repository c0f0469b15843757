"""Print the official IRMA error of a file of predictions."""

from argparse import ArgumentParser
from contextlib import nullcontext
from pathlib import Path

from irmanet.cli.arguments import add_force

_COLUMNS = ("image_id", "error")


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "truth", type=Path, help="`id code` lines, an IRMA label file, or a run's predictions.csv"
    )
    parser.add_argument("predictions", type=Path, help='in any of the same forms; * stands for "don\'t know"')
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="also write each image's error")
    add_force(parser)
    arguments = parser.parse_args(argv)

    from irmanet.core.files import write_csv
    from irmanet.core.outputs import output_file
    from irmanet.data.irma_files import pair_files
    from irmanet.irma import irma_error
    from irmanet.irma.code import WILDCARD

    out, inputs = arguments.out, [arguments.truth, arguments.predictions]
    with output_file(out, "score", arguments.force, inputs) if out else nullcontext() as partial:
        pairs = pair_files(arguments.truth, arguments.predictions)
        errors = {name: irma_error(*pair) for name, pair in pairs.items()}
        if partial:
            write_csv(partial, _COLUMNS, errors.items())
    total = sum(errors.values())
    mark = ", with wildcards" if any(WILDCARD in predicted for _, predicted in pairs.values()) else ""
    print(f"IRMA error {total:.6f} over {len(errors)} images (mean {total / len(errors):.6f}){mark}")
    return 0
