"""Fine-tuning: time to accuracy beside fastai, and what each setting costs.

Both measure CPU time on one thread, which other programs disturb less than they do the clock.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from benchmarks.measuring import IRMANET, irmanet
from irmanet.core.files import read_csv, write_csv
from irmanet.data.demo import draw_demo
from irmanet.data.irma_files import read_irma

NETWORK, SIZE, FASTAI_EPOCHS = "resnet18.a1_in1k", 128, 10
EPOCHS = (0, 1, 2, 3, 5, 10)  # Of the second phase. 0 trains only the head.
ONE_CPU_THREAD = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

STEPS, BATCHES = 4, {128: 16, 768: 2}  # The batch size at each input size.
SETTINGS = (
    "recipe.layer_decay=0.8",
    "recipe.freeze=2",
    "recipe.lora_rank=8",
    "recipe.ema=0.99",
    "recipe.mixup=0.2",
    "recipe.cutmix=1",
    "model.args.drop_path_rate=0.1",
    "trainer.monitor=val_auroc trainer.keep=best",
    "input.bits=16",
    "recipe.lr=auto",
)


def fastai(irma):
    """Whole commands from a cold cache, in float32: fastai's mixed precision works only on a GPU."""
    if not find_spec("fastai"):
        sys.exit("fastai is missing. Install it with: pip install --editable '.[peers]'")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table = _write_table(folder, irma)
        data = ("data=irma", f"data.root={irma.resolve()}") if irma else ("data=table", f"data.file={table}")
        print(f"{NETWORK} at {SIZE} px, float32, one thread, on {irma or 'synthetic images'}", flush=True)
        download = f"import timm; timm.create_model({NETWORK!r}, pretrained=True)"
        subprocess.run([sys.executable, "-c", download], check=True)
        script, out = Path(__file__).with_name("usual_fastai.py").resolve(), folder / "fastai.json"
        theirs = cpu_seconds(folder, sys.executable, script, table, NETWORK, SIZE, FASTAI_EPOCHS, out)
        peer = json.loads(out.read_text())
        without_finder = theirs - peer["finder"]
        print(
            f"fastai, {FASTAI_EPOCHS} epochs at its finder's rate of {peer['rate']:.2g}: "
            f"{peer['accuracy']:.1%} in {theirs:.0f} s, or {without_finder:.0f} s without the finder",
            flush=True,
        )
        for epochs in EPOCHS:
            accuracy, ours = _train(folder, data, epochs)
            reached = "reached" if accuracy >= peer["accuracy"] else "not reached"
            print(
                f"irmanet, trainer.max_epochs={epochs}: {accuracy:.1%} ({reached}) in {ours:.0f} s, "
                f"{ours / theirs:.2f} of fastai's time, or {ours / without_finder:.2f} without its finder",
                flush=True,
            )


def _write_table(folder, irma):
    """The training and test images, for fastai. It keeps copies of test images, which irmanet leaves out."""
    if irma is None:
        draw_demo(folder, 800, seed=0)
        rows = [(folder / r["image"], r["irma_code"], r["split"]) for r in read_csv(folder / "labels.csv")]
    else:
        rows = [(r.path, r.labels["irma_code"], r.split) for r in read_irma(irma.resolve())]
    write_csv(folder / "images.csv", ("image", "irma_code", "split"), rows)
    return folder / "images.csv"


def _train(folder, data, epochs):
    """The test accuracy and the CPU time of a run that shares nothing with the others."""
    root = folder / f"{epochs}-epochs"
    seconds = cpu_seconds(
        folder,
        *(*IRMANET, "train", *data, "model=timm", f"model.name={NETWORK}"),
        *("input=original", f"input.size={SIZE}", f"trainer.max_epochs={epochs}", "trainer.precision=32"),
        *(f"output_root={root}", f"hydra.run.dir={root / 'run'}"),
    )
    return json.loads((root / "run/metrics.json").read_text())["test/accuracy"], seconds


def cpu_seconds(folder, *command):
    """Of a command and the processes that it starts."""
    before = os.times()
    ended = subprocess.run(
        list(map(str, command)), cwd=folder, env=os.environ | ONE_CPU_THREAD, capture_output=True, text=True
    )
    assert not ended.returncode, ended.stderr
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def settings():
    """Steps of the real command on synthetic images, with one setting changed at a time."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for size, batch in BATCHES.items():
            print(f"ResNet-18 at {size} px, batch {batch}, one thread", flush=True)
            usual = (f"input.size={size}", f"recipe.batch_size={batch}", f"data.images={max(48, 6 * batch)}")
            times = {setting: _time_epoch(*usual, *setting.split()) for setting in ("", *SETTINGS)}
            # The first run also warms the process up.
            off, off_pause = min(times.pop(""), _time_epoch(*usual))
            print(f"  all off: a step {off * 1000:.0f} ms, a pause {off_pause:.2f} s", flush=True)
            for setting, (step, pause) in times.items():
                print(f"  {setting}: {step / off:.2f}x, {pause:.2f} s", flush=True)


def _time_epoch(*overrides):
    """The CPU time of the fastest step, and of the longest pause between steps.

    That is the epoch's validation and checkpoint or, with ``recipe.lr=auto``, the range test's measurement.
    """
    import_module("irmanet.launch")  # Before torch, which reads the memory allocator's setting as it loads.
    import torch

    from irmanet.training.base import TrainingModule

    starts, start_step = [], TrainingModule.on_train_batch_start

    def timed(module, batch, number):
        starts.append(time.process_time())
        if len(starts) > STEPS:
            raise SystemExit
        start_step(module, batch, number)

    torch.set_num_threads(1)
    network = ("model=timm", "model.pretrained=false", "input=original", "trainer.accelerator=cpu")
    length = ("recipe.head.epochs=0", "recipe.head.steps=0", f"trainer.limit_train_batches={STEPS}")
    with patch.object(TrainingModule, "on_train_batch_start", timed), suppress(SystemExit):
        irmanet("train", *network, *length, *overrides)
    _warm_up, *steps = (end - start for start, end in pairwise(starts))
    gc.collect()
    return min(steps), max(steps) - min(steps)
