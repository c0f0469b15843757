import os
import subprocess
from pathlib import Path

import pytest

from tests.harness import IRMANET

# Calls the function that the script registers, as bash does on Tab.
_TAB = """
eval "$(irmanet completion bash)"
COMP_LINE=$1 COMP_POINT=${#1} COMP_TYPE=9
$(complete -p irmanet | sed 's/.*-F \\([^ ]*\\).*/\\1/') irmanet
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("irmanet res", ["resume"]),
        ("irmanet predict run --dec", ["--decode"]),
        ("irmanet train seed=1 --like mi", ["mine/"]),
        ("irmanet resume mi", ["mine/"]),
        ("irmanet train seed=1 -m experiment=qu", ["quick"]),
        ("irmanet train -m input=clahe,or", ["clahe,original"]),
        ("irmanet train model=forest model.tr", ["model.trees="]),
        (
            "irmanet train trac",
            [f"tracking.{key}=" for key in ("experiment", "upload_names", "upload_pictures")],
        ),
        ("irmanet train hydra/sweeper=optuna hydra.sweeper.n_t", ["hydra.sweeper.n_trials="]),
        ("irmanet train data=irma data.root=mi", ["mine/"]),
        ("irmanet train --config-dir mine experiment=lo", ["long"]),
    ],
)
def test_bash_completes_a_line_without_torch(tmp_path, line, offered):
    (tmp_path / "mine" / "experiment").mkdir(parents=True)
    (tmp_path / "mine" / "experiment" / "long.yaml").write_text("")
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    variables = {
        "PATH": f"{Path(IRMANET).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}",
    }
    shell = subprocess.run(
        ["bash", "-c", _TAB, "bash", line],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert shell.stdout.split() == offered
