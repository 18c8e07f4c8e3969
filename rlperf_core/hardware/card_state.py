"""A card's errors, links and slowdowns, as records.health.CardState has them. It loads no card."""

import time
from collections.abc import Sequence
from ctypes import byref
from typing import Any

import pynvml

from rlperf_core.hardware import nvml

State = dict[str, Any]

_GRAVE_SLOWDOWNS, _LOOKS, _BETWEEN_LOOKS = 0x08 | 0x40 | 0x80, 4, 0.1
# NvLinkErrorCounter's counters, and the fields that later drivers have in their place.
_COUNTERS = {"replays": (0,), "recoveries": (1,), "CRC errors": (2, 3)}
_FIELDS = {
    "replays": (161,),
    "recoveries": (162, 215),
    "CRC errors": (163,),
    "packet errors": (206, 207, 208, 209, 210, 211, 219, 221),  # NVLink 5.
}
_EFFECTIVE_ERROR_RATIO = 220


class _Card:
    """Remembers a refusal that says that the card is lost, whichever call gets it."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.refusal: pynvml.NVMLError | None = None

    def ask(self, query: str, *arguments: object) -> Any:
        return nvml.ask(f"DeviceGet{query}", self.handle, *arguments, on_fatal=self._note)

    def _note(self, error: pynvml.NVMLError) -> None:
        self.refusal = error

    def fields(self, wanted: Sequence[tuple[int, int]]) -> list[int]:
        return nvml.values_of(self.ask("FieldValues", wanted))


def _memory(card: _Card) -> State:
    _, rows, pending, failed = card.ask("RemappedRows") or (None,) * 4
    pages = [card.ask("RetiredPages", cause) for cause in (0, 1)]
    pending_repairs = card.ask("RepairStatus")
    sram = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    has_sram = card.ask("SramEccErrorStatus", byref(sram)) is not None
    return {
        "corrected": card.ask("TotalEccErrors", 0, pynvml.NVML_VOLATILE_ECC),
        "uncorrected": card.ask("TotalEccErrors", 1, pynvml.NVML_VOLATILE_ECC),
        "remapped_rows": rows,
        "remap_pending": pending and True,
        "remap_failed": failed and True,
        "retired_pages": None if None in pages else sum(map(len, pages)),
        "retirement_pending": card.ask("RetiredPagesPendingStatus") and True,
        "sram_threshold_exceeded": bool(sram.bThresholdExceeded) if has_sram else None,
        "unrepairable": card.ask("UnrepairableMemoryFlag_v1") and True,
        "repair_pending": pending_repairs and any(pending_repairs),
    }


def _recovery_action(card: _Card) -> int | None:
    if action := card.fields([(pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, 0)]):
        return action[0]
    # Older drivers have a flag for each of two actions.
    flags = {
        pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET: pynvml.NVML_FI_DEV_RESET_STATUS,
        pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET: pynvml.NVML_FI_DEV_DRAIN_AND_RESET_STATUS,
    }
    asked = [code * on for code, field in flags.items() for on in card.fields([(field, 0)])]
    return max(asked, default=None)


def _nvlinks(card: _Card) -> State:
    if not (states := nvml.nvlink_states(card.handle)):
        return {}
    up = [link for link, is_up in states.items() if is_up]
    errors = {}
    for name, fields in _FIELDS.items() if up else ():
        asked = ((link, counter) for link in states for counter in _COUNTERS.get(name, ()))
        counts = [n for pair in asked if (n := card.ask("NvLinkErrorCounter", *pair)) is not None]
        if counts := counts or card.fields([(field, link) for field in fields for link in states]):
            errors[name] = sum(counts)
    packed = card.fields([(_EFFECTIVE_ERROR_RATIO, link) for link in up]) if up else []
    far_end = card.ask("NvLinkRemoteDeviceType", up[0]) if up else None
    return {
        "nvlinks": len(states),
        "nvlinks_up": len(up),
        "nvlinks_to_switch": None if far_end is None else far_end == nvml.NVSWITCH,
        "nvlink_errors": errors,
        "nvlink_error_ratio": max(
            ((value >> 8 & 0xF) * 10.0 ** -(value & 0xFF) for value in packed), default=None
        ),
    }


def _fabric(card: _Card) -> State | None:
    for query, info in (
        ("GpuFabricInfoV", pynvml.c_nvmlGpuFabricInfo_v3_t()),  # Only this has the summary.
        ("GpuFabricInfoV", pynvml.c_nvmlGpuFabricInfoV_t()),
        ("GpuFabricInfo", pynvml.c_nvmlGpuFabricInfo_t()),
    ):
        if card.ask(query, byref(info)) is not None:
            health, summary = (getattr(info, part, 0) for part in ("healthMask", "healthSummary"))
            return {
                "state": info.state,
                "status": info.status,
                "health": health,
                "summary": summary,
            }
    return None


def _lasting_slowdowns(handles: Sequence[Any]) -> list[int | None]:
    """A sound card reports a hardware slowdown for a moment whenever it changes its clocks."""
    masks = [nvml.clock_reasons(handle) for handle in handles]
    for _ in range(_LOOKS):
        if doubted := [at for at, mask in enumerate(masks) if (mask or 0) & _GRAVE_SLOWDOWNS]:
            time.sleep(_BETWEEN_LOOKS)
            for at in doubted:
                masks[at] = (masks[at] or 0) & (nvml.clock_reasons(handles[at]) or 0)
    return masks


def read_states(handles: Sequence[Any]) -> list[tuple[State, pynvml.NVMLError | None]]:
    found = []
    for card, slowdowns in zip(map(_Card, handles), _lasting_slowdowns(handles), strict=True):
        millijoules = card.ask("TotalEnergyConsumption")
        state = {
            **_memory(card),
            **_nvlinks(card),
            "recovery_action": _recovery_action(card),
            "energy_j": millijoules and millijoules / 1000,
            "fabric": _fabric(card),
            "replays": card.ask("PcieReplayCounter"),
            "slowdowns": slowdowns,
            "temperature_c": card.ask("Temperature", pynvml.NVML_TEMPERATURE_GPU),
        }
        found.append((state, card.refusal))
    return found
