"""A launcher's task whose jobs are a shell command, so that workers start without torch."""

import os
import subprocess
from dataclasses import dataclass, field

from irmanet.launch.worker import Task


@dataclass(frozen=True)
class ShellTask(Task):
    """A job has finished once the command has written the file ``finished`` into the job's folder."""

    command: str = field(kw_only=True)

    def start(self, folder, share, output):
        return subprocess.Popen(["sh", "-c", self.command], cwd=folder, env={**os.environ, **share})

    def name(self, folder):
        return folder.name

    def outcome(self, folder):
        return "finished" if (folder / "finished").exists() else "stopped"
