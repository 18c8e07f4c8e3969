"""The output of bandwidthTest from the CUDA samples, as a table or with --csv."""

import re
from collections import defaultdict
from collections.abc import Iterator

from rlperf_core.exchange.importers.found import Found, sections
from rlperf_core.exchange.importers.prefixes import without_prefixes
from rlperf_core.records.results import Curve, Point

_CSV = re.compile(
    r"bandwidthTest-(H2D|D2H|D2D)(?:-(\w+))?, Bandwidth = ([\d.]+) ([MG])B/s, .*Size = (\d+) bytes"
)
_TABLE = re.compile(
    r"(Host|Device) to (Host|Device) Bandwidth.*\n\s*(\w+) Memory "
    r"Transfers\s*\n.*\(([MG])B/s\)\s*\n((?:[ \t]*+\d++[ \t]++[\d.]++[ \t]*+\n?)+)"
)
# Releases that print MB/s mean 2²⁰ bytes; those that print GB/s mean 10⁹.
_TO_GB = {"M": 2**20 / 1e9, "G": 1.0}


def _readings(text: str) -> Iterator[tuple[str, str, int, float]]:
    for direction, memory, rate, prefix, size in _CSV.findall(text):
        yield direction.lower(), memory, int(size), float(rate) * _TO_GB[prefix]
    for source, target, memory, prefix, rows in _TABLE.findall(text):
        for size, rate in (row.split() for row in rows.strip().splitlines()):
            yield (
                f"{source[0]}2{target[0]}".lower(),
                memory,
                int(size),
                float(rate) * _TO_GB[prefix],
            )


def parse(text: str) -> list[Found]:
    if (
        "bandwidthTest-" not in text
        and "Bandwidth Test]" not in text
        and "Memory Transfers" not in text
    ):
        return []
    text = without_prefixes(text, r"\[CUDA Bandwidth Test\]")
    return [run for part in sections(text, r"^\[CUDA Bandwidth Test\]") for run in _runs(part)]


def _runs(text: str) -> Iterator[Found]:
    devices = dict(re.findall(r"^ *Device (\d{1,4}): (.*[^\s)])[ \t]*$", text, re.M))
    if len(devices) > 1:
        raise ValueError("it sums several GPUs; run bandwidthTest with --device=N for each")
    number, model = next(iter(devices.items()), ("0", None))
    runs: list[defaultdict[str, dict[int, float]]] = [defaultdict(dict)]
    for direction, memory, size, rate in _readings(text):
        kind = "pinned" if memory.lower() == "pinned" else "pageable"
        name = f"gpu{int(number)}." + ("memory" if direction == "d2d" else f"{direction}.{kind}")
        if size in runs[-1].get(name, ()):  # Without its banner, a repeat shows another run.
            runs.append(defaultdict(dict))
        runs[-1][name][size] = rate
    failure = re.search(r"^(Result = FAIL|CUDA error.*|cudaGetDeviceCount returned.*)", text, re.M)
    for sweeps in runs:
        found = Found("bandwidthTest", gpus={int(number): model})
        found.failures = {"bandwidth_test": failure[1]} if failure and sweeps is runs[-1] else {}
        for name, rates in sweeps.items():
            # The largest transfer, not the luckiest: it is nearest to a sustained rate.
            found.add(name, rates[max(rates)], "GB/s")
            if len(rates) > 1:
                points = [Point(x=size, y=rate) for size, rate in rates.items()]
                found.curves[f"{name}.sweep"] = Curve(x="bytes", unit="GB/s", points=points)
        yield found
