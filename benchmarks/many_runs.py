"""How rlperf copes with 2,000 stored runs, a 2,000-row table and 1,000 machines.

    python benchmarks/many_runs.py

Everything is simulated, with 100 judged metrics of 20 samples each.
"""

import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich.console import Console

from rlperf_core.analysis.baseline import History
from rlperf_core.analysis.fleet import Member, mark_outliers
from rlperf_core.analysis.judge import Policy, judge
from rlperf_core.benchmarks.families import identify
from rlperf_core.home import Home
from rlperf_core.processes import python_module
from rlperf_core.records.results import BenchmarkResult, Measurement, Sample
from rlperf_core.records.run import Record, now
from rlperf_core.reports.fleet import fleet_report
from rlperf_core.reports.terminal import show
from rlperf_core.store.local import Records

RUNS, METRICS, MACHINES = 2000, 100, 1000


@contextmanager
def timed(label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{label:<32}{time.perf_counter() - start:.2f} s", flush=True)


def simulated(rng: random.Random, hours_ago: int) -> Record:
    when, samples = now() - timedelta(hours=hours_ago), [Sample(work=1, seconds=1)] * 20
    record = Record(machine="m", started=when, finished=when, verdict="pass")
    figures = {
        f"b.m{n}": Measurement(value=rng.gauss(100, 1), unit="GB/s", judged=True, samples=samples)
        for n in range(METRICS)
    }
    record.add(BenchmarkResult(name="b", status="ok", measurements=figures))
    return record


def main() -> None:
    rng, policy = random.Random(0), Policy(identify)
    with tempfile.TemporaryDirectory() as folder:
        records, members = Records(Home(Path(folder))), []
        for number in range(RUNS):
            records.save(record := simulated(rng, RUNS - number))
            members.append(Member.of(policy.figures(record), ""))
        latest = simulated(rng, 0)
        with timed("judging, with reading the home"):
            judge(latest, History(records.summaries(), "m"), policy)
        table = f"{folder}/runs.csv"
        for command in (
            "runs",
            "history b.m0",
            f"compare {record.id[:6]} latest",
            f"export {table}",
            f"check {table}",
        ):
            with timed(f"rlperf {command.split()[0]}"):
                arguments = python_module("rlperf_core", *command.split(), "--home", folder)
                subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
    with timed("fleet outliers and table"):
        mark_outliers(members[:MACHINES], policy)
        show(fleet_report(members[:MACHINES]), Console(quiet=True))


if __name__ == "__main__":
    main()
