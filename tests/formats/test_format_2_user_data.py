"""Stopped runs on data that is read or split differently today. ``write_user_data.py`` made them."""

from pathlib import Path

import pytest

from irmanet.core.files import read_csv
from tests.formats.comparing import assert_ends_as_it_would_have
from tests.formats.write_user_data import DATA
from tests.harness import state_of

FIXTURES = "format-2-user-data.tar.xz"


@pytest.mark.parametrize("name", sorted(DATA.keys() - {"parts"}))
def test_a_stopped_run_ends_with_the_images_labels_and_split_that_it_had(irmanet, stored, name):
    run = Path("outputs/stopped", name)
    irmanet("resume", run, DATA[name][1])
    assert_ends_as_it_would_have(run)


def test_a_stopped_run_and_its_longer_run_keep_reading_a_table_as_it_was_first_read(irmanet, stored):
    first, longer = Path("outputs/stopped/parts"), Path("outputs/stopped/parts,max_epochs=5")
    irmanet("resume", first, DATA["parts"][1])
    assert_ends_as_it_would_have(first)
    irmanet("resume", first, "trainer.max_epochs=5")
    assert read_csv(longer / "split.csv") == read_csv(first / "split.csv")


@pytest.mark.slow
def test_the_new_trials_of_a_stopped_tuning_get_the_data_of_its_first(irmanet, stored):
    home = Path("outputs/stopped/tuning")
    irmanet("resume", home, DATA["parts"][1], "--trust", "hydra")
    trials = sorted(home.glob("trial-*"))
    assert [state_of(trial)["status"] for trial in trials] == ["FINISHED"] * 4
    assert len({(trial / "split.csv").read_text() for trial in trials}) == 1
    assert_ends_as_it_would_have(trials[0])


def test_a_changed_label_is_still_refused(irmanet, stored):
    table = Path("parts.csv")
    table.write_bytes(table.read_bytes().replace("film0.png,ręka".encode("cp1250"), b"film0.png,hand"))
    assert (
        "changed: img/film0.png)"
        in irmanet("resume", "outputs/stopped/parts", DATA["parts"][1], expect=1).err
    )
