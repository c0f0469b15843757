"""Write a model's network as ONNX, and beside it a note on the preprocessing that stays outside."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_force, add_run


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("--out", type=Path, metavar="FILE.onnx", required=True)
    add_force(parser)
    arguments = parser.parse_args(argv)

    from irmanet.core.files import require_suffix
    from irmanet.models.annotator import Annotator
    from irmanet.models.annotator.export import export_onnx

    require_suffix(arguments.out, ".onnx")
    note, files = export_onnx(
        lambda: Annotator.load(arguments.run, "cpu", arguments.trust), arguments.out, arguments.force
    )
    print(f"{note}\nWrote {', '.join(map(str, files[:-1]))} and {files[-1]}")
    return 0
