"""Serve the MLflow UI on this machine only, and print the link that opens on the runs."""

import os
from argparse import ArgumentParser
from pathlib import Path

from irmanet.core.signals import stop_request
from irmanet.core.terminal import log


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("--port", type=int, default=5000, help="default 5000; 0 takes any free one")
    parser.add_argument("--output-root", type=Path, default=Path("outputs"), help="default outputs")
    arguments = parser.parse_args(argv)

    from irmanet.runs.mlflow.store import configured_server
    from irmanet.runs.mlflow.ui import serve, store_uri
    from irmanet.runs.mlflow.view import shared_page

    uri = os.environ.get("MLFLOW_TRACKING_URI") or store_uri(arguments.output_root.resolve())
    if uri.startswith(("http:", "https:")):
        print(f"{str(configured_server()).rstrip('/')}{shared_page(uri)}")
        return 0
    log("Starting MLflow...")
    with stop_request.listening():
        serve(uri, arguments.port, _announce)
    return 0


def _announce(link: str) -> None:
    print(link, flush=True)
    log("Open this link in a browser. Ctrl-C stops the server.")
