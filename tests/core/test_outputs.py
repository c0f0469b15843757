import multiprocessing
import os
import signal
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from irmanet.core.files import require_format, write_json, write_text
from irmanet.core.outputs import output_file, output_folder
from irmanet.errors import IrmanetError


def write(path, text, command="predict", force=False, inputs=()):
    with output_file(path, command, force, inputs) as partial:
        write_text(partial, text)


def fill(path, files, force=False, inputs=()):
    with output_folder(path, "evaluate", force, inputs) as partial:
        for name, text in files.items():
            write_text(partial / name, text)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".irmanet")
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


@given(st.lists(st.sampled_from(["predict", "search", "force", "edit", "delete", "touch"]), max_size=8))
def test_a_file_is_replaced_only_by_the_same_command_while_unchanged(steps):
    with tempfile.TemporaryDirectory() as folder:
        path, writer, text = Path(folder, "out.csv"), None, None
        for number, step in enumerate(steps):
            if step == "edit":
                writer, text = "user", str(number)
                path.write_text(text)
            elif step == "delete":
                writer = text = None
                path.unlink(missing_ok=True)
            elif step == "touch":
                with suppress(FileNotFoundError):
                    os.utime(path, (number, number))
            elif step == "force" or writer in (None, step):
                writer, text = "predict" if step == "force" else step, str(number)
                write(path, text, writer, step == "force")
            else:
                with pytest.raises(IrmanetError, match="--force"), output_file(path, step, False):
                    pytest.fail("the work began")
            assert (path.read_text() if path.exists() else None) == text
        assert {file.name for file in path.parent.iterdir()} <= {"out.csv", ".out.csv.irmanet"}


def test_a_file_edited_during_the_work_is_kept(tmp_path):
    write(out := tmp_path / "out.csv", "first")
    with pytest.raises(IrmanetError, match="was changed"), output_file(out, "predict", False) as partial:
        partial.write_text("second"), out.write_text("edited")
    assert out.read_text() == "edited"


def test_a_private_file_stays_private_while_and_after_it_is_written(tmp_path):
    write(out := tmp_path / "out.csv", "first")
    out.chmod(0o600)
    with output_file(out, "predict", False) as partial:
        write_text(partial, "second")
        assert stat.S_IMODE(partial.parent.stat().st_mode) == 0o700
    assert (out.read_text(), stat.S_IMODE(out.stat().st_mode)) == ("second", 0o600)


def test_a_copied_record_does_not_cost_the_original(tmp_path):
    write(tmp_path / "a.csv", "first")
    (tmp_path / ".b.csv.irmanet").write_bytes((tmp_path / ".a.csv.irmanet").read_bytes())
    write(tmp_path / "b.csv", "second")
    assert (tmp_path / "a.csv").read_text() == "first"


def test_a_link_is_written_through(tmp_path):
    (link := tmp_path / "link.csv").symlink_to("real.csv")
    write(link, "first")
    write(link, "second")
    assert (link.is_symlink(), (tmp_path / "real.csv").read_text()) == (True, "second")


def test_not_even_force_replaces_an_input_or_a_folder(tmp_path):
    (source := tmp_path / "in.csv").write_text("labels")
    (tmp_path / "soft.csv").symlink_to(source)
    (tmp_path / "hard.csv").hardlink_to(source)
    for name in ("in.csv", "soft.csv", "hard.csv"):
        with pytest.raises(IrmanetError, match="an input"):
            write(tmp_path / name, "new", force=True, inputs=[source])
    with pytest.raises(IrmanetError, match="an input"):
        fill(tmp_path, {"a": "new"}, force=True, inputs=[source])
    with pytest.raises(IrmanetError, match="is a folder"):
        write(tmp_path, "new", force=True)
    with pytest.raises(IrmanetError, match="is a file"):
        fill(source, {"a": "new"}, force=True)
    assert source.read_text() == "labels"


