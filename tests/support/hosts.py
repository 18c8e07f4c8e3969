"""Several hosts on this machine: network namespaces on a bridge that leads nowhere else."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from driving import eventually
from rlperf_core.processes import owned

FULL_RATE = 400  # Mbit/s.


def need_namespaces():
    if not all(map(shutil.which, ("ip", "tc", "unshare", "nsenter"))):
        pytest.skip("iproute2 is not installed")
    if subprocess.run(["unshare", "-num", "true"], capture_output=True).returncode:
        pytest.skip("making namespaces needs root")


class Host:
    """It has its own network, host name and /etc/hosts. They end with one process."""

    def __init__(self, name, address, stack, names):
        self.name, self.address = name, address
        holder = stack.enter_context(owned(["unshare", "-num", "sleep", "infinity"]))
        self.pid = holder.pid
        eventually(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "sleep\n")
        self.prefix = ["nsenter", "-t", str(self.pid), "-n", "-u", "-m", "--wd=."]
        self.shell(f'hostname {name}; mount --bind "$0" /etc/hosts; ip link set lo up', names)

    def shell(self, script, *arguments):
        subprocess.run([*self.prefix, "sh", "-ec", script, *arguments], check=True)

    def hold_to(self, mbits):
        self.shell(f"tc qdisc replace dev eth0 root tbf rate {mbits}mbit burst 128k latency 50ms")


@contextmanager
def cluster(folder, size):
    """Yields the hosts n0, n1, …"""
    addresses = {f"n{at}": f"192.0.2.{at + 1}" for at in range(size)}
    lines = ["127.0.0.1 localhost", *(f"{ip} {name}" for name, ip in addresses.items())]
    (names := folder / "hosts").write_text("\n".join(lines) + "\n")
    with ExitStack() as stack:
        switch = Host("switch", None, stack, names)
        switch.shell("ip link add br0 type bridge; ip link set br0 up")
        hosts = [Host(name, address, stack, names) for name, address in addresses.items()]
        for host in hosts:
            switch.shell(
                f"ip link add {host.name} type veth peer name eth0 netns {host.pid};"
                f"ip link set {host.name} master br0 up"
            )
            host.shell(f"ip addr add {host.address}/24 dev eth0; ip link set eth0 up")
            host.hold_to(FULL_RATE)
        yield hosts
