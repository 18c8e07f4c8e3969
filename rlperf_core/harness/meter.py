"""Turns prepared workloads into a benchmark's figures, inside the child process."""

import math
import time
from collections.abc import Callable
from statistics import median

from rlperf_core.hardware.gpu import nvml_handle, read_link
from rlperf_core.hardware.load import LoadWatch
from rlperf_core.harness.benchmark import Benchmark, Context, Preparation, require
from rlperf_core.harness.sampling import Sampler, Sampling, Workload, interval
from rlperf_core.records.hardware import Link
from rlperf_core.records.results import BenchmarkResult, Curve, Measurement

# For the points of a sweep, which only show a curve's shape.
PROBE = Sampling(warmup_seconds=0.1, block_seconds=0.08, min_seconds=0.4, max_seconds=0.4)


class Meter:
    def __init__(
        self,
        benchmark: Benchmark,
        context: Context,
        began: float | None = None,
        save: Callable[[BenchmarkResult], object] = lambda result: None,
    ) -> None:
        self.context = context
        self.result = BenchmarkResult(name=benchmark.name, status="ok")
        self._benchmark, self._save = benchmark, save
        self._began = time.monotonic() if began is None else began

    def measure(self, case: str, preparation: Preparation, judged: bool = True) -> Measurement:
        """Sample a workload, check its work, and keep the result under `case`."""
        with preparation as prepared:
            sampler = Sampler(prepared, self._benchmark.sampling(self.context.sampling))
            warmups = sampler.warm_up()
            watch = LoadWatch(self.context.hardware.cpu.allowed)
            start = time.monotonic() - self._began
            samples, stopped = sampler.sample()
            end = time.monotonic() - self._began
            conditions = watch.finish()
            if isinstance(prepared, Workload) and prepared.loads_link:
                conditions.link = self._link_under_load(prepared)
            rates = [sample.rate for sample in samples]
            require(all(map(math.isfinite, rates)) and median(rates) > 0, "no work was done")
            prepared.check()
            extras = prepared.extras()
        low, high = interval(rates) if len(rates) > 1 else (None, None)
        figure = Measurement(
            value=median(rates),
            unit=self._benchmark.unit,
            judged=judged and self._benchmark.judged,
            lower_is_better=self._benchmark.lower_is_better,
            low=low,
            high=high,
            stopped=stopped,
            samples=samples,
            warmups=warmups,
            window=(round(start, 3), round(end, 3)),
            settings=prepared.settings,
            conditions=conditions,
        )
        self.add(case, figure)
        for suffix, extra in extras.items():
            self.add(f"{case}.{suffix}".lstrip("."), extra)
        return figure

    def probe(self, preparation: Preparation) -> float:
        """A quick rate for comparing settings. It is not kept."""
        with preparation as prepared:
            sampler = Sampler(prepared, PROBE)
            sampler.warm_up()
            return median(sample.rate for sample in sampler.sample()[0])

    def add(self, suffix: str, item: Measurement | Curve) -> None:
        name = f"{self._benchmark.name}.{suffix}".rstrip(".")
        if isinstance(item, Curve):
            self.result.curves[name] = item
        else:
            self.result.measurements[name] = item
        self._save(self.result)

    def _link_under_load(self, workload: Workload) -> Link | None:
        """The link's best state between further copies, outside the timed samples."""
        if self._benchmark.gpu is None:
            return None
        links: list[Link | None] = []
        with nvml_handle(self._benchmark.gpu) as handle:

            def copy_and_look() -> None:
                workload.step()
                links.append(read_link(handle))

            if handle is not None:
                workload.timer(copy_and_look, 3)
        return max(filter(None, links), key=lambda link: link.limit, default=None)
