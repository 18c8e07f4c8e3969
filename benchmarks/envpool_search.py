"""The search for EnvPool's settings, beside an exhaustive grid and the rule of thumb.

    python benchmarks/envpool_search.py

Probes only nominate. The nominees then take turns in short blocks, so that a change in the
machine's own speed hits them alike.
"""

import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import median

from rlperf_core.benchmarks.catalogue import catalogue
from rlperf_core.benchmarks.envs.engine import Setting
from rlperf_core.benchmarks.envs.pool import Async
from rlperf_core.hardware.discovery import discover
from rlperf_core.harness.benchmark import Context
from rlperf_core.harness.meter import Meter
from rlperf_core.harness.sampling import wall_timer

NAME, ROUNDS, FINALISTS = "atari.envpool_async", 20, 3


def main() -> None:
    context = Context(hardware=discover(Path()), scratch=Path(), environments=Path())
    [benchmark] = [b for b in catalogue(context.hardware, "standard") if b.name == NAME]
    assert isinstance(benchmark, Async)
    cpus = context.hardware.cpu.usable
    meter = Meter(benchmark, context)

    start = time.monotonic()
    benchmark.measure(meter)
    search_seconds = time.monotonic() - start
    chosen = Setting(**meter.result.measurements[f"{NAME}.best"].settings)

    workers = sorted({max(1, cpus // 2), cpus, cpus + max(1, cpus // 2), 2 * cpus})
    grid = [
        Setting(w, cpus * size * ratio, cpus * size)
        for w, size, ratio in product(workers, (1, 2, 4, 8), (2, 3, 4))
    ]
    start = time.monotonic()
    rates = {setting: meter.probe(benchmark.open(setting, context)) for setting in grid}
    grid_seconds = time.monotonic() - start

    finalists = sorted(rates, key=rates.__getitem__)[-FINALISTS:]
    thumb = benchmark.rule_of_thumb(cpus)
    with ExitStack() as stack:
        jobs = {
            s: stack.enter_context(benchmark.asynchronous(s)) for s in {chosen, thumb, *finalists}
        }
        turns: dict[Setting, list[float]] = {setting: [] for setting in jobs}
        for _, (setting, job) in product(range(ROUNDS), jobs.items()):
            wall_timer(job.step, setting.envs // setting.batch)  # What finished during the pause.
            steps = 500 * cpus // setting.batch
            turns[setting].append(steps * job.work / wall_timer(job.step, steps))

    def against(other: Setting) -> float:
        return median(a / b for a, b in zip(turns[chosen], turns[other], strict=True))

    best = min(finalists, key=against)
    print(f"search: {chosen} in {search_seconds:.0f} s, both of its measurements included")
    print(f"grid:   {best} of {len(grid)} settings in {grid_seconds:.0f} s")
    print(
        f"The choice has {against(best):.1%} of the grid's best rate, in "
        f"{search_seconds / grid_seconds:.0%} of its time, and {against(thumb):.1%} of the "
        "rule of thumb's rate."
    )


if __name__ == "__main__":
    main()
