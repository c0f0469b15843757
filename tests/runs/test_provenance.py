"""What a run records for reproducing it, and what it leaves out."""

import json
import os
import shutil
import subprocess
from importlib.metadata import version

import pytest

from irmanet.runs import provenance
from irmanet.runs.folder import Run
from irmanet.runs.provenance import read_environment, record_environment
from tests.harness import query, state_of

SECRET = "Mustermann"


def git(*arguments):
    identity = ("-c", f"user.name={SECRET}", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false")
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


@pytest.fixture
def run(tmp_path, trained, monkeypatch):
    """A run that is about to be resumed from a new working folder."""
    (project := tmp_path / SECRET).mkdir()
    monkeypatch.chdir(project)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    return Run(shutil.copytree(trained("forest"), tmp_path / "run"))


def recorded(run):
    record_environment(run, run.config.trainer)
    assert SECRET not in (run.path / "environment.json").read_text()
    return read_environment(run)


def test_a_run_has_its_packages_and_hardware_also_in_mlflow(trained):
    record = json.loads((run := trained("forest")).joinpath("environment.json").read_text())
    assert all(record["packages"][name] == version(name) for name in ("torch", "pydicom", "pytest"))
    assert (record["hardware"]["gpu"], record["hardware"]["threads"], record["earlier"]) == (None, 1, [])
    run_id = state_of(run)["mlflow_run_id"]
    assert (run.parents[1] / f"artifacts/{run_id}/artifacts/environment.json").is_file()
    tags = dict(query(run.parents[1] / "mlflow.db", f"SELECT key, value FROM tags WHERE run_uuid='{run_id}'"))
    assert tags["device.cpu"] == record["hardware"]["cpu"]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_is_recorded_without_remote_branch_or_file_and_earlier_ones_stay(run):
    assert recorded(run)["git"] is None
    git("init", "-q", "-b", SECRET)
    git("remote", "add", "origin", f"https://{SECRET}:password@example.org/project.git")
    (table := run.path.parent / SECRET / f"{SECRET}.csv").write_text("a")
    assert recorded(run)["git"] is None
    git("add", ".")
    git("commit", "-qm", SECRET)
    table.with_suffix(".untracked").touch()
    clean = {"commit": git("rev-parse", "HEAD"), "clean": True}
    assert recorded(run)["git"] == clean
    table.write_text("changed")
    assert recorded(run)["git"] == clean | {"clean": False}
    assert [before["git"] for before in recorded(run)["earlier"]][-2:] == [None, clean]


@pytest.mark.skipif(os.name == "nt", reason="needs a shell script")
def test_a_missing_or_slow_git_stops_no_run(run, tmp_path, monkeypatch):
    script = f'#!/bin/sh\n[ "$2" = status ] && exec {shutil.which("sleep")} 600\necho abc\n'
    monkeypatch.setenv("PATH", str(tmp_path))
    assert recorded(run)["git"] is None
    (tmp_path / "git").write_text(script)
    (tmp_path / "git").chmod(0o700)
    assert recorded(run)["git"] == {"commit": "abc", "clean": None}


def test_a_packages_url_is_left_out_and_a_broken_package_is_passed_over(run, tmp_path, monkeypatch):
    origins = {
        "cloned": {"url": f"https://{SECRET}@example.org/a.git", "vcs_info": {"commit_id": "abc"}},
        "edited": {"url": f"file:///home/{SECRET}", "dir_info": {"editable": True}},
        "wheel": {"url": f"https://example.org/a.whl?token={SECRET}", "archive_info": {}},
    }
    for name, origin in origins.items():
        (folder := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\nAuthor: {SECRET}\n")
        (folder / "direct_url.json").write_text(json.dumps(origin))
    (tmp_path / "broken-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(provenance, "_packages", provenance._packages.__wrapped__)
    packages = recorded(run)["packages"]
    assert [packages[name] for name in origins] == ["1.0 (commit abc)", "1.0 (editable)", "1.0 (from a file)"]


def test_a_users_file_of_that_name_in_an_older_run_is_kept(run):
    (run.path / "metrics.json").unlink()
    stored = run.record.read()
    del stored["files"]["environment.json"]
    run.record.write(stored["files"], names=[name for name in stored["names"] if name != "environment.json"])
    (run.path / "environment.json").write_text(SECRET)
    run.update(error=None)
    assert recorded(run)["earlier"] == []
    assert (run.path / "kept-environment.json").read_text() == SECRET
