"""What the driver says of every card, as JSON: `python -m rlperf_core.hardware.readout [--state]`.

It is a process of its own because a call into a sick driver may never return, and cannot be
interrupted. It imports little, since it starts several times in a run.
"""

import json
import sys
from typing import Any

import pynvml

from rlperf_core.hardware.card_state import read_states
from rlperf_core.hardware.nvml import FATAL, ask, bus_id, link_of, watts

Facts = dict[str, Any]

_NO_SUCH_FIELD = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)
_IN_A_GUEST = (
    pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH,
    pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
)


def _refusal(error: pynvml.NVMLError) -> Facts:
    return {"error": error.value, "said": str(error)}


def _open(index: int) -> tuple[Any, Facts | None]:
    """A handle, and why it is of no use. A card may be lost although it still opens."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        return None, _refusal(error)
    # The driver answers some calls from memory, so these are ones that reach the card.
    refusals = []
    for query in (pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlDeviceGetPowerUsage):
        try:
            query(handle)
        except pynvml.NVMLError as error:
            if error.value in FATAL:
                return handle, _refusal(error)
            refusals += [] if error.value in _NO_SUCH_FIELD else [error]
    return handle, _refusal(refusals[0]) if len(refusals) == 2 else None


def _identity(handle: Any) -> Facts:
    memory = ask("DeviceGetMemoryInfo", handle)
    return {
        "name": ask("DeviceGetName", handle),
        "uuid": ask("DeviceGetUUID", handle),
        "vram_gb": round(memory.total / 1e9, 3) if memory and memory.total else None,
    }


def _slices(handle: Any) -> list[Facts] | None:
    """None unless the card is in MIG mode."""
    if not (ask("DeviceGetMigMode", handle) or [0])[0]:
        return None
    slots = range(ask("DeviceGetMaxMigDeviceCount", handle) or 0)
    parts = (ask("DeviceGetMigDeviceHandleByIndex", handle, slot) for slot in slots)
    return [_identity(part) for part in parts if part is not None]


def _facts(handle: Any) -> Facts:
    cuda = ask("SystemGetCudaDriverVersion")
    capability = ask("DeviceGetCudaComputeCapability", handle)
    mode = ask("DeviceGetComputeMode", handle)
    virtualization = ask("DeviceGetVirtualizationMode", handle)
    return _identity(handle) | {
        "bus_id": bus_id(ask("DeviceGetPciInfo", handle)),
        "driver": ask("SystemGetDriverVersion"),
        "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        "capability": ".".join(map(str, capability)) if capability else None,
        "sm_max_mhz": ask("DeviceGetMaxClockInfo", handle, pynvml.NVML_CLOCK_SM),
        "memory_max_mhz": ask("DeviceGetMaxClockInfo", handle, pynvml.NVML_CLOCK_MEM),
        "power_limit_w": watts(ask("DeviceGetEnforcedPowerLimit", handle)),
        "requested_power_limit_w": watts(ask("DeviceGetPowerManagementLimit", handle)),
        "default_power_limit_w": watts(ask("DeviceGetPowerManagementDefaultLimit", handle)),
        "exclusive": None if mode is None else mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        "in_guest": None if virtualization is None else virtualization in _IN_A_GUEST,
        "pcie": {
            "current": link_of(handle),
            "max": link_of(handle, "Max"),
            "card_gen": ask("DeviceGetGpuMaxPcieLinkGeneration", handle) or None,
        },
    }


def read(with_state: bool) -> Facts:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return {"refusal": _refusal(error)}
    cards: list[Facts] = []
    handles = {}
    for index in range(count):
        handle, refusal = _open(index)
        if refusal and refusal["error"] == pynvml.NVML_ERROR_NO_PERMISSION:
            continue  # It is another job's GPU.
        facts = {} if handle is None else _facts(handle)
        slices = None if refusal else _slices(handle)
        cards.append({"facts": {"index": index, **facts}, "refusal": refusal, "slices": slices})
        if with_state and not refusal:
            handles[len(cards) - 1] = handle
    for at, (state, fatal) in zip(handles, read_states(list(handles.values())), strict=True):
        cards[at] |= {"state": state, "refusal": fatal and _refusal(fatal)}
    return {"cards": cards}


if __name__ == "__main__":
    print(json.dumps(read("--state" in sys.argv)))
