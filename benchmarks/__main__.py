"""Speed and memory on generated images. Run it on an idle machine; a GPU is used if there is one."""

import argparse
from importlib import import_module

from benchmarks.measuring import in_new_process

MODULES = {
    "ops": "ops",
    "training": "training",
    "batches": "training",
    "sweep": "training",
    "paper_steps": "training",
    "layers": "scale",
    "full_size": "scale",
    "tenfold": "scale",
    "dicom": "archives",
    "best": "archives",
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
    for name in parser.parse_args().names:
        in_new_process(getattr(import_module(f"benchmarks.{MODULES[name]}"), name))
