"""Xid events, the driver's own error reports: from the kernel's log, or as NVML announces them."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pynvml

from rlperf_core.hardware.nvml import ask
from rlperf_core.records.health import Xid

_LOOK_BACK_MINUTES, FALLEN_OFF, _MOST_EVENTS = 120, 79, 100
_ADDRESS = r"(?:(?P<domain>[0-9a-f]{4,8}):)?(?P<slot>[0-9a-f]{2}:[0-9a-f]{2})"
_RECORD = r"^\d+,\d+,(?P<microseconds>\d+),[^;]*;\s*NVRM: "
_EVENTS = [
    re.compile(_RECORD + text, re.IGNORECASE)
    for text in (
        rf"Xid \((?:PCI:)?{_ADDRESS}[^)]*\): (?P<code>\d+)",
        rf"(?:The NVIDIA )?GPU (?:at )?{_ADDRESS}.*fallen off the bus",
    )
]


def _kernel_log() -> list[str] | None:
    try:
        log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    text = bytearray()
    try:
        while True:
            try:
                if not (record := os.read(log, 8192)):
                    break
                text += record
            except BrokenPipeError:  # The kernel overwrote a record under us.
                continue
            except BlockingIOError:
                break
    except OSError:
        return None
    finally:
        os.close(log)
    return text.decode(errors="replace").splitlines()


def logged() -> dict[str, list[Xid]] | None:
    """The recent ones, by bus id. None where this process may not read the log."""
    if (lines := _kernel_log()) is None:
        return None
    found: dict[str, list[Xid]] = {}
    for match in filter(None, (event.match(line) for line in lines for event in _EVENTS)):
        minutes = max(0.0, time.monotonic() - int(match["microseconds"]) / 1e6) / 60
        if minutes <= _LOOK_BACK_MINUTES:
            bus_id = f"{int(match['domain'] or '0', 16):04x}:{match['slot'].lower()}.0"
            code = int(match.groupdict().get("code") or FALLEN_OFF)
            found.setdefault(bus_id, []).append(Xid(code=code, minutes_ago=round(minutes, 1)))
    return found


@contextmanager
def announced(handle: Any) -> Iterator[list[int]]:
    """When the block ends, the list has those that came during it. That needs no privilege."""
    codes: list[int] = []
    events = None if handle is None else ask("EventSetCreate")
    if events is not None:
        ask("DeviceRegisterEvents", handle, pynvml.nvmlEventTypeXidCriticalError, events)
    try:
        yield codes
    finally:
        if events is not None:
            while len(codes) < _MOST_EVENTS and (event := ask("EventSetWait_v2", events, 0)):
                codes.append(event.eventData)
            ask("EventSetFree", events)
