"""The machine, and the state of each of its cards, from one question to the driver."""

from datetime import UTC, datetime
from pathlib import Path

from rlperf_core.hardware import pcie, xids
from rlperf_core.hardware.discovery import discover
from rlperf_core.hardware.gpu import ask_driver, unreachable
from rlperf_core.hardware.sysroot import Sysroot
from rlperf_core.records.hardware import Hardware
from rlperf_core.records.health import CardState


def boot_id() -> str | None:
    return Sysroot().text("proc/sys/kernel/random/boot_id")


def read_cards(home: Path, seconds: float) -> tuple[Hardware, list[CardState]]:
    readout = ask_driver(seconds, "--state")
    hardware = discover(home, readout=readout)
    # Under WSL the driver runs in Windows, and writes nothing to this kernel's log.
    logged = xids.logged() if hardware.gpus and not hardware.os.is_wsl else None
    states = [
        CardState(
            index=gpu.index,
            uuid=gpu.uuid,
            at=datetime.now(UTC),
            boot=boot_id(),
            problem=card["refusal"] and unreachable(gpu.index, card["refusal"]),
            xids=None if logged is None or not gpu.bus_id else logged.get(gpu.bus_id, []),
            **card.get("state", {}),
        )
        for gpu, card in zip(hardware.gpus, readout.get("cards", []), strict=True)
    ]
    return hardware, states


def unlisted(hardware: Hardware) -> dict[str, bool]:
    """The NVIDIA cards that the driver does not show this process, and whether each has fallen."""
    logs = (xids.logged() or {}) if hardware.gpus else {}
    fallen = {bus for bus, events in logs.items() if any(x.code == xids.FALLEN_OFF for x in events)}
    others = {*pcie.nvidia_bus_ids(Sysroot()), *fallen} - {gpu.bus_id for gpu in hardware.gpus}
    return {bus: bus in fallen or has_left_the_bus(bus) for bus in sorted(filter(None, others))}


def has_left_the_bus(bus_id: str) -> bool:
    """A card that has fallen off may stay listed, but then every byte of it reads 0xff."""
    device = Sysroot().path(f"sys/bus/pci/devices/{bus_id}")
    try:
        with (device / "config").open("rb") as config:
            return config.read(2) == b"\xff\xff"
    except OSError:
        return device.parent.is_dir() and not device.exists()
