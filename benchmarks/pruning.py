"""Tuning with and without pruning: the CPU time of the whole command, and how good its best trial is."""

import tempfile
from pathlib import Path

from benchmarks.fine_tuning import cpu_seconds
from benchmarks.measuring import IRMANET
from irmanet.core.files import write_csv
from irmanet.data.irma_files import read_irma
from irmanet.launch.study import Tuning

TUNING = (
    *("model=timm", "model.name=mobilenetv3_small_100.lamb_in1k", "input=original", "input.size=64"),
    *("trainer.max_epochs=10", "trainer.precision=32-true", "split.validation=0.33"),
    *("hydra/sweeper=optuna", "hydra.sweeper.n_trials=20", "recipe.lr=tag(log,interval(1e-5,1e-2))"),
)


def pruning(irma):
    """Each tuning starts from a cold cache, with the same seeds."""
    with tempfile.TemporaryDirectory() as name:
        folder, seconds = Path(name), {}
        data = _training_images(folder, irma) if irma else ["data.images=600"]
        print(f"20 trials on one thread, on {irma or 'synthetic images'}", flush=True)
        for pruner in ("none", "median"):
            home = folder / pruner / "tuning"
            places = (f"output_root={home.parent}", f"hydra.sweep.dir={home}")
            command = (*IRMANET, "train", "-m", *data, *TUNING, f"hydra/sweeper/pruner={pruner}", *places)
            seconds[pruner] = cpu_seconds(folder, *command)
            tuning = Tuning.at(home)
            best, *others = tuning.ranked(tuning.trials())
            print(
                f"pruner={pruner}: {seconds[pruner]:.0f} s, {seconds[pruner] / seconds['none']:.0%}; "
                f"{1 + len(others)} trials finished; the best has {tuning.metric} {best.value:.4f} "
                f"at a rate of {best.point['recipe.lr']}",
                flush=True,
            )


def _training_images(folder, irma):
    rows = [(r.path, r.labels["irma_code"]) for r in read_irma(irma.resolve()) if r.split != "test"]
    write_csv(table := folder / "images.csv", ("image", "irma_code"), rows)
    return ["data=table", f"data.file={table}", "data.patient=none", "split.test=0"]
