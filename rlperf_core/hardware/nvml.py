"""Asking NVML. Any answer may be missing on a healthy card."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pynvml

# An older driver lacks newer calls, and some drivers give names that are not text.
_NO_ANSWER = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, UnicodeDecodeError)


def ask(query: str, *arguments: object) -> Any:
    """NVML's answer to `nvml<query>`, or None where the card or the driver has none."""
    try:
        return getattr(pynvml, f"nvml{query}")(*arguments)
    except _NO_ANSWER:
        return None


def ask_first(queries: tuple[str, ...], *arguments: object) -> Any:
    """For a call that drivers of different ages know under different names."""
    answers = (ask(query, *arguments) for query in queries)
    return next((answer for answer in answers if answer is not None), None)


@contextmanager
def nvml_handle(index: int) -> Iterator[Any]:
    """A handle for `ask`, or None if NVML cannot give one."""
    ask("Init")
    try:
        yield ask("DeviceGetHandleByIndex", index)
    finally:
        ask("Shutdown")


def link_of(handle: Any, state: str = "Curr") -> dict[str, int] | None:
    gen = ask(f"DeviceGet{state}PcieLinkGeneration", handle)
    width = ask(f"DeviceGet{state}PcieLinkWidth", handle)
    return {"gen": gen, "width": width} if gen and width else None


def clock_reasons(handle: Any) -> int | None:
    names = ("DeviceGetCurrentClocksEventReasons", "DeviceGetCurrentClocksThrottleReasons")
    mask: int | None = ask_first(names, handle)
    return mask


def watts(milliwatts: int | None) -> float | None:
    return milliwatts / 1000 if milliwatts else None
