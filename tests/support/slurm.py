"""A real Slurm on test hosts: a controller on the first, and a node on each."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from driving import eventually
from hosts import cluster, need_namespaces
from rlperf_core.processes import owned

_CONFIG = """
ClusterName=test
SlurmctldHost=n0
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MailProg=/bin/true
MpiDefault=none
GresTypes=gpu
MessageTimeout=60
BatchStartTimeout=120
NodeName=n[0-2] CPUs=1 Gres=gpu:8
NodeName=n3 CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, folder, hosts):
        self.folder, self.hosts = folder, hosts
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": os.environ["PATH"]}

    def __call__(self, *command, env=(), cwd=None):
        done = subprocess.run(
            [*self.hosts[0].prefix, *map(str, command)],
            env=dict(env) | self.env,
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=400,
        )
        return done.stdout.strip() or done.stderr.strip()

    def drained(self):
        """The reason of each node that is."""
        lines = self("sinfo", "--Node", "--noheader", "--states=drain", "--format=%N %E")
        return dict(line.split(" ", 1) for line in lines.splitlines())


@contextmanager
def running_slurm(settings):
    """Its n0 to n2 have eight GPUs. `settings` gets its folder, and gives more of slurm.conf."""
    need_namespaces()
    if not shutil.which("slurmctld"):
        pytest.skip("Slurm is not installed")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        slurm = Slurm(folder, stack.enter_context(cluster(folder, 4)))
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder) + settings(folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "gres.conf").write_text(f"NodeName=n[0-2] Name=gpu File={folder}/gpu[0-7]\n")
        for number in range(8):
            (folder / f"gpu{number}").symlink_to(os.devnull)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)

        def start(host, *command):
            log = stack.enter_context((folder / f"{host.name}-{command[0]}.log").open("w"))
            stack.enter_context(owned([*host.prefix, *command], env=slurm.env, stderr=log))

        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder / name}" for option, name in files.items()]
        start(slurm.hosts[0], "munged", "--foreground", "--force", *options)
        eventually((folder / "munge").exists)
        start(slurm.hosts[0], "slurmctld", "-D")
        for host in slurm.hosts:
            start(host, "slurmd", "-D", "-N", host.name)
        eventually(lambda: slurm("sinfo", "--noheader", "--format=%D %T") == "4 idle")
        yield slurm
