"""Speed and memory at the sizes that the docs state, on generated data. Run it on an idle machine."""

import argparse
import io
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import skimage
import torch
from PIL import Image

from irmanet import ops
from irmanet.cli import main
from irmanet.methods.forest import trees_at_once
from irmanet.models.forest import Forest, grow
from irmanet.retrieval import Entry, Index, Ranking
from irmanet.tensor_files import write_tensors
from tests.harness import NETWORK


def seconds(work, repeats=5):
    """The median time, after one call that builds whatever is kept."""
    work()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return float(np.median(times))


def peak_megabytes():
    # getrusage would report the peak of the process that started this one.
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def radon():
    torch.set_num_threads(1)
    images, angles = torch.rand(64, 1, 256, 256), np.arange(16) * 180 / 16
    ours = seconds(lambda: ops.radon(images, 16))
    theirs = seconds(
        lambda: [skimage.transform.radon(image[0].numpy(), angles, circle=False) for image in images], 3
    )
    print(f"Radon, 64 images of 256 px: {ours * 1000:.0f} ms, {theirs / ours:.0f} times scikit-image's speed")


def search():
    count, classes = 150_000, 193
    entries = [Entry("", "", None, None, None)] * count
    for width in (2048, 8192):
        vectors, numbers = torch.rand(count, width), torch.randint(classes, (count,))
        queries, probabilities = torch.rand(32, width), torch.randn(32, classes).softmax(1)
        for top_classes in (5, None):
            ranking = Ranking(top_classes=top_classes, weighted=True, distance="cosine")
            search = Index(entries, vectors, numbers, ranking, "").search
            alone = seconds(partial(search, queries[:1], probabilities[:1], 5))
            together = seconds(partial(search, queries, probabilities, 5), 2) / 32
            case = f"{count:,} x {width}, top_classes={top_classes}"
            print(f"Search, {case}: {alone * 1000:.0f} ms alone, {together * 1000:.0f} ms each of 32")


def forest():
    # Random labels are the worst case: no tree can generalise, so each has nearly a leaf for every row.
    rng = np.random.default_rng(0)
    vectors, targets = rng.integers(8, size=(12_677, 100)).astype(np.float32), rng.integers(193, size=12_677)
    step = trees_at_once(len(vectors), 193)
    groves = [grow(vectors, targets, min(step, 1000 - first), first) for first in range(0, 1000, step)]
    with tempfile.TemporaryDirectory() as folder:
        write_tensors(Path(folder, "forest"), Forest.of(groves, 193).state_dict())
        size = Path(folder, "forest").stat().st_size / 1e6
    print(f"Forest, 12,677 rows of 193 classes: {size:.0f} MB saved, {peak_megabytes():.0f} MB of memory")


def predict():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for number in range(20_000):
            Path(f"files/{number // 2000}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(64, 48), dtype=np.uint8)).save(
                f"files/{number // 2000}/{number}.png"
            )
        with redirect_stdout(io.StringIO()):
            main(["train", *NETWORK, "input=padded", "hydra.run.dir=run"])
        for count, files in ((2000, "files/0"), (20_000, "files")):
            print(f"Predict, {count:,} files: {in_new_process(_predict, files):.0f} MB of memory")


def _predict(files):
    with redirect_stdout(io.StringIO()):
        assert main(["predict", "run", files, "--out", "out.csv"]) == 0
    return peak_megabytes()


def in_new_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


if __name__ == "__main__":
    benchmarks = {work.__name__: work for work in (radon, search, predict, forest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(benchmarks)}; default all")
    for name in parser.parse_args().names or benchmarks:
        in_new_process(benchmarks[name])
