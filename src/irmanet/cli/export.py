"""Write a model's network as ONNX, or its backbone as a folder for timm, with a note on the preprocessing."""

from argparse import ArgumentParser
from functools import partial
from pathlib import Path

from irmanet.cli.arguments import add_force, add_run
from irmanet.core.environment import paused_gc
from irmanet.errors import IrmanetError


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument(
        "--format",
        choices=["onnx", "timm"],
        default="onnx",
        help='onnx (the default) is the whole model; timm is for timm.create_model("local-dir:DIR")',
    )
    parser.add_argument("--out", type=Path, metavar="PATH", required=True, help="FILE.onnx, or timm's DIR")
    add_force(parser)
    arguments = parser.parse_args(argv)
    out = arguments.out
    if (out.suffix.lower() == ".onnx") != (arguments.format == "onnx"):
        raise IrmanetError(
            f"{out}: an ONNX file must end in .onnx, and a folder for timm needs --format timm."
            if arguments.format == "onnx"
            else f"{out}: --format timm writes a folder. Name one, or leave out --format for an ONNX file."
        )

    with paused_gc():
        from irmanet.models.annotator import Annotator
        from irmanet.models.annotator.storage import model_folder

    load = partial(Annotator.load, arguments.run, "cpu", arguments.trust)
    if arguments.format == "timm":
        from irmanet.models.annotator.timm_export import export_timm

        print(f"{export_timm(load, model_folder(arguments.run), out, arguments.force)}\nWrote {out}")
    else:
        from irmanet.models.annotator.export import export_onnx

        note, files = export_onnx(load, out, arguments.force)
        print(f"{note}\nWrote {', '.join(map(str, files[:-1]))} and {files[-1]}")
    return 0
