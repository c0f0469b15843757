"""Draw heat maps of the places in radiographs that speak for a class."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_code_table, add_force, add_run


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("paths", metavar="IMAGE", type=Path, nargs="+", help="files or folders")
    parser.add_argument("--out", type=Path, metavar="FILE.html", required=True, help="the page to write")
    parser.add_argument(
        "--class", dest="label", metavar="CLASS", help="the class to explain; by default the predicted one"
    )
    add_force(parser)
    add_code_table(parser)
    arguments = parser.parse_intermixed_args(argv)

    from irmanet.archive.predictions import write_heat_maps
    from irmanet.archive.reading import Reading
    from irmanet.core.files import require_suffix
    from irmanet.core.outputs import output_file
    from irmanet.irma import Terms
    from irmanet.models.annotator import Annotator
    from irmanet.models.annotator.saliency import explanation_of, require_explainable

    out, inputs = arguments.out, [*arguments.paths, arguments.code_table]
    require_suffix(out, ".html")
    with output_file(out, "explain", arguments.force, inputs) as partial:
        annotator, terms = Annotator.load(arguments.run, trust=arguments.trust), Terms(arguments.code_table)
        require_explainable(annotator, arguments.label)
        reading = Reading(annotator, arguments.paths)
        reading.protect(out, arguments.force)
        explanations = (
            explanation_of(annotator, prediction, annotator.read(prediction.image)[0], arguments.label)
            for prediction, _ in reading.readable()
        )
        write_heat_maps(partial, explanations, annotator.scheme, terms)
    print(f"Wrote {out}")
    return reading.exit_code()
