"""``Run`` and the table of a run's files."""

import shutil

import pytest
import yaml

from irmanet.errors import IrmanetError
from irmanet.runs.folder import Run
from irmanet.runs.layout import RUN_FILE, RUN_FILES, matching


@pytest.fixture
def run(tmp_path, trained):
    return Run(shutil.copytree(trained("autoencoder"), tmp_path / "run"))


@pytest.mark.parametrize("method", ["autoencoder", "best"])
def test_the_layout_names_every_file_that_a_run_writes(trained, method):
    folder = trained(method).resolve()
    written = {path for path in folder.rglob("[!.]*") if path.is_file()}
    assert written == set(matching(folder, [*RUN_FILES, RUN_FILE]))


def test_a_config_is_parsed_once(run, monkeypatch):
    seed = run.config.seed
    monkeypatch.delattr(yaml, "safe_load")
    assert Run(run.path).stored_config["seed"] == seed


def test_a_config_that_another_process_changed_is_read_again(run):
    longer = run.config.changed({"trainer.max_epochs": 9})
    (run.path / "config.yaml").write_text(yaml.safe_dump(longer.as_dict()))
    assert run.config.trainer.max_epochs == 9


def test_a_caller_cannot_change_the_stored_config(run):
    run.stored_config["trainer"]["max_epochs"] = 9
    assert run.stored_config["trainer"]["max_epochs"] == 4


@pytest.mark.parametrize("text", ["", "[]", "words", "seed: 0", "a: [", "output_root: null"])
def test_a_damaged_config_is_named(run, text):
    (run.path / "config.yaml").write_text(text)
    with pytest.raises(IrmanetError, match=r"config\.yaml is damaged"):
        _ = run.stored_config
