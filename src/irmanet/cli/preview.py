"""Draw the six inputs and the Radon projections of one radiograph."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_force
from irmanet.core.environment import paused_gc

_INPUTS = ("original", "clahe", "nlmeans", "layered", "padded", "padded_layered")


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("image", type=Path)
    parser.add_argument("--out", type=Path, metavar="FILE.png", help="default outputs/previews/<name>.png")
    add_force(parser)
    arguments = parser.parse_args(argv)

    with paused_gc():
        from irmanet.core.files import require_suffix
        from irmanet.core.outputs import output_file
        from irmanet.data.drawing import save_picture
        from irmanet.launch.hydra.overrides import packaged
        from irmanet.models.inputs.features import preview
        from irmanet.models.inputs.prepare import InputSettings

    default = Path("outputs", "previews", f"{arguments.image.name}.png")
    out = arguments.out or default
    require_suffix(out, ".png")
    inputs = [InputSettings(**packaged("input", option)) for option in _INPUTS]
    force = arguments.force or out.absolute() == default.absolute()
    with output_file(out, "preview", force, [arguments.image]) as partial:
        save_picture(preview(arguments.image, inputs, packaged("features", "radon")), partial)
    print(out)
    return 0
