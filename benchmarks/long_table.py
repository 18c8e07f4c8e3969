"""The time of a whole `rlperf check` on a table of 5,000 rows and 30 metrics.

    python benchmarks/long_table.py [SHAPE...]

The rows are runs, so every column is judged. Each shape of history gets a table of its own.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from rlperf_core.processes import python_module

ROWS, COLUMNS, TRIES = 5000, 30, 3

# Each gives a row's level, from its number and the level before it.
SHAPES: dict[str, Callable[[random.Random, int, float], float]] = {
    "flat": lambda rng, row, last: 100,
    "wandering": lambda rng, row, last: last * rng.lognormvariate(0, 0.01),
    "falling": lambda rng, row, last: 100 * 0.2 ** (row / ROWS),
    "noisy": lambda rng, row, last: 100 * rng.lognormvariate(0, 0.5),
    "around-zero": lambda rng, row, last: rng.gauss(0, 0.01),
    "spiky": lambda rng, row, last: 30 if rng.random() < 0.05 else 100,
    "two-levels": lambda rng, row, last: 40 if rng.random() < 0.35 else 100,
    "spells": lambda rng, row, last: 140 - last if rng.random() < 0.1 else last,
    "broken": lambda rng, row, last: 30 if row > ROWS - 50 else 100,
}


def write(file: Path, shape: str) -> None:
    rng, levels = random.Random(0), [100.0] * COLUMNS
    with file.open("w") as table:
        print("run", *(f"part{n}_throughput" for n in range(COLUMNS)), sep=",", file=table)
        for row in range(ROWS):
            levels = [SHAPES[shape](rng, row, level) for level in levels]
            values = (f"{level * rng.lognormvariate(0, 0.02):.6g}" for level in levels)
            print(row, *values, sep=",", file=table)


def timed(file: Path) -> tuple[float, float, str]:
    """Return the seconds by the clock, the seconds of CPU, and the verdict."""
    start, cpu = time.perf_counter(), sum(os.times()[2:4])
    command = python_module("rlperf_core", "check", str(file))
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    verdicts = (line for line in done.stdout.splitlines() if "lost ground" in line)
    verdict = next(verdicts, done.stderr).partition(".")[0]
    return time.perf_counter() - start, sum(os.times()[2:4]) - cpu, verdict


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for shape in sys.argv[1:] or SHAPES:
            write(file := Path(folder) / "table.csv", shape)
            seconds, cpu, verdicts = zip(*(timed(file) for _ in range(TRIES)), strict=True)
            cost = f"{median(seconds):.1f} s, and {median(cpu):.1f} s of CPU"
            print(f"{shape:<12} {cost}  {verdicts[0]}", flush=True)


if __name__ == "__main__":
    main()
