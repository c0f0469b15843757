"""``predict`` and ``index`` on whole archives: speed, a kill, shards and memory. Linux only."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.dicom_files import forget, write_dicom_files
from benchmarks.measuring import IRMANET, compare, cost_of, irmanet
from tests.harness import shard_process, wait_until
from tests.slurm import private_slurm

ROOT = Path(__file__).parents[1]
NETWORK, SIZE = "resnet18", 96
PREDICT = ("predict", "run", "files", "--probabilities", "--out")


@contextmanager
def _with_a_small_model():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        model = (f"model.name={NETWORK}", f"input.size={SIZE}", "input=padded", "model.pretrained=false")
        irmanet("train", "experiment=quick", *model, "data.images=48", "hydra.run.dir=run")
        yield Path(folder).resolve()


def _cold(*command, cores=2, **variables):
    """The seconds of a command, from its start, with none of ``files/`` in the system's cache."""
    forget("files")
    chosen = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    began, command = time.perf_counter(), ["taskset", "-c", chosen, *map(str, command)]
    subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
    return time.perf_counter() - began


def _journal_bytes(folder="."):
    return sum(path.stat().st_size for path in Path(folder).glob(".*.progress/**/*.v*"))


def _equal(one, other):
    return "the same" if Path(one).read_bytes() == Path(other).read_bytes() else "DIFFERENT"


def dicom():
    count = 1080
    with _with_a_small_model():
        write_dicom_files(Path("files"), count)
        work = f"predict, {count:,} compressed DICOM files of 5 megapixels, two cores"
        two = _cold(*IRMANET, *PREDICT, "two.csv")
        compare(work, two, _cold(*IRMANET, *PREDICT, "one.csv", cores=1), "one core", "s")
        print(f"  The two tables are {_equal('one.csv', 'two.csv')}", flush=True)
        script = (sys.executable, ROOT / "benchmarks/usual_predict.py", "files", NETWORK, SIZE, "usual.csv")
        compare(work, two, _cold(*script), "a usual script", "s")
        _kill_and_rerun(count, two)


def _kill_and_rerun(count, whole):
    record = 24 + 16 + 4 * (2 + 12)  # Its head, a digest, and two figures beside the demo's probabilities.
    process = subprocess.Popen([*IRMANET, *PREDICT, "killed.csv"], stderr=subprocess.DEVNULL)
    wait_until(lambda: time.sleep(0.05) or _journal_bytes() >= 0.8 * count * record, 600)
    process.kill()
    process.wait()
    done, rerun = _journal_bytes() / record / count, _cold(*IRMANET, *PREDICT, "killed.csv")
    print(f"  Killed at {done:.0%}, the rerun takes {rerun:.1f} s, or {rerun / whole:.0%} of the whole;")
    print(f"  its table is {_equal('killed.csv', 'two.csv')}", flush=True)


def shards():
    launchers = {"joblib": nullcontext({}), "submitit_slurm": private_slurm()}
    if not shutil.which("slurmctld"):
        print("Slurm's daemons are not installed, so only joblib is tried.")
        del launchers["submitit_slurm"]
    with _with_a_small_model() as folder:
        write_dicom_files(Path("files"), 1080)
        print(f"index in one process: {_cold(*IRMANET, 'index', 'run', 'files', '--out', 'alone'):.0f} s")
        for name, cluster in launchers.items():
            with cluster as variables:
                forget("files")
                sharded = ("index", "run", "files", "--out", name, "--shards", "4", f"hydra/launcher={name}")
                began, process = (
                    time.perf_counter(),
                    subprocess.Popen([*IRMANET, *sharded], env=os.environ | variables),
                )
                wait_until(lambda name=name: time.sleep(0.1) or _journal_bytes(name) > 10**6)
                shard_process(folder).kill()
                assert process.wait() == 0
            took, same = (
                time.perf_counter() - began,
                _equal(f"{name}/index.safetensors", "alone/index.safetensors"),
            )
            print(f"Four shards under {name}, one killed once: {took:.0f} s; the index is {same}", flush=True)


def memory():
    rng = np.random.default_rng(0)
    with _with_a_small_model():
        for number in range(20_000):
            Path(f"files/{number // 2000}").mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(256, size=(64, 48), dtype=np.uint8)
            Image.fromarray(pixels).save(f"files/{number // 2000}/{number}.png")
        write_dicom_files(Path("large/few"), 6, (10_000, 8_000), different=3)
        for number in range(9):
            shutil.copytree("large/few", f"large/{number}", copy_function=os.link)
        archives = {
            "2,000 small files": "files/0",
            "20,000 small files": "files",
            "6 files of 80 megapixels": "large/few",
            "60 files of 80 megapixels": "large",
        }
        for number, (title, files) in enumerate(archives.items()):
            predict = cost_of(
                "predict", "run", files, "--out", f"{number}.csv", "--embeddings", f"{number}.npz"
            )
            index = cost_of("index", "run", files, "--out", f"index{number}")
            print(
                f"{title}, with the readers: predict {predict.all:.0f} MB, index {index.all:.0f} MB",
                flush=True,
            )
