import shutil
from pathlib import Path

import pytest

from irmanet.training.base import TrainingModule


@pytest.fixture
def stored(request, tmp_path, monkeypatch, shared):
    """The test module's ``FIXTURES``, unpacked into the working folder."""
    archive = Path(__file__).with_name(request.module.FIXTURES)
    unpacked = shared(archive.name, lambda folder: shutil.unpack_archive(archive, folder, filter="data"))
    shutil.copytree(unpacked, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def images(stored):
    return sorted(Path("outputs/cache/demo").glob("*/images/*"))


@pytest.fixture
def steps(monkeypatch):
    """The number of each training step that is taken."""
    taken, step = [], TrainingModule.training_step
    monkeypatch.setattr(
        TrainingModule, "training_step", lambda *a: taken.append(a[0].global_step) or step(*a)
    )
    return taken
