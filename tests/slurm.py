"""A Slurm of one node on the loopback interface, with nothing outside its own folder."""

import getpass
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.harness import free_port, kill_tree, wait_until

_CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
NodeName=localhost NodeAddr=127.0.0.1 CPUs={cores}
PartitionName=all Nodes=localhost Default=YES State=UP
"""


@contextmanager
def private_slurm():
    """Yields the environment variables with which Slurm's commands find it."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        home, ports = Path(folder), [free_port(), free_port()]
        config = _CONFIG.format(home=home, ports=ports, user=getpass.getuser(), cores=os.cpu_count())
        (home / "slurm.conf").write_text(config)
        (home / "munge.key").write_bytes(os.urandom(128))
        variables = {"SLURM_CONF": str(home / "slurm.conf")}
        options = {"env": os.environ | variables, "stdout": stack.enter_context((home / "log").open("w"))}

        def start(*command):
            daemon = subprocess.Popen(command, stderr=subprocess.STDOUT, **options)
            stack.callback(daemon.wait)
            stack.callback(kill_tree, daemon.pid)

        def is_idle():
            asked = subprocess.run(["sinfo", "-ho", "%t"], env=options["env"], capture_output=True)
            return asked.stdout.strip() == b"idle"

        files = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{key}={home / name}" for key, name in files.items()))
        wait_until((home / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        wait_until(is_idle, 60)
        yield variables
