"""Arguments that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path


def run_path(text: str) -> Path:
    """Parse a run's folder, given as a path or as the run id or ``file://`` URI that MLflow shows."""
    from irmanet.runs.mlflow.finding import shown_folder

    return shown_folder(text)[0]


def model_path(text: str) -> Path:
    """Like ``run_path``, but a path that MLflow shows for the model leads to the run's model/."""
    from irmanet.runs.mlflow.finding import shown_folder

    folder, is_model = shown_folder(text)
    return folder / "model" if is_model else folder


def add_run(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=model_path, help="a finished run's folder, or its model/")
    add_trust(parser)


def add_trust(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--trust",
        metavar="PACKAGE",
        action="append",
        default=[],
        help="let a model with a backbone of this package run its code",
    )


def add_dataset(parser: ArgumentParser) -> None:
    parser.add_argument(
        "dataset", metavar="DATASET", type=Path, help="a table, a folder of images or an IRMA folder"
    )
    parser.add_argument(
        "overrides",
        metavar="OVERRIDE",
        nargs="*",
        default=[],
        help="data.*, scheme and scheme.* as for train, such as data.image=COLUMN",
    )


def add_output_root(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--output-root",
        type=Path,
        default=Path("outputs"),
        metavar="DIR",
        help="the folder whose cache/ keeps the embeddings; by default outputs",
    )


def add_force(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--force",
        action="store_true",
        help="write to --out even if it is not this command's untouched output",
    )


def add_decode(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--decode",
        choices=("most_likely", "least_error", "wildcards"),
        help="how probabilities become a code; by default as in training",
    )


def add_code_table(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--code-table", type=Path, metavar="FILE", help="the official IRMA code table, for every code's terms"
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
