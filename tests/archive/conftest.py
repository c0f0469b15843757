import shutil

import pytest

from irmanet.models.annotator import Annotator


@pytest.fixture
def run(trained):
    return trained("network")


@pytest.fixture
def images(work, demo_table):
    """Twenty demo images in ``disk/``, in order."""
    (work / "disk").mkdir()
    return [shutil.copy(path, work / "disk") for path in sorted(demo_table.parent.rglob("*.png"))[:20]]


class Passes:
    """Counts the images that reach the model, and stops the command as Ctrl-C does when asked to."""

    count, stop_after = 0, None

    def start(self, stop_after=None):
        self.count, self.stop_after = 0, stop_after


@pytest.fixture
def passes(monkeypatch):
    passes, outputs = Passes(), Annotator.outputs

    def counted(annotator, images):
        if passes.count == passes.stop_after:
            raise KeyboardInterrupt
        passes.count += len(images)
        return outputs(annotator, images)

    monkeypatch.setattr(Annotator, "outputs", counted)
    return passes
