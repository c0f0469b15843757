import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import FOREST


@pytest.mark.slow
def test_a_wheel_trains_and_reports_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", Path(__file__).parents[1]], check=True)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}

    def installed(*arguments):
        command = [sys.executable, "-m", "irmanet", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, capture_output=True, text=True
        ).stdout

    assert str(tmp_path / "site/irmanet/conf") in installed("train", "--info", "searchpath")
    assert "FINISHED" in installed("train", *FOREST)
    assert "Wrote outputs/report.html" in installed("report", "outputs/runs")
