"""What inputs of more than 512 pixels or 8 bits cost."""

import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measuring import cost_of
from irmanet.core.files import write_csv

# One layer, so that the network's memory hides nothing.
_BACKBONE = "{_target_: torch.nn.Conv2d, in_channels: 3, out_channels: 8, kernel_size: 16, stride: 16}"


def _write_table(folder, count, draw, suffix):
    for number in range(count):
        Image.fromarray(draw(np.random.default_rng(number))).save(folder / f"{number}.{suffix}")
    rows = ((f"{number}.{suffix}", "ab"[number % 2]) for number in range(count))
    write_csv(folder / "labels.csv", ("image", "label"), rows)
    return folder / "labels.csv"


def large_images():
    """The peak memory of ``irmanet train`` on 500 and 5,000 images of 1,024 px. It needs 17 GB of disk."""
    for count in (500, 5000):
        with tempfile.TemporaryDirectory() as folder:
            table = _write_table(
                Path(folder),
                count,
                lambda rng: rng.integers(256, size=(64, 64), dtype=np.uint8).repeat(16, 1).repeat(16, 0),
                "pgm",
            )
            cost = cost_of(
                *(
                    "train",
                    "data=table",
                    f"data.file={table}",
                    "scheme=label",
                    f"output_root={folder}/outputs",
                ),
                *("model=timm", f"model.backbone={_BACKBONE}", "input=original", "input.size=1024"),
                *(
                    "recipe.head.epochs=0",
                    "recipe.head.steps=0",
                    "recipe.batch_size=4",
                    "trainer.max_steps=4",
                ),
            )
        print(
            f"{count:,} images of 1,024 px: {cost.peak:.0f} MB, or {cost.own:.0f} without mapped files",
            flush=True,
        )


def deep_images(count=12):
    """The CPU time and the disk space for reading and caching 12-bit PNG files of 1,024 px."""
    import torch

    from irmanet.core.environment import READERS, restored
    from irmanet.data.dataset import read_source
    from irmanet.data.sources import TableSource
    from irmanet.launch.hydra.overrides import packaged
    from irmanet.models.inputs.cache import InputCache
    from irmanet.models.inputs.field import square_input
    from irmanet.models.inputs.prepare import InputSettings

    def draw(rng):
        coarse = Image.fromarray(rng.uniform(0, 3500, (16, 16)).astype(np.float32)).resize((1024, 1024))
        return (np.asarray(coarse) + rng.integers(32, size=(1024, 1024))).clip(0, 4095).astype(np.uint16)

    def cache(table, option, size, bits):
        prepare = square_input(InputSettings(**packaged("input", option) | {"bits": bits}), size)
        with tempfile.TemporaryDirectory() as root:
            began, source = time.process_time(), TableSource(name="table", file=table)
            dataset = read_source(source, Path(root), resolution=prepare.resolution)
            InputCache(Path(root), dataset, torch.device("cpu")).rows(prepare)
            return time.process_time() - began, sum(file.stat().st_size for file in Path(root).rglob("*.npy"))

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, restored({READERS: "0"}):
        for option in ("padded_layered", "highpass"):  # Loads and compiles the filters.
            cache(_write_table(Path(folder), 1, draw, "png"), option, 512, 8)
        table = _write_table(Path(folder), count, draw, "png")
        settings = [(512, 8), (768, 8), (768, 16)]
        cases = [(option, *setting) for option in ("original", "padded_layered") for setting in settings]
        for option, size, bits in [*cases, ("highpass", 768, 16)]:
            seconds, space = (total / count for total in cache(table, option, size, bits))
            print(
                f"input={option}, {size} px, {bits} bits: {seconds * 1000:.0f} ms, {space / 1e6:.1f} MB",
                flush=True,
            )
