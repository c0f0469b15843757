"""Speed and memory on generated images. Run it on an idle machine; a GPU is used if there is one."""

import argparse
import os
from importlib import import_module
from pathlib import Path

from benchmarks.measuring import in_new_process

MODULES = {
    "ops": "ops",
    "training": "training",
    "batches": "training",
    "sweep": "training",
    "paper_steps": "training",
    "fastai": "fine_tuning",
    "settings": "fine_tuning",
    "pruning": "pruning",
    "layers": "scale",
    "full_size": "scale",
    "tenfold": "scale",
    "dicom": "archives",
    "best": "best_recipe",
    "shards": "archives",
    "memory": "archives",
    "search": "search",
    "large_images": "resolution",
    "deep_images": "resolution",
    "forest": "limits",
    "table": "tables",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=MODULES)
    parser.add_argument(
        "--irma",
        type=Path,
        metavar="DIR",
        default=Path(data, "irma-sample") if (data := os.environ.get("IRMANET_TEST_DATA")) else None,
        help="for fastai, pruning and best; default irma-sample in IRMANET_TEST_DATA, else synthetic",
    )
    arguments = parser.parse_args()
    for name in arguments.names:
        benchmark = getattr(import_module(f"benchmarks.{MODULES[name]}"), name)
        in_new_process(benchmark, *([arguments.irma] if name in ("fastai", "pruning", "best") else []))
