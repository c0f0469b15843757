"""Running irmanet as its users do, and looking at what it leaves behind."""

import json
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import torch
from PIL import Image

from irmanet.core.files import read_csv
from irmanet.core.pages import image_uri
from irmanet.data.drawing import thumbnail
from irmanet.evaluation import class_page, reporting

IRMANET = str(Path(sys.executable).with_name("irmanet"))
SCHEMES = "technical,directional,anatomical,biological,irma"

_EXACT = "trainer.precision=32-true"  # Or metrics would depend on whether the CPU has bfloat16.
# Each method on a few synthetic images, with nothing to download. Augmentation and dropout are on.
NETWORK = (
    *("data.images=48", "model=timm", "model.name=test_resnet", "model.pretrained=false", "input.size=48"),
    *(
        "recipe.batch_size=8",
        "recipe.head.epochs=3",
        "recipe.head.steps=0",
        "recipe.head.lr=3e-3",
        "trainer.max_epochs=3",
        _EXACT,
    ),
)
AUTOENCODER = (
    *("data.images=48", "model=autoencoder", "features.size=16", "model.hidden=[32]", "model.batch_size=8"),
    *("trainer.max_epochs=4", _EXACT),
)
FOREST = (
    *("data.images=48", "model=forest", "model.height=56", "model.words=24", "model.descriptors=2000"),
    *("model.components=12", "model.trees=20"),
)
DISCRIMINANT = (
    *("data.images=48", "model=discriminant", "model.name=test_resnet", "model.pretrained=false"),
    *("model.taps=[2,3]", "input=views", "input.size=48", "decode=least_error"),
    *("model.variants=0", "model.upright=false"),
)
# The whole recipe: the exposed field with its variants, turns and negatives, folds and the refit.
BEST = (
    *("data.images=48", "experiment=best", "model.name=test_resnet", "model.pretrained=false"),
    *("model.taps=[1,2]", "input.size=48", "model.grid=3", "model.rank=32", "model.variants=2"),
    "split.folds=2",
)
METHODS = {
    "network": NETWORK,
    "autoencoder": AUTOENCODER,
    "forest": FOREST,
    "discriminant": DISCRIMINANT,
    "best": BEST,
}


def _blank_picture(*_, **__):
    return Image.new("RGB", (1, 1))


def _blank_plot(*arguments, **_):
    reporting.save_picture(_blank_picture(), next(path for path in arguments if isinstance(path, Path)))


_BLANK = {
    **dict.fromkeys(
        ("draw_curves", "draw_label_errors", "draw_reliability", "draw_bland_altman"), _blank_plot
    ),
    **dict.fromkeys(("confusion_matrix", "contact_sheet"), _blank_picture),
}
_DRAWN = {name: getattr(reporting, name) for name in _BLANK}


@contextmanager
def drawing(real):
    """A context in which a test report's pictures are drawn, or left blank. They take a quarter of a run."""
    with (
        mock.patch.multiple(reporting, **(_DRAWN if real else _BLANK)),
        mock.patch.object(
            class_page, "thumbnail", thumbnail if real else lambda *_, **__: image_uri(b"", "jpeg")
        ),
    ):
        yield


_forks = multiprocessing.get_context("forkserver")
# A job imports these on first use, which would cost every fork half a second.
_LATE_IMPORTS = (
    "alembic.script",
    "mlflow.store.tracking.sqlalchemy_store",
    "sklearn.cluster",
    "sklearn.ensemble",
)
_forks.set_forkserver_preload(
    ["irmanet.launch.folders", "irmanet.launch.resuming", "torch._dynamo", __name__, *_LATE_IMPORTS]
)


def _command(arguments, folder, log, environment):
    from irmanet.cli import main

    os.chdir(folder)
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    with drawing(False):
        sys.exit(main(arguments))


def start(*arguments, cwd, **environment):
    """The command in a process of its own, writing to ``cwd/log``. Forking skips seconds of imports."""
    process = _forks.Process(target=_command, args=(list(map(str, arguments)), cwd, cwd / "log", environment))
    process.start()
    return process


def finish(process, seconds=150):
    process.join(seconds)
    if process.is_alive():
        kill_tree(process.pid)
        raise TimeoutError("the command did not end")
    return process.exitcode


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the condition did not come true")
        time.sleep(0.01)


def shard_process(folder):
    """The first process that works on a shard below this folder, once there is one."""

    def found():
        time.sleep(0.05)
        lines = ((process, process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
        shards = [(process, words[-2]) for process, words in lines if "irmanet.launch.shards" in words]
        processes.extend(process for process, place in shards if place.startswith(str(folder)))
        return processes

    processes = []
    wait_until(found)
    return processes[0]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def server(command, port, **environment):
    """A program that listens on a loopback port, from when it does."""

    def listens():
        assert process.poll() is None, f"{command} ended"
        time.sleep(0.2)
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.Popen(list(map(str, command)), env={**os.environ, "PATH": path, **environment})
    try:
        wait_until(listens)
        yield process
    finally:
        kill_tree(process.pid)
        process.wait()


def state_of(run):
    return json.loads((run / "run.json").read_text())


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def curves_of(run, system=False):
    """The points by name and step. Those that depend on the machine come only on request."""
    rows = [row for row in read_csv(run / "curves.csv") if system or not row["name"].startswith("system/")]
    return {(row["name"], int(row["step"])): float(row["value"]) for row in rows}


def rates_of(optimisation):
    """The learning rate of each step."""
    optimiser = optimisation.build([torch.nn.Parameter(torch.zeros(1))])
    schedule, rates = optimisation.scheduler(optimiser), []
    optimiser.step()
    for _ in range(optimisation.steps):
        rates.append(optimiser.param_groups[0]["lr"])
        schedule.step()
    return rates


def query(database, statement):
    with closing(sqlite3.connect(database, timeout=30)) as connection:
        return connection.execute(statement).fetchall()


def mlflow_statuses(database):
    return sorted(status for (status,) in query(database, "SELECT status FROM runs"))


def assert_same_result(run, reference):
    """Bit-identical weights, predictions and figures, and curves with the same steps."""
    for name in ("model/weights.safetensors", "predictions.csv", "metrics.json"):
        assert (run / name).read_bytes() == (reference / name).read_bytes(), f"{name} differs"
    if (reference / "curves.csv").exists():
        assert curves_of(run).keys() == curves_of(reference).keys()


def assert_mirrored(run, database):
    """One finished MLflow run, in which each step of each curve stands once."""
    state = state_of(run)
    tagged = f"SELECT run_uuid, status FROM runs JOIN tags USING (run_uuid) WHERE value = '{state['id']}'"
    assert query(database, tagged) == [(state["mlflow_run_id"], "FINISHED")]
    logged = query(database, f"SELECT key, step FROM metrics WHERE run_uuid = '{state['mlflow_run_id']}'")
    curves = curves_of(run, system=True) if (run / "curves.csv").exists() else {}
    assert Counter(logged) == Counter([*curves, *((name, 0) for name in metrics_of(run))])
