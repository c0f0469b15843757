"""Write a model's network as ONNX, and beside it a note on the preprocessing that stays outside."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_force, add_run


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("--out", type=Path, metavar="FILE.onnx", required=True)
    add_force(parser)
    arguments = parser.parse_args(argv)

    from irmanet.annotator import Annotator
    from irmanet.annotator.export import export_onnx
    from irmanet.files import require_suffix, write_text
    from irmanet.outputs import output_file

    require_suffix(arguments.out, ".onnx")
    note_file = arguments.out.with_name(f"{arguments.out.name}.txt")
    with (
        output_file(arguments.out, "export", arguments.force) as network,
        output_file(note_file, "export", arguments.force) as text,
    ):
        note = export_onnx(Annotator.load(arguments.run, "cpu", arguments.trust), network)
        write_text(text, note)
    print(f"{note}\nWrote {arguments.out} and {note_file}")
    return 0