def test_a_second_command_is_refused_while_the_first_runs(tmp_path):
    with output_file(out := tmp_path / "out.csv", "predict", False) as partial:
        partial.write_text("first")
        with pytest.raises(IrmanetError, match="running irmanet"):
            write(out, "second", force=True)
        write(tmp_path / "other.csv", "other")
    assert out.read_text() == "first"


def _write_often(out):
    written = 0
    while written < 10:
        try:
            with output_file(out, "predict", False) as partial:
                out.with_name("alone").mkdir()
                partial.write_text("result")
                out.with_name("alone").rmdir()
            written += 1
        except IrmanetError as error:
            if "running irmanet" not in str(error):
                raise
            time.sleep(0.002)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_commands_that_start_together_never_write_together(tmp_path):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.map(_write_often, [tmp_path / "out.csv"] * 4)
    assert {path.name for path in tmp_path.iterdir()} == {"out.csv", ".out.csv.irmanet"}


def test_a_folder_loses_its_old_results_and_none_of_the_users_files(tmp_path):
    fill(out := tmp_path / "out", {"a": "1", "pictures/old": "1"})
    (out / "notes").write_text("mine")
    fill(out, {"a": "2"})
    assert (contents(out), (out / "pictures").exists()) == ({"a": "2", "notes": "mine"}, False)
    (out / "a").write_text("edited")
    with pytest.raises(IrmanetError, match="was changed"):
        fill(out, {"a": "3"})
    with pytest.raises(IrmanetError, match="notes would be lost"):
        fill(out, {"a": "3", "notes": "3"}, force=True)
    assert contents(out) == {"a": "edited", "notes": "mine"}
    fill(out, {"b": "3"}, force=True)
    assert contents(out) == {"b": "3", "notes": "mine"}


def test_a_users_folder_is_written_into_only_with_force(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(IrmanetError, match="not empty"):
        fill(tmp_path, {"a": "1"})
    fill(tmp_path, {"a": "1"}, force=True)
    assert contents(tmp_path) == {"a": "1", "notes": "mine"}


def test_nothing_outside_a_folder_is_deleted_or_written(tmp_path):
    fill(out := tmp_path / "out", {"pictures/a": "1"})
    (out / "pictures").rename(tmp_path / "kept")
    (out / "pictures").symlink_to(tmp_path / "kept")
    with pytest.raises(IrmanetError, match="would be lost"):
        fill(out, {"pictures/a": "2"}, force=True)
    write_json(out / ".irmanet", {"format": 1, "command": "evaluate", "files": {"../kept/a": [""]}})
    fill(out, {"b": "2"}, force=True)
    assert contents(tmp_path / "kept") == {"a": "1"}


def _killed_at_a_rename(number, action, *arguments):
    rename, count = os.replace, iter(range(100))
    os.replace = lambda *paths: (
        os.kill(os.getpid(), signal.SIGKILL) if next(count) == number else rename(*paths)
    )
    action(*arguments)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("action", "results", "renames"), [(write, "123", 4), (fill, [{"a": n, "b/c": n} for n in "123"], 6)]
)
def test_a_kill_at_any_step_blocks_no_rerun_and_mixes_no_results(tmp_path, action, results, renames):
    for number in range(renames):
        action(out := tmp_path / str(number) / "out", results[0])
        process = multiprocessing.get_context("fork").Process(
            target=_killed_at_a_rename, args=(number, action, out, results[1])
        )
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert len({text for name, text in contents(out.parent).items() if "." not in name}) <= 1
        action(out, results[2])
        assert (contents(out) if out.is_dir() else out.read_text()) == results[2]
        assert not list(out.parent.rglob(".partial*"))


def test_earlier_formats_open_and_later_ones_do_not():
    for version in (1, 2):
        require_format(Path("file"), {"format": version}, 2)
    for version in (0, 3, "2", None):
        with pytest.raises(IrmanetError, match="has format"):
            require_format(Path("file"), {"format": version}, 2)
