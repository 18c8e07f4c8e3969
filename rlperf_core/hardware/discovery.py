"""The whole machine in one call: hardware, software and a lasting name."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlperf_core.hardware import host
from rlperf_core.hardware.cpu import read_cpu
from rlperf_core.hardware.gpu import read_gpus
from rlperf_core.hardware.ports import read_ports
from rlperf_core.hardware.sysroot import Sysroot
from rlperf_core.records.hardware import Hardware
from rlperf_core.records.summary import Summary, host_signature

_NAME_NOISE = re.compile(r"\((r|tm)\)|@.*|\b(nvidia|geforce|cpu|processor|\d+-core|\d+th gen)\b")


def discover(home: Path, root: Path = Path("/"), readout: dict[str, Any] | None = None) -> Hardware:
    """`readout` is the driver's answer, if it has been asked already."""
    system = Sysroot(root)
    gpus, problem = read_gpus(system, readout)
    return Hardware(
        cpu=read_cpu(system),
        memory=host.read_memory(system),
        board=host.read_board(system),
        disk=host.read_disk(system, home),
        network=host.read_network(system),
        os=host.read_system(system),
        gpus=gpus,
        ports=read_ports(system),
        gpu_error=str(problem) if problem else None,
        short_gpu_error=problem.what if problem else None,
    )


def machine_name(hardware: Hardware, known: Iterable[Summary] = ()) -> str:
    """A name that survives a new container, host name, driver, library or link state.

    It is a hash of the host and its GPUs' UUIDs. A host that `known` shows under another hash,
    because a GPU was lost, added or swapped, keeps its name: that is a change to report. The
    newest runs come first.
    """
    signature = host_signature(hardware)
    uuids = {gpu.uuid for gpu in hardware.gpus if gpu.uuid}
    digest = hashlib.sha256("|".join([signature, *sorted(uuids)]).encode()).hexdigest()[:6]
    model = next(
        (gpu.name for gpu in hardware.gpus if gpu.name), hardware.cpu.lasting_model or "machine"
    )
    name = "-".join([*re.findall(r"[a-z0-9]+", _NAME_NOISE.sub(" ", model.lower())), digest])
    for run in (run for run in known if run.host == signature):
        same_gpus = uuids & set(run.gpu_uuids) or run.hostname == hardware.os.hostname
        if same_gpus and run.named_by_default:
            return run.machine
    return name
