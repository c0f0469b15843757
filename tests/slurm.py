"""A Slurm on the loopback interface, with nothing outside its own folder.

A job in the partition ``urgent`` preempts other jobs, which are requeued. Jobs in ``graceful`` get a
minute after their SIGTERM.
"""

import getpass
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.harness import free_port, kill_tree, wait_until

_CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
SchedulerParameters=sched_interval=2
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
PartitionName=graceful Nodes=ALL GraceTime=60 State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF State=UP
"""
_NODE = "NodeName={name} NodeAddr=127.0.0.1 Port={port} CPUs={cores}"
# A job's nodes meet at the name that is first in the alphabet. Slurm refuses any node listed after localhost.
_NAMES = ("second", "localhost")


@contextmanager
def private_slurm(nodes=1):
    """Yields the environment variables with which Slurm's commands find it."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        home, names = Path(folder), _NAMES[-nodes:]
        lines = "\n".join(_NODE.format(name=name, port=free_port(), cores=os.cpu_count()) for name in names)
        config = _CONFIG.format(home=home, port=free_port(), user=getpass.getuser(), nodes=lines)
        (home / "slurm.conf").write_text(config)
        (home / "munge.key").write_bytes(os.urandom(128))
        variables = {"SLURM_CONF": str(home / "slurm.conf")}
        options = {"env": os.environ | variables, "stdout": stack.enter_context((home / "log").open("w"))}

        def start(*command):
            daemon = subprocess.Popen(command, stderr=subprocess.STDOUT, **options)
            stack.callback(daemon.wait)
            stack.callback(kill_tree, daemon.pid)

        def is_idle():
            time.sleep(0.2)
            asked = subprocess.run(["sinfo", "-ho", "%t"], env=options["env"], capture_output=True)
            return asked.stdout.strip() == b"idle"

        files = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{key}={home / name}" for key, name in files.items()))
        wait_until((home / "munge.socket").exists)
        start("slurmctld", "-D")
        for name in names:
            start("slurmd", "-D", "-N", name)
        wait_until(is_idle, 60)
        try:
            yield variables
        finally:  # A job's processes are no children of the daemons, and would outlive them.
            subprocess.run(["scancel", "--me", "--full", "--signal=KILL"], env=options["env"])
            subprocess.run(["scancel", "--me"], env=options["env"])
            wait_until(is_idle, 60)
