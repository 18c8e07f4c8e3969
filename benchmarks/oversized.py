"""The time and memory that rlperf spends on inputs past its limits.

    python benchmarks/oversized.py

Each command runs under a cap of 30 s of CPU and 4 GB of address space.
"""

import os
import subprocess
import tempfile
import time
import zipfile
from pathlib import Path

from rlperf_core.processes import python_module

DEEP = "[" * 100_000 + "]" * 100_000
TEXTS = {
    "check empty-columns.csv": "run,fps" + "," * 7500 + "\na,1" * 10_000,
    "check many-columns.csv": "a," * 100_000 + "b" + "\n1,1" * 10_000,
    "check short-rows.csv": ",".join(f"c{n}" for n in range(4000)) + "\n1,1" * 10_000,
    "check many-lines.csv": "fps" + "\n1" * 5_000_000,
    "check one-cell.csv": "run,fps\na," + "1" * 15_000_000,
    "check too-large.csv": "run,fps" + "\na,1" * 6_000_000,
    "import many-runs.csv": "run,fps" + "\na,1" * 100_000,
    "import deep.json": f'{{"format": 1, "id": "a", "x": {DEEP}}}',
    "list --config deep.toml": f"only = {DEEP}",
    "list --config dotted.toml": "a." * 400_000 + "b = 1",
}
BUNDLES = {"import one-member.zip": (1, 950), "import many-members.zip": (900, 1)}


def write(folder: Path) -> None:
    for line, text in TEXTS.items():
        (folder / line.split()[-1]).write_text(text)
    for line, (members, megabytes) in BUNDLES.items():
        with zipfile.ZipFile(folder / line.split()[-1], "w", zipfile.ZIP_DEFLATED) as bundle:
            for number in range(members):
                with bundle.open(f"run{number}/record.json", "w") as member:
                    member.writelines([b" " * 10**6] * megabytes)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        for line in (*TEXTS, *BUNDLES):
            capped = ["sh", "-c", 'ulimit -t 30; ulimit -v 4000000; "$@"; exit $?', "-"]
            command, start = capped + python_module("rlperf_core", *line.split()), time.monotonic()
            with tempfile.TemporaryFile("w+") as output:
                process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
                _, status, usage = os.wait4(process.pid, 0)
                process.returncode = os.waitstatus_to_exitcode(status)
                output.seek(0)
                said = output.read().strip().rpartition("\n")[2][:90]
            cost = f"{time.monotonic() - start:.1f} s {usage.ru_maxrss / 1e3:4.0f} MB"
            print(f"{line:<27}{cost}  exit {process.returncode}  {said}", flush=True)


if __name__ == "__main__":
    main()
