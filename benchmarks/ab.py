"""How often `rlperf ab` is right about one-second commands, beside hyperfine.

    python benchmarks/ab.py [--trials 20] [--log FILE]

It takes up to 95 minutes. With --log, finished trials are kept, and a later call adds the rest.
"""

import argparse
import json
import math
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table

CASES = {"itself": 1.0, "10% more work": 1.1}


def command(steps: float) -> str:
    # -S and a loop at the top level, so that start-up is a hundredth of the time.
    return shlex.join([sys.executable, "-S", "-c", f"for n in range({round(steps)}): n * n"])


def steps_in_a_second(trial: int = 5_000_000) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        subprocess.run(command(trial), shell=True, check=True)
        return time.perf_counter() - start

    return trial / median(seconds() for _ in range(5))


def ours(a: str, b: str, folder: Path) -> dict[str, Any]:
    rlperf = [sys.executable, "-P", "-m", "rlperf_core", "ab", a, b, "--no-publish"]
    done = subprocess.run(
        [*rlperf, f"--home={folder}", "--json=-"], capture_output=True, check=False
    )
    return dict(json.loads(done.stdout))


def hyperfine(a: str, b: str, folder: Path) -> dict[str, Any]:
    """With its defaults. It gives no verdict, so "1.10 ± 0.04 times faster" is read as one."""
    file = folder / "hyperfine.json"
    subprocess.run(["hyperfine", "--export-json", file, a, b], capture_output=True, check=True)
    first, second = json.loads(file.read_text())["results"]
    ratio = first["mean"] / second["mean"]
    spread = ratio * math.hypot(*(each["stddev"] / each["mean"] for each in (first, second)))
    verdict = "inconclusive" if abs(ratio - 1) <= spread else "faster" if ratio > 1 else "slower"
    seconds = sum(first["times"]) + sum(second["times"])
    return {"ratio": ratio, "verdict": verdict, "seconds": seconds}


def table(trials: list[dict[str, Any]]) -> Table:
    answers = ("faster", "slower", "same", "inconclusive")
    found = Table("B is", "tool", *answers, "ratios", "median time")
    for case in CASES:
        for tool in ("rlperf", "hyperfine"):
            if results := [t[tool] for t in trials if t["case"] == case and tool in t]:
                verdicts = Counter(result["verdict"] for result in results)
                ratios = [result["ratio"] for result in results]
                found.add_row(
                    case,
                    tool,
                    *(str(verdicts[answer]) for answer in answers),
                    f"{min(ratios):.3f} to {max(ratios):.3f}",
                    f"{median(result['seconds'] for result in results):.0f} s",
                )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=20, help="of each case")
    parser.add_argument("--log", type=Path)
    options = parser.parse_args()
    tools = {"rlperf": ours} | ({"hyperfine": hyperfine} if shutil.which("hyperfine") else {})
    with tempfile.TemporaryDirectory() as folder:
        (log := options.log or Path(folder, "log")).touch()
        trials = [json.loads(line) for line in log.read_text().splitlines()]
        steps = trials[0]["steps"] if trials else steps_in_a_second()
        for case in ([*CASES] * options.trials)[len(trials) :]:
            a, b = command(steps), command(steps * CASES[case])
            results = {name: tool(a, b, Path(folder)) for name, tool in tools.items()}
            trials.append({"case": case, "steps": steps, **results})
            log.write_text("".join(f"{json.dumps(trial)}\n" for trial in trials))
            said = (f"{name} {r['ratio']:.3f} {r['verdict']}" for name, r in results.items())
            print(f"{case}: {', '.join(said)}", flush=True)
    Console(width=110).print(table(trials))


if __name__ == "__main__":
    main()
