"""MLflow and the hub's client report on their use unless told not to. Each is asked in a fresh process.

The environment is built from nothing, since conftest.py's variables, pytest's and CI's all turn MLflow's off.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest

from tests.harness import FOREST, kill_tree

pytestmark = pytest.mark.slow

# So that nothing is sent even when a test fails.
OFFLINE = """
import sys

def refuse(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise OSError("no network in this test")

sys.addaudithook(refuse)
"""
ASK = """
import atexit, json, pathlib, sys

@atexit.register
def ask():
    reports = {}
    if "mlflow" in sys.modules:
        from mlflow.telemetry import get_telemetry_client
        reports["mlflow"] = get_telemetry_client() is not None
    if "huggingface_hub" in sys.modules:
        from huggingface_hub.constants import HF_HUB_DISABLE_TELEMETRY
        reports["hub"] = not HF_HUB_DISABLE_TELEMETRY
    pathlib.Path("reports.json").write_text(json.dumps(reports))
"""
COMMAND = "from irmanet.cli import main; sys.exit(main())"


@pytest.fixture
def clean(work):
    (work / "site").mkdir()
    (work / "site/sitecustomize.py").write_text(OFFLINE)
    path = os.pathsep.join(filter(None, [str(work / "site"), os.environ.get("PYTHONPATH")]))
    return {"PATH": os.environ["PATH"], "HOME": str(work), "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}


def reports(environment, code, *arguments):
    """For each library that the code loaded, whether its telemetry is on."""
    subprocess.run([sys.executable, "-c", ASK + code, *map(str, arguments)], env=environment, check=True)
    return last_reports()


def last_reports():
    return json.loads(Path("reports.json").read_text())


def test_both_libraries_would_report_if_left_alone(clean):
    assert reports(clean, "import mlflow, huggingface_hub") == {"mlflow": True, "hub": True}


def test_train_and_resume_report_nothing(clean):
    for arguments in (["train", *FOREST, "hydra.run.dir=run"], ["resume", "run"]):
        assert reports(clean, COMMAND, *arguments) == {"mlflow": False, "hub": False}


def test_the_ui_and_its_server_report_nothing(clean):
    command = [sys.executable, "-c", ASK + COMMAND, "ui", "--port", "0"]
    with subprocess.Popen(command, env=clean, stdout=subprocess.PIPE, text=True) as ui:
        try:
            urlopen(ui.stdout.readline()).close()
            assert psutil.Process(ui.pid).children() == []  # So this one process is all there is to ask.
            ui.send_signal(signal.SIGTERM)
            assert ui.wait(60) == 143
        finally:
            kill_tree(ui.pid)
    assert last_reports() == {"mlflow": False}


def test_the_serving_module_reports_nothing(clean):
    assert reports(clean, "import irmanet.runs.serving") in ({}, {"hub": False})
