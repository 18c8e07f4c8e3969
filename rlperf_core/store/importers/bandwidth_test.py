"""The output of bandwidthTest from the CUDA samples, as a table or with --csv."""

import re
from collections import defaultdict
from collections.abc import Iterator

from rlperf_core.records.results import Curve, Point
from rlperf_core.store.importers.found import Found

_CSV = re.compile(
    r"bandwidthTest-(H2D|D2H|D2D)(?:-(\w+))?, Bandwidth = ([\d.]+) ([MG])B/s, .*Size = (\d+) bytes"
)
_TABLE = re.compile(
    r"(Host|Device) to (Host|Device) Bandwidth.*\n\s*(\w+) Memory "
    r"Transfers\s*\n.*\(([MG])B/s\)\s*\n((?:[ \t]*\d+[ \t]+[\d.]+[ \t]*\n?)+)"
)
# Releases that print MB/s mean 2²⁰ bytes; those that print GB/s mean 10⁹.
_TO_GB = {"M": 2**20 / 1e9, "G": 1.0}


def _readings(text: str) -> Iterator[tuple[str, str, int, float]]:
    for direction, memory, rate, prefix, size in _CSV.findall(text):
        yield direction.lower(), memory, int(size), float(rate) * _TO_GB[prefix]
    for source, target, memory, prefix, rows in _TABLE.findall(text):
        for size, rate in (row.split() for row in rows.splitlines()):
            yield (
                f"{source[0]}2{target[0]}".lower(),
                memory,
                int(size),
                float(rate) * _TO_GB[prefix],
            )


def parse(text: str) -> list[Found]:
    sweeps: defaultdict[str, list[Point]] = defaultdict(list)
    devices = re.findall(r"^\s*Device \d+: (.+?)\s*$", text, re.M)
    for direction, memory, size, rate in _readings(text):
        kind = "pinned" if memory.lower() == "pinned" else "pageable"
        sweeps["gpu0.memory" if direction == "d2d" else f"gpu0.{direction}.{kind}"].append(
            Point(x=size, y=rate)
        )
    if not sweeps:
        return []
    if len(set(re.findall(r"^\s*Device (\d+):", text, re.M))) > 1:
        raise ValueError("it sums several GPUs; run bandwidthTest with --device=N for each")
    found = Found("bandwidthTest", gpus={0: devices[0] if devices else None})
    for name, points in sweeps.items():
        # The largest transfer, not the luckiest: it is nearest to a sustained rate.
        found.add(name, max(points, key=lambda point: point.x).y, "GB/s")
        if len(points) > 1:
            found.curves[f"{name}.sweep"] = Curve(x="bytes", unit="GB/s", points=points)
    return [found]
