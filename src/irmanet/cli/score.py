"""Print the official IRMA error of a file of predictions."""

from argparse import ArgumentParser
from pathlib import Path

_COLUMNS = ("image_id", "error")


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "truth", type=Path, help="`id code` lines, an IRMA label file, or a run's predictions.csv"
    )
    parser.add_argument("predictions", type=Path, help='in any of the same forms; * stands for "don\'t know"')
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="also write each image's error")
    arguments = parser.parse_args(argv)

    from irmanet.data.code_lists import pair_files
    from irmanet.files import require_own_csv, write_csv
    from irmanet.irma import irma_error
    from irmanet.irma.code import WILDCARD

    require_own_csv(arguments.out, _COLUMNS)
    pairs = pair_files(arguments.truth, arguments.predictions)
    errors = {name: irma_error(*pair) for name, pair in pairs.items()}
    if arguments.out:
        write_csv(arguments.out, _COLUMNS, errors.items())
    total = sum(errors.values())
    mark = ", with wildcards" if any(WILDCARD in predicted for _, predicted in pairs.values()) else ""
    print(f"IRMA error {total:.6f} over {len(errors)} images (mean {total / len(errors):.6f}){mark}")
    return 0
