"""Whole jobs at IRMA's size, and at ten times that."""

import multiprocessing
import os
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from benchmarks.measuring import cost_of, device, in_new_process, irmanet, now

IRMA_IMAGES = 14_410
INPUTS = ("original", "clahe", "nlmeans", "layered", "padded", "padded_layered")


def full_size():
    from benchmarks.images import write_archive

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        table = write_archive(Path(folder), IRMA_IMAGES, 512)
        _cache_with_a_kill(table)
        data = ("data=table", f"data.file={table}")
        _time_to_first_step(data)
        stages = ("trainer.max_epochs=30", "model.autoencoder.patience=30", "model.mlp.patience=30")
        cost = cost_of("train", *data, "experiment=radon_paper", "split.folds=1", *stages)
        print(f"A fold of radon_paper, 30 epochs a stage: {cost.seconds / 60:.1f} min, {cost.peak:.0f} MB")


def layers():
    from benchmarks.images import write_archive
    from irmanet.data.dataset import read_source
    from irmanet.data.sources import TableSource
    from irmanet.launch.hydra.overrides import packaged
    from irmanet.models.inputs.cache import InputCache
    from irmanet.models.inputs.prepare import InputSettings, Layer

    three = [Layer(**layer) for layer in InputSettings(**packaged("input", "layered")).channels()]
    with tempfile.TemporaryDirectory() as folder:
        table, root = write_archive(Path(folder), IRMA_IMAGES, 512), Path(folder, "cache")
        began = now()
        cache = InputCache(root, read_source(TableSource(name="table", file=table), root), device())
        read = now()
        for _ in cache.stacks(three, range(IRMA_IMAGES), "layers"):
            pass
        times = f"{read - began:.0f} s to read and store the files, {now() - read:.0f} s for the two filters"
    print(f"Three layers of {IRMA_IMAGES:,} images of 512 px: {times}", flush=True)


def _cache_with_a_kill(table):
    layers, began = Path("outputs/cache"), time.perf_counter()
    first = multiprocessing.get_context("spawn").Process(target=_cache, args=(table,))
    first.start()
    # Entries are spread over 256 folders, so this is about half of them.
    while first.is_alive() and len(list(layers.glob("images*/nlmeans*/00/*.npy"))) < IRMA_IMAGES // 512:
        time.sleep(0.5)
    first.kill()
    first.join()
    done = {path: path.stat().st_mtime_ns for path in layers.glob("images*/nlmeans*/*/[!.]*.npy")}
    in_new_process(_cache, table)
    minutes = (time.perf_counter() - began) / 60
    again = sum(path.stat().st_mtime_ns != written for path, written in done.items())
    print(f"Six inputs of {IRMA_IMAGES:,} images of 512 px: {minutes:.1f} min, with a kill", flush=True)
    print(f"  {len(done):,} images were denoised before it, and {again} of them again", flush=True)


def _cache(table):
    import irmanet.launch.hydra.overrides as overrides
    from irmanet.data.dataset import read_source
    from irmanet.data.sources import TableSource
    from irmanet.models.inputs.cache import InputCache
    from irmanet.models.inputs.prepare import InputSettings, SquareImages

    root = Path("outputs/cache")
    cache = InputCache(root, read_source(TableSource(name="table", file=table), root), device())
    for name in INPUTS:
        settings = InputSettings(**overrides.packaged("input", name))
        cache.rows(SquareImages(settings.channels(), settings.paddings, settings.size))


def _time_to_first_step(data):
    """From the start of a process. The head is trained on images, so no stage comes before it."""
    job = ("train", *data, "model.pretrained=false", "recipe.head.cached=false")
    for attempt in ("creating the MLflow store", "with the store there"):
        process = multiprocessing.get_context("spawn").Process(target=_until_first_step, args=job)
        began = time.perf_counter()
        process.start()
        process.join()
        assert process.exitcode == 0
        print(f"A later job's first step, {attempt}: {time.perf_counter() - began:.1f} s", flush=True)


def _until_first_step(*job):
    from irmanet.training.base import TrainingModule

    TrainingModule.on_train_batch_start = lambda *_: os._exit(0)
    irmanet(*job)


def tenfold():
    from benchmarks.images import write_archive

    network = ("model=timm", "model.name=test_resnet", "model.pretrained=false", "recipe.batch_size=128")
    brief = ("input=padded", "input.size=32", "recipe.head.epochs=1", "trainer.max_epochs=1")
    for count in (IRMA_IMAGES, 10 * IRMA_IMAGES):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            table = write_archive(Path(folder), count, 32)
            cost = cost_of("train", "data=table", f"data.file={table}", *network, *brief, "hydra.run.dir=run")
            index = Path("run/index/index.safetensors").stat().st_size / 1e6
        print(
            f"A whole run on {count:,} images of 32 px: {cost.seconds / count * 1000:.2f} ms an image, "
            f"{cost.own:.0f} MB of its own memory, an index of {index:.0f} MB",
            flush=True,
        )
