"""nvbandwidth's text and JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rlperf_core.benchmarks.lowlevel.transfer import Transfer
from rlperf_core.store.importers.found import Found, slug

_DEVICE = re.compile(
    r"^(?:Device )?(\d+): ([^(\n]+?)\s*(?:\([\da-fA-F:.]+\)(?:: \((.*)\))?)?$", re.M
)
# Copy-engine copies from pinned memory are the method that our own benchmark follows.
_OURS = {
    "host_to_device_memcpy_ce": Transfer(name="h2d"),
    "device_to_host_memcpy_ce": Transfer(name="d2h", direction="d2h"),
}

Matrix = list[list[Any]]


def parse(text: str) -> list[Found]:
    found = Found("nvbandwidth")
    # Warnings, with braces of their own, may stand before and after the JSON.
    if start := re.search(r'\{\s*"nvbandwidth"\s*:', text):
        report = json.JSONDecoder().raw_decode(text, start.start())[0]["nvbandwidth"]
        found.driver = report.get("Driver Version")
        devices = "\n".join(report.get("GPU Device list", []))
        cases = [
            (case["name"], case.get("bandwidth_matrix", [])) for case in report.get("testcases", [])
        ]
        found.failures = {
            slug(c["name"]): c["status"]
            for c in report.get("testcases", [])
            if c.get("status") not in (None, "Passed", "Waived")
        }
    elif re.search(r"^Running \w+\.\s*\n(memcpy|memory latency)", text, re.M):
        driver = re.search(r"^Driver Version: (\S+)", text, re.M)
        found.driver, devices, cases = driver[1] if driver else None, text, list(_text_cases(text))
    else:
        return []
    for index, name, host in _DEVICE.findall(devices):
        found.gpus[int(index)], found.machine = name, host or None
    for name, matrix in cases:
        _add(found, name, matrix)
    return [found]


def _text_cases(text: str) -> Iterator[tuple[str, Matrix]]:
    for name, body in re.findall(r"^Running (\w+)\.\s*\n.*\n((?:[ \t]*\d.*(?:\n|$))+)", text, re.M):
        header, *rows = (line.split() for line in body.splitlines())
        if not rows or any(len(row) != len(header) + 1 for row in rows):
            raise ValueError(f"the table of {name} is cut short")
        yield name, [row[1:] for row in rows]


def _add(found: Found, case: str, matrix: Matrix) -> None:
    latency = "latency" in case
    for row, cells in enumerate(matrix):
        for gpu, cell in enumerate(cells):
            if (ours := _OURS.get(case)) and row == 0:
                name = f"gpu{gpu}.{ours.direction}.pinned"
                found.keys[name] = ours.key()
            else:
                name = f"gpu{gpu}.nvbandwidth.{slug(case)}" + (
                    f".row{row}" if len(matrix) > 1 else ""
                )
            found.add(name, cell, "ns" if latency else "GB/s", lower_is_better=latency)
