"""How often the regression detector cries wolf, and how much it finds, beside other rules.

    python benchmarks/detector.py [--series FOLDER] [--seed N]

FOLDER holds real histories as `index,value,label` CSV files; label 1 marks a change. They are
read as rates, and again inverted, which turns their upward spikes into dips.
docs/figures.md has the method and the current results.
"""

import argparse
import csv
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean, median, stdev

from rich.console import Console
from rich.table import Table

from rlperf_core.analysis.confirmation import has_recovered
from rlperf_core.analysis.detector import Assessment, assess, within_run_noise
from rlperf_core.analysis.thresholds import Thresholds

# A window has one value more than the runs that are judged: a run's second measurement is stood in
# for by the value that follows it.
Window = list[float]
Rule = Callable[[Window, float], bool]  # The runs so far, and the last one's second measurement.
RUNS, QUIET = 31, 0.03
LENGTH = RUNS + 1
SHAPES = ("normal", "skewed", "two-level", "outliers", "wandering")


def scaled_mad(values: Window) -> float:
    centre = median(values)
    return 1.4826 * median(abs(value - centre) for value in values)


def judged(runs: Window) -> Assessment:
    return assess(runs[:-1], runs[-1], Thresholds())


def is_alarm(found: Assessment) -> bool:
    return found.verdict in ("warn", "fail")


def stands(runs: Window, again: float) -> bool:
    found = judged(runs)
    if (found.verdict, found.rule) != ("warn", "step"):
        return is_alarm(found)
    recovered = has_recovered(found.baseline or 0, runs[-1], again)
    return not recovered or is_alarm(judged([*runs[:-1], again]))


RULES: dict[str, Rule] = {
    "5% below the mean (SuperBench)": lambda w, _: w[-1] < 0.95 * fmean(w[:-1]),
    "z below -5 (Conbench)": lambda w, _: w[-1] < fmean(w[:-1]) - 5 * stdev(w[:-1]),
    "5% and 3.5 MADs below the median": lambda w, _: (
        median(w[:-1]) - w[-1] > max(0.05 * median(w[:-1]), 3.5 * scaled_mad(w[:-1]))
    ),
    "rlperf, on one value": lambda w, _: is_alarm(judged(w)),
    "rlperf, measuring again": stands,
}


def real_windows(folder: Path, power: int) -> Iterator[Window]:
    for file in sorted(folder.glob("*.csv")):
        rows = list(csv.DictReader(file.read_text().splitlines()))
        for start in range(len(rows) - LENGTH + 1):
            window = rows[start : start + LENGTH]
            if not any(row["label"] == "1" for row in window):
                yield [float(row["value"]) ** power for row in window]


def simulated_window(rng: random.Random, shape: str) -> Window:
    """Noise of a size between 0.3% and 30%, spread evenly on a log scale."""
    size = 0.003 * 100 ** rng.random()
    draws = [rng.gauss(0, 1) for _ in range(LENGTH)]
    if shape == "skewed":
        draws = [0.5 * draw - rng.expovariate(1) for draw in draws]
    elif shape == "two-level":
        share = rng.uniform(0.15, 0.5)
        draws = [0.4 * draw - 2 * (rng.random() < share) for draw in draws]
    elif shape == "outliers":  # In the history only: in the last run, one would be a real loss.
        for index in rng.sample(range(RUNS - 3), 2):
            draws[index] += rng.choice((-1, 1)) * rng.uniform(0.2, 0.7) / size
    elif shape == "wandering":
        for index in range(1, LENGTH):
            draws[index] = 0.5 * draws[index - 1] + math.sqrt(0.75) * draws[index]
    return [math.exp(size * draw) for draw in draws]


def noise_of(window: Window) -> float:
    return scaled_mad(window[: RUNS - 1]) / median(window[: RUNS - 1])


def alarms(rule: Rule, window: Window, losses: list[float]) -> bool:
    """Put `losses` into the last runs, and judge those one by one."""
    runs = window[: RUNS - len(losses)]
    for at, loss in enumerate(losses, len(runs)):
        runs.append(window[at] * (1 - loss))
        if rule(runs, window[at + 1] * (1 - loss)):
            return True
    return False


def score(rule: Rule, windows: list[Window]) -> list[str]:
    quiet = [window for window in windows if noise_of(window) < QUIET]
    cases = ([0.1], [0.05] * 3, [percent / 100 for percent in range(1, 12)])
    found = [fmean(alarms(rule, window, losses) for window in quiet) for losses in cases]
    false = fmean(alarms(rule, window, [0]) for window in windows)
    return [f"{false:.2%}", *(f"{share:.1%}" for share in found)]


def per_run(windows: list[Window], rng: random.Random, runs: int = 1000) -> Table:
    """Runs of 100 independent metrics: how many raise any alarm, and how a real loss fares."""

    def outcome(window: Window, loss: float) -> tuple[Assessment, bool]:
        last = window[RUNS - 1] * (1 - loss)
        return judged([*window[: RUNS - 1], last]), alarms(stands, window, [loss])

    def after_each_check(run: list[tuple[Assessment, bool]]) -> list[set[int]]:
        raised = {n for n, (found, _) in enumerate(run) if is_alarm(found)}
        excused = within_run_noise({str(n): found for n, (found, _) in enumerate(run)})
        controlled = raised - set(map(int, excused))
        return [raised, controlled, {n for n in controlled if run[n][1]}]

    clean = [outcome(window, 0) for window in windows]
    quiet = [window for window in windows if noise_of(window) < QUIET]
    false, found = [], []
    for _ in range(runs):
        run = rng.sample(clean, 100)
        false.append([bool(left) for left in after_each_check(run)])
        run[0] = outcome(rng.choice(quiet), 0.1)
        found.append([0 in left for left in after_each_check(run)])
    table = Table("runs of 100 metrics", "each alone", "with the per-run control", "and again")
    for label, rows in (("any false alarm", false), ("a lone 10% loss is found", found)):
        table.add_row(label, *(f"{fmean(column):.1%}" for column in zip(*rows, strict=True)))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--series", type=Path)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--windows", type=int, default=6000, help="for each shape of noise")
    options = parser.parse_args()
    rng, console = random.Random(options.seed), Console(width=110)
    shapes = {s: [simulated_window(rng, s) for _ in range(options.windows)] for s in SHAPES}
    groups = {"simulated": [window for windows in shapes.values() for window in windows]}
    if options.series:
        groups["real"] = list(real_windows(options.series, power=1))
        groups["inverted real"] = list(real_windows(options.series, power=-1))
    for name, windows in groups.items():
        quiet = sum(noise_of(window) < QUIET for window in windows)
        columns = ("rule", "false alarms", "10% at once", "5% in 3 runs", "drift before 12%")
        table = Table(*columns, title=f"{len(windows):,} {name} windows, {quiet:,} under 3% noise")
        for label, rule in RULES.items():
            table.add_row(label, *score(rule, windows))
        parts = dict(shapes) if name == "simulated" else {}
        parts["noise of 2 to 3%"] = [w for w in windows if 0.02 <= noise_of(w) < QUIET]
        for label, part in parts.items():
            table.add_row(f"  {label}", *score(stands, part))
        console.print(table, per_run(windows, rng))


if __name__ == "__main__":
    main()
