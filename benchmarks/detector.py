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

from rlperf_core.analysis.detector import assess, within_run_noise
from rlperf_core.analysis.thresholds import Thresholds

Window = list[float]
LENGTH, QUIET = 31, 0.03
SHAPES = ("normal", "skewed", "two-level", "outliers", "wandering")


def scaled_mad(values: Window) -> float:
    centre = median(values)
    return 1.4826 * median(abs(value - centre) for value in values)


def ours(window: Window) -> bool:
    return assess(window[:-1], window[-1], Thresholds()).verdict in ("warn", "fail")


RULES: dict[str, Callable[[Window], bool]] = {
    "5% below the mean (SuperBench)": lambda w: w[-1] < 0.95 * fmean(w[:-1]),
    "z below -5 (Conbench)": lambda w: w[-1] < fmean(w[:-1]) - 5 * stdev(w[:-1]),
    "5% and 3.5 MADs below the median": lambda w: (
        median(w[:-1]) - w[-1] > max(0.05 * median(w[:-1]), 3.5 * scaled_mad(w[:-1]))
    ),
    "rlperf": ours,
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
        for index in rng.sample(range(LENGTH - 3), 2):
            draws[index] += rng.choice((-1, 1)) * rng.uniform(0.2, 0.7) / size
    elif shape == "wandering":
        for index in range(1, LENGTH):
            draws[index] = 0.5 * draws[index - 1] + math.sqrt(0.75) * draws[index]
    return [math.exp(size * draw) for draw in draws]


def noise_of(window: Window) -> float:
    return scaled_mad(window[:-1]) / median(window[:-1])


def first_alarm(rule: Callable[[Window], bool], window: Window, losses: list[float]) -> int | None:
    """Put `losses` into the last runs, and judge those one by one. Returns which raised it."""
    start = LENGTH - len(losses)
    hurt = window[:start] + [v * (1 - loss) for v, loss in zip(window[start:], losses, strict=True)]
    return next((n for n in range(len(losses)) if rule(hurt[: start + n + 1])), None)


def score(rule: Callable[[Window], bool], windows: list[Window]) -> list[str]:
    quiet = [window for window in windows if noise_of(window) < QUIET]
    cases = ([0.1], [0.05] * 3, [percent / 100 for percent in range(1, 12)])
    found = [fmean(first_alarm(rule, w, losses) is not None for w in quiet) for losses in cases]
    return [f"{fmean(map(rule, windows)):.2%}", *(f"{share:.1%}" for share in found)]


def per_run(windows: list[Window], rng: random.Random, runs: int = 1000) -> str:
    """Runs of 100 independent metrics: how many raise any alarm, and how a real loss fares."""
    clean = [assess(window[:-1], window[-1], Thresholds()) for window in windows]
    quiet = [window for window in windows if noise_of(window) < QUIET]
    unchecked = checked = found = 0
    for _ in range(runs):
        run = {str(n): each for n, each in enumerate(rng.sample(clean, 100))}
        alarms = {name for name, each in run.items() if each.verdict in ("warn", "fail")}
        unchecked += bool(alarms)
        checked += bool(alarms - within_run_noise(run))
        window = rng.choice(quiet)
        run["0"] = assess(window[:-1], window[-1] * 0.9, Thresholds())
        found += run["0"].verdict == "warn" and "0" not in within_run_noise(run)
    return (
        f"Runs of 100 metrics with any false alarm: {checked / runs:.1%} ({unchecked / runs:.1%} "
        f"without the per-run control). A lone 10% loss among them is found in {found / runs:.1%}."
    )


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
            table.add_row(f"  rlperf, {label}", *score(ours, part))
        console.print(table, per_run(windows, rng))


if __name__ == "__main__":
    main()
