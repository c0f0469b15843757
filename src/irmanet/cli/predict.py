"""Annotate image files, or all images below folders."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_code_table, add_decode, add_force, add_run, parse_with_shards, shards_of
from irmanet.core.environment import paused_gc


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("paths", metavar="PATH", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="write a table instead of printing")
    parser.add_argument("--probabilities", action="store_true", help="add a column p_CLASS for each class")
    parser.add_argument(
        "--embeddings", type=Path, metavar="FILE.npz", help="also write the images' names and embeddings"
    )
    parser.add_argument(
        "--group",
        choices=("folder", "study"),
        help="give one prediction for each folder or DICOM study instead",
    )
    add_force(parser)
    add_decode(parser)
    add_code_table(parser)
    arguments = parse_with_shards(parser, argv)
    if arguments.shards and not (arguments.out or arguments.embeddings):
        parser.error("--shards needs --out, beside which the shards keep their work")

    with paused_gc():
        from irmanet.archive.predictions import predict
        from irmanet.archive.reading import Request

    request = Request(arguments.run, arguments.paths, arguments.trust, arguments.force, arguments.code_table)
    outputs = arguments.out, arguments.embeddings, arguments.probabilities
    return predict(request, *outputs, arguments.decode, shards_of(arguments), arguments.group)
