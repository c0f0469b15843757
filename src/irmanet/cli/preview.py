"""Draw the six inputs and the Radon projections of one radiograph."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.errors import IrmanetError

_INPUTS = ("original", "clahe", "nlmeans", "layered", "padded", "padded_layered")


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("image", type=Path)
    parser.add_argument("--out", type=Path, metavar="FILE.png", help="default outputs/previews/<name>.png")
    arguments = parser.parse_args(argv)

    from irmanet.data.inputs import InputSettings
    from irmanet.files import require_suffix
    from irmanet.reports.drawing import save_picture
    from irmanet.reports.preview import preview
    from irmanet.runs.overrides import packaged

    out = arguments.out or Path("outputs", "previews", f"{arguments.image.name}.png")
    require_suffix(out, ".png")
    if out.resolve() == arguments.image.resolve():
        raise IrmanetError(f"{out} is the image itself, which would be lost. Name another file.")
    inputs = [InputSettings(**packaged("input", option)) for option in _INPUTS]
    save_picture(preview(arguments.image, inputs, packaged("features", "radon")), out)
    print(out)
    return 0
