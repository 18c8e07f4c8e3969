"""GPUs as NVML reports them. Any field may be missing on a healthy card."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pynvml

from rlperf_core.hardware import pcie
from rlperf_core.hardware.host import gigabytes
from rlperf_core.hardware.sysroot import Sysroot
from rlperf_core.records.hardware import Gpu, Link, Pcie

_WITHOUT_GPU = "To measure without it, set CUDA_VISIBLE_DEVICES to an empty string."


def ask(query: str, *arguments: object) -> Any:
    """NVML's answer to `nvml<query>`, or None where the card or the driver has none."""
    try:
        return getattr(pynvml, f"nvml{query}")(*arguments)
    except pynvml.NVMLError:
        return None


@contextmanager
def nvml_handle(index: int) -> Iterator[Any]:
    """A handle for `ask`, or None if NVML cannot give one."""
    ask("Init")
    try:
        yield ask("DeviceGetHandleByIndex", index)
    finally:
        ask("Shutdown")


def read_link(handle: Any, state: str = "Curr") -> Link | None:
    gen = ask(f"DeviceGet{state}PcieLinkGeneration", handle)
    width = ask(f"DeviceGet{state}PcieLinkWidth", handle)
    return Link(gen=gen, width=width) if gen and width else None


def watts(milliwatts: int | None) -> float | None:
    return milliwatts / 1000 if milliwatts else None


def read_gpus(system: Sysroot) -> tuple[list[Gpu], str | None]:
    """Every GPU, and why one that is present cannot be used."""
    on_bus = pcie.nvidia_bus_ids(system)
    if not system.live:
        gpus = [Gpu(index=index, bus_id=bus_id) for index, bus_id in enumerate(on_bus)]
        problem = None
    else:
        gpus, problem = _through_nvml(on_bus)
    for gpu in gpus:
        pcie.add_topology(system, gpu)
    return gpus, None if _wanted_devices() == [] else problem


def _through_nvml(on_bus: list[str]) -> tuple[list[Gpu], str | None]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return [], (
                "The NVIDIA kernel module and its libraries have different versions, as after "
                "a driver update. Reboot, or reload the module."
            )
        if not on_bus:
            return [], None
        return [], (
            f"An NVIDIA GPU is at {on_bus[0]}, but its driver does not answer ({error}). Install "
            f"the driver, or start the container with --gpus all. {_WITHOUT_GPU}"
        )
    try:
        gpus: list[Gpu] = []
        problem = None
        for index in range(ask("DeviceGetCount") or 0):
            try:
                gpus.append(_describe(index, len(gpus), pynvml.nvmlDeviceGetHandleByIndex(index)))
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_NO_PERMISSION:  # It is another job's GPU.
                    problem = (
                        f"GPU {index} does not answer ({error}). Look for Xid errors in dmesg."
                    )
        return gpus, problem
    finally:
        ask("Shutdown")


def _wanted_devices() -> list[str] | None:
    """The entries of CUDA_VISIBLE_DEVICES up to the first invalid one, where CUDA stops too."""
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    wanted = []
    for entry in map(str.strip, setting.split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        wanted.append(entry)
    return wanted


def _is_wanted(index: int, *uuids: str | None) -> bool:
    wanted = _wanted_devices()
    if wanted is None or str(index) in wanted:
        return True
    return any(uuid.startswith(entry) for entry in wanted for uuid in uuids if uuid)


def _mig_slice(index: int, uuid: str | None, handle: Any) -> Any:
    """The first visible MIG device of a partitioned GPU: CUDA can use only one at a time."""
    if not (ask("DeviceGetMigMode", handle) or [0])[0]:
        return None
    for slot in range(ask("DeviceGetMaxMigDeviceCount", handle) or 0):
        part = ask("DeviceGetMigDeviceHandleByIndex", handle, slot)
        if part is not None and _is_wanted(index, uuid, ask("DeviceGetUUID", part)):
            return part
    return None


def _describe(index: int, position: int, handle: Any) -> Gpu:
    """`position` counts only the GPUs that this process may open, as CUDA's numbers do."""
    uuid = ask("DeviceGetUUID", handle)
    part = _mig_slice(position, uuid, handle)
    memory = ask("DeviceGetMemoryInfo", handle if part is None else part)
    address = ask("DeviceGetPciInfo", handle)
    cuda = ask("SystemGetCudaDriverVersion")
    capability = ask("DeviceGetCudaComputeCapability", handle)
    mode = ask("DeviceGetComputeMode", handle)
    return Gpu(
        index=index,
        name=ask("DeviceGetName", handle),
        uuid=uuid,
        bus_id=f"{address.domain:04x}:{address.bus:02x}:{address.device:02x}.0"
        if address
        else None,
        visible=part is not None or _is_wanted(position, uuid),
        mig_uuid=None if part is None else ask("DeviceGetUUID", part),
        mig_name=None if part is None else ask("DeviceGetName", part),
        vram_gb=gigabytes(memory.total) if memory else None,
        driver=ask("SystemGetDriverVersion"),
        cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        capability=".".join(map(str, capability)) if capability else None,
        sm_max_mhz=ask("DeviceGetMaxClockInfo", handle, pynvml.NVML_CLOCK_SM),
        memory_max_mhz=ask("DeviceGetMaxClockInfo", handle, pynvml.NVML_CLOCK_MEM),
        power_limit_w=watts(ask("DeviceGetEnforcedPowerLimit", handle)),
        default_power_limit_w=watts(ask("DeviceGetPowerManagementDefaultLimit", handle)),
        exclusive=None if mode is None else mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        pcie=Pcie(current=read_link(handle), max=read_link(handle, "Max")),
    )
