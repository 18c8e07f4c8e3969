"""The facts about a machine that an infrastructure change would alter."""

from collections.abc import Mapping

from rlperf_core.analysis.cards import Numbering
from rlperf_core.records.hardware import Gpu, Hardware
from rlperf_core.records.run import Change, Record
from rlperf_core.records.summary import cards_of

# A new kernel reserves a little more or less memory, which is no change to the machine.
_MEMORY_SLACK = 0.02


def _named(gpu: Gpu) -> str:
    return f"{gpu.model or 'unknown'} ({(gpu.uuid or '?')[:12]})"


def facts(hardware: Hardware, software: Mapping[str, str]) -> dict[str, str]:
    """Nothing here varies while a machine is left alone: no clocks, link state or free space."""
    cpu, gpus = hardware.cpu, hardware.gpus
    found: dict[str, object] = {
        "driver": gpus[0].driver if gpus else None,
        "CUDA": gpus[0].cuda if gpus else None,
        "kernel": hardware.os.kernel,
        "OS": hardware.os.name,
        "BIOS": hardware.board.bios,
        "CPU": cpu.lasting_model,
        "CPU threads": cpu.threads,
        "usable CPUs": cpu.usable,
        "CPU governor": cpu.governor,
        "NUMA nodes": sum(map(bool, cpu.nodes.values())) or cpu.numa_nodes,
        "memory GB": round(hardware.memory.usable_gb, 1) if hardware.memory.usable_gb else None,
        "disk": hardware.disk.model,
        "file system": hardware.disk.filesystem,
        "GPUs": len(gpus),
    }
    for gpu in gpus:
        found[f"gpu{gpu.index}"] = _named(gpu)
        found[f"gpu{gpu.index} link capability"] = gpu.pcie.max
        # A laptop moves its limit by itself, above the default; only a lowered one is a setting.
        limits = [w for w in (gpu.power_limit_w, gpu.default_power_limit_w) if w]
        dynamic = "Laptop" in (gpu.name or "")
        found[f"gpu{gpu.index} power limit W"] = (
            min(limits) if dynamic and limits else gpu.power_limit_w
        )
    return {name: str(value) for name, value in {**found, **software}.items() if value is not None}


def differences(before: Mapping[str, str], after: Mapping[str, str]) -> list[Change]:
    changes = []
    for fact in dict.fromkeys([*after, *before]):
        old, new = before.get(fact), after.get(fact)
        if fact == "memory GB" and old and new and abs(float(new) / float(old) - 1) < _MEMORY_SLACK:
            continue
        if old != new:
            changes.append(Change(fact=fact, before=old, after=new))
    return changes


def facts_of(record: Record) -> dict[str, str]:
    return facts(record.hardware, record.software)


def changes_since(earlier: Record, hardware: Hardware, software: Mapping[str, str]) -> list[Change]:
    """Each card is compared with itself, whatever its number was."""
    numbering = Numbering.between(cards_of(earlier.hardware), cards_of(hardware))
    now = {gpu.uuid: gpu.index for gpu in hardware.gpus if gpu.uuid}
    moved = [
        Change(fact=f"index of {_named(gpu)}", before=str(gpu.index), after=str(now[gpu.uuid]))
        for gpu in earlier.hardware.gpus
        if gpu.uuid in now and now[gpu.uuid] != gpu.index
    ]
    return [*moved, *differences(facts_of(numbering.record(earlier)), facts(hardware, software))]
