"""Serve the MLflow UI on this machine only, and print the link that opens on the runs."""

from argparse import ArgumentParser
from pathlib import Path


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("--port", type=int, default=5000, help="default 5000; 0 takes any free one")
    parser.add_argument("--output-root", type=Path, default=Path("outputs"), help="default outputs")
    arguments = parser.parse_args(argv)

    from irmanet.runs.mlflow.ui import open_ui

    open_ui(arguments.output_root, arguments.port)
    return 0
