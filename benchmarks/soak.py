"""Kill runs at random moments until 50 kills have landed, and launch parallel jobs on empty stores.

Every killed run must end, after `irmanet resume`, exactly as an uninterrupted one.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from pathlib import Path

from tests.harness import (
    AUTOENCODER,
    DISCRIMINANT,
    FOREST,
    NETWORK,
    assert_mirrored,
    assert_same_result,
    finish,
    mlflow_statuses,
    start,
)

CASES = {
    "network": (*NETWORK, "trainer.max_epochs=8"),
    "autoencoder, two folds": (
        *AUTOENCODER,
        "split.folds=2",
        "model.augmented_copies=1",
        "model.fine_tune=true",
    ),
    "forest": (*FOREST, "model.trees=600"),
    "discriminant, refitted": (*DISCRIMINANT, "split.folds=3", "split.refit=true", "prior=uniform"),
}


def complete(*arguments, cwd):
    assert finish(start(*arguments, cwd=cwd)) == 0, (cwd / "log").read_text()


def soak_kills(root, kills, rng):
    commands = {
        name: ("train", *case, "trainer.checkpoint_seconds=0.1", "hydra.run.dir=run")
        for name, case in CASES.items()
    }
    complete("--version", cwd=root)  # Starts the process that the others are forked from, outside the timing.
    references, seconds = {}, {}
    for name, command in commands.items():
        references[name], began = Path(tempfile.mkdtemp(dir=root)), time.monotonic()
        complete(*command, cwd=references[name])
        seconds[name] = time.monotonic() - began
    landed = runs = 0
    while landed < kills:
        name, work = list(CASES)[runs % len(CASES)], Path(tempfile.mkdtemp(dir=root))
        before = landed
        while landed < kills:
            # Until the run has a folder there is nothing to resume, and a user would launch it again.
            process = start(
                *(("resume", "run") if (work / "run/run.json").exists() else commands[name]), cwd=work
            )
            process.join(rng.uniform(0.05, 0.6) * seconds[name])
            if not process.is_alive() or (work / "run/metrics.json").exists():
                assert finish(process) == 0, (work / "log").read_text()
                break
            os.kill(process.pid, rng.choice([signal.SIGKILL, signal.SIGTERM]))
            code = finish(process)
            assert code in (0, 143, -9, -15), (work / "log").read_text()
            landed += code != 0
        complete(*(("resume", "run") if (work / "run/run.json").exists() else commands[name]), cwd=work)
        assert_same_result(work / "run", references[name] / "run")
        assert_mirrored(work / "run", work / "outputs/mlflow.db")
        runs += 1
        print(f"{name}: identical after {landed - before} kills ({landed} of {kills})", flush=True)


def soak_parallel(root, launches):
    parallel = (
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=4",
        "scheme=technical,directional,anatomical,irma",
    )
    for number in range(1, launches + 1):
        work = Path(tempfile.mkdtemp(dir=root))
        complete("train", "-m", *AUTOENCODER, *parallel, cwd=work)
        assert mlflow_statuses(work / "outputs/mlflow.db") == ["FINISHED"] * 4
        print(f"four parallel jobs finished ({number} of {launches})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--launches", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.kills:
            soak_kills(Path(folder), arguments.kills, random.Random(arguments.seed))
        soak_parallel(Path(folder), arguments.launches)
