"""The time and memory of `rlperf health`, on this machine's cards or on simulated ones.

    scripts/simulate h100x8 python benchmarks/health.py

A simulated driver answers at once, so this measures rlperf's own share.
"""

import subprocess
import tempfile
import time
from contextlib import suppress
from statistics import median

import psutil

from rlperf_core.processes import python_module

TRIES = 10


def peak_mb(command: list[str]) -> float:
    """Of the command and its children together. Watching slows it, so it is not timed."""
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in family))
    return peak / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        command, seconds = python_module("rlperf_core", "health", "--home", home), []
        for _ in range(TRIES):
            start = time.perf_counter()
            output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
            seconds.append(time.perf_counter() - start)
        print(output.partition("\n")[0])
        print(
            f"{median(seconds):.2f} s in the median of {TRIES} tries, at most {max(seconds):.2f} s"
        )
        print(f"{max(peak_mb(command) for _ in range(TRIES)):.0f} MB at the peak")


if __name__ == "__main__":
    main()
