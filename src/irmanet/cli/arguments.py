"""Arguments that several commands share."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from irmanet.launch.shards import Shards

_OVERRIDE = re.compile(r"[+~]*hydra[./][^=]*=")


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


def parse_with_shards(parser: ArgumentParser, argv: list[str]) -> Namespace:
    """Parse the arguments, and collect Hydra overrides from anywhere among them in ``overrides``."""
    group = parser.add_argument_group(
        "shards",
        "They run under joblib. Overrides such as hydra/launcher=submitit_slurm and "
        "hydra.launcher.partition=NAME change that, as for train.",
    )
    group.add_argument("--shards", type=positive, metavar="N", help="split the work into this many jobs")
    group.add_argument("--config-dir", type=Path, metavar="DIR", help="holds your own hydra/launcher/*.yaml")
    overrides = [word for word in argv if _OVERRIDE.match(word) and not Path(word).exists()]
    arguments = parser.parse_intermixed_args([word for word in argv if word not in overrides])
    arguments.overrides = overrides
    if (overrides or arguments.config_dir) and not arguments.shards:
        parser.error(f"{next(iter(overrides), '--config-dir')} needs --shards N")
    return arguments


def shards_of(arguments: Namespace) -> "Shards | None":
    if not arguments.shards:
        return None
    from irmanet.launch.shards import Shards

    return Shards(arguments.shards, arguments.overrides, arguments.config_dir, arguments.run, arguments.trust)
