"""Hydra's callbacks, environment, working folder and logs, around real jobs."""

import json
import logging
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from irmanet import train
from irmanet.launch.hydra.job import read_record, write_record
from irmanet.launch.worker import needs_subprocess
from irmanet.methods.forest import KeypointForest
from irmanet.runs.folder import Run
from tests.harness import FOREST, assert_same_result, state_of

SPY = """
import json, logging, os
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback

class Spy(Callback):
    def __init__(self, file):
        self.file = file
    def note(self, *seen):
        with open(self.file, "a") as file:
            print(json.dumps(seen), file=file)
    def on_run_start(self, config, **_): self.note("run")
    def on_run_end(self, config, **_): self.note("run end")
    def on_multirun_start(self, config, **_): self.note("sweep")
    def on_multirun_end(self, config, **_): self.note("sweep end")
    def on_job_start(self, config, **_):
        logging.getLogger("spy").info("seen")
        hydra = HydraConfig.get()
        self.note("job", config.seed, os.environ.get("SPY"), os.getcwd() == hydra.runtime.output_dir)
    def on_job_end(self, config, job_return, **_): self.note("job end", job_return.status.name)
"""
SPYING = (
    *("--config-dir", "mine", "+hydra.callbacks.spy._target_=spying.Spy"),
    *("+hydra.callbacks.spy.file=${hydra:runtime.cwd}/events", "hydra.job.chdir=true"),
)


@pytest.fixture
def events(work, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(work / "state"))
    (work / "mine").mkdir()
    (work / "mine/spying.py").write_text(SPY)
    yield lambda: [json.loads(line) for line in (work / "events").read_text().splitlines()]
    sys.modules.pop("spying", None)


@pytest.fixture
def failed(events, irmanet, monkeypatch):
    def launch(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(KeypointForest, "fit", None)
            irmanet("train", *FOREST, *SPYING, *arguments, expect=1)
        del sys.modules["spying"]

    return launch


def test_a_run_keeps_hydras_settings_when_resumed_from_elsewhere(work, irmanet, events, failed, monkeypatch):
    handlers = logging.root.handlers[:]
    kept = ("hydra/job_logging=default", "hydra.output_subdir=.hydra", "hydra.job.name=trial")
    failed("hydra.run.dir=run", "tracking.experiment=${hydra:runtime.output_dir}", *kept)
    monkeypatch.chdir(work / "outputs")
    irmanet("resume", "../run")
    tries = [
        [["run"], ["job", 0, None, True], ["job end", end], ["run end"]] for end in ("FAILED", "COMPLETED")
    ]
    assert events() == tries[0] + tries[1]
    assert (work / "run/trial.log").read_text().count("[spy][INFO] - seen") == 2
    assert "model=forest" in yaml.safe_load((work / "run/.hydra/overrides.yaml").read_text())
    assert yaml.safe_load((work / "run/config.yaml").read_text())["tracking"]["experiment"] == str(
        work / "run"
    )
    assert (state_of(work / "run")["name"], Path.cwd().name) == ("trial", "outputs")
    assert logging.root.handlers == handlers


SWEEP = (
    *(*FOREST, *SPYING[2:], "+hydra.job.env_set.SPY=job${hydra:job.num}", "hydra.job.env_copy=[TOKEN]"),
    *("hydra.sweep.dir=sweep", "hydra.sweep.subdir=${hydra.job.num}"),
)


def assert_the_job_got_its_environment_folder_and_callbacks(work, events):
    assert events() == [["sweep"], ["job", 0, "job0", True], ["job end", "COMPLETED"], ["sweep end"]]
    assert "not-for-the-disk" not in (work / "sweep/0/hydra.json").read_text()
    assert "SPY" not in os.environ


@pytest.mark.slow
def test_another_thread_trains_in_a_subprocess_with_the_jobs_settings(work, events, trained, monkeypatch):
    monkeypatch.setenv("TOKEN", "not-for-the-disk")
    with ThreadPoolExecutor() as pool:
        (run,) = pool.submit(train, *SWEEP, multirun=True, config_dir="mine").result().runs
    assert_same_result(run.folder, trained("forest"))
    assert_the_job_got_its_environment_folder_and_callbacks(work, events)


def test_a_job_needs_a_subprocess_only_for_variables_that_this_process_lacks(work, trained, monkeypatch):
    run = Run(shutil.copytree(trained("forest"), work / "run"))
    record = read_record(run)
    record.hydra["job"]["env_set"] = {"SPY": "${hydra:job.name}"}
    write_record(run, record)
    assert needs_subprocess(run)
    monkeypatch.setenv("SPY", "irmanet")
    assert not needs_subprocess(run)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", pytest.param("submitit_local", marks=pytest.mark.soak)])
def test_a_launchers_job_gets_its_settings(work, irmanet, events, monkeypatch, launcher):
    monkeypatch.setenv("TOKEN", "not-for-the-disk")
    irmanet("train", "-m", *SPYING[:2], *SWEEP, f"hydra/launcher={launcher}")
    assert_the_job_got_its_environment_folder_and_callbacks(work, events)


def test_a_strangers_run_imports_nothing_until_it_is_trusted(work, irmanet, events, failed, monkeypatch):
    failed("hydra.run.dir=run", "hydra.output_subdir=.hydra")
    shutil.rmtree(work / "state")
    assert "add --trust hydra --trust spying" in irmanet("resume", "run", expect=1).err
    trusting = ("resume", work / "run", "--trust", "spying", "--trust", "hydra")
    assert "cannot be imported" in irmanet(*trusting, expect=1).err  # The folder's own word on where is void.
    assert "spying" not in sys.modules
    monkeypatch.chdir(work / "mine")
    irmanet(*trusting)
    assert events()[-2] == ["job end", "COMPLETED"]


@pytest.mark.parametrize(
    ("launcher", "message"),
    [
        ({"_target_": "os.mkdir", "path": "ran"}, "none of Hydra's launchers"),
        ({"_target_": "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"}, "no subclass"),
        (
            {
                "_target_": "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher",
                "setup": ["ls"],
            },
            "--trust hydra",
        ),
    ],
)
def test_a_stored_launcher_is_checked_before_it_is_called(work, irmanet, launcher, message):
    (work / "sweep.json").write_text(json.dumps({"format": 1, "launcher": launcher}))
    assert message in irmanet("resume", work, expect=1).err
