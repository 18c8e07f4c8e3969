"""Turns prepared workloads into a benchmark's figures, inside the child process."""

import math
import time
from collections.abc import Callable, Mapping
from statistics import median

from rlperf_core.hardware.load import LoadWatch
from rlperf_core.hardware.nvml import link_of, nvml_handle
from rlperf_core.harness.benchmark import Benchmark, Context, Preparation, require
from rlperf_core.harness.sampling import Sampler, Sampling, Workload, interval
from rlperf_core.records.hardware import Link
from rlperf_core.records.results import GPU, PART, BenchmarkResult, Curve, Measurement

# For the points of a sweep, which only show a curve's shape.
PROBE = Sampling(warmup_seconds=0.1, block_seconds=0.08, min_seconds=0.4, max_seconds=0.4)


class Meter:
    def __init__(
        self,
        benchmark: Benchmark,
        context: Context,
        began: float | None = None,
        save: Callable[[BenchmarkResult], object] = lambda result: None,
        announce: Callable[[], object] = lambda: None,
    ) -> None:
        self.context = context
        self.result = BenchmarkResult(name=benchmark.name, status="ok")
        self._benchmark, self._save, self._announce = benchmark, save, announce
        self._began = time.monotonic() if began is None else began

    def measure(self, case: str, preparation: Preparation, judged: bool = True) -> Measurement:
        """Sample a workload, check its work, and keep the result under `case`."""
        with preparation as prepared:
            sampler = Sampler(prepared, self._benchmark.sampling(self.context.sampling))
            watch = LoadWatch(self.context.hardware.cpu.allowed)
            warmups = sampler.warm_up()
            watch.begin()
            start = self.begin_window()
            samples, stopped = sampler.sample()
            end = self.now()
            conditions = watch.finish()
            if isinstance(prepared, Workload) and prepared.loads_link:
                conditions.link = self._link_under_load(prepared)
            # Rounding gives a figure that was read, and not timed, back as it was.
            rates = [float(f"{sample.rate:.12g}") for sample in samples]
            has_worked = prepared.is_score or median(rates) > 0
            useful = prepared.useful() if isinstance(prepared, Workload) else 1
            prepared.check()
            require(all(map(math.isfinite, rates)) and has_worked, "no work was done")
            extras = prepared.extras()
        low, high = interval(rates) if len(rates) > 1 else (None, None)
        figure = Measurement(
            value=median(rates),
            unit=self._benchmark.unit,
            labels=self._benchmark.figure_labels(case),
            judged=judged and self._benchmark.judged,
            lower_is_better=self._benchmark.lower_is_better,
            low=low,
            high=high,
            stopped=stopped,
            samples=samples,
            warmups=warmups,
            window=(start, end),
            settings=prepared.settings,
            conditions=conditions,
            formerly=median(rates) / useful if useful < 1 else None,
        )
        self.add(case, figure)
        for suffix, extra in extras.items():
            self.add(f"{case}.{suffix}".lstrip("."), extra)
        return figure

    def state(self, **facts: object) -> None:
        """Say what the workload is made of: `made_of`, `contents` or `profile`."""
        self.result = self.result.model_copy(update=facts)
        self._save(self.result)

    def now(self) -> float:
        """On the clock of the telemetry."""
        return math.floor(1000 * (time.monotonic() - self._began)) / 1000

    def begin_window(self) -> float:
        """Have the GPU's state read from here on, and give the time."""
        start = self.now()
        self._announce()
        return start

    def probe(self, preparation: Preparation) -> float:
        """A quick rate for comparing settings. It is not kept."""
        with preparation as prepared:
            sampler = Sampler(prepared, PROBE)
            sampler.warm_up()
            return median(sample.rate for sample in sampler.sample()[0])

    def add(self, suffix: str, item: Measurement | Curve) -> None:
        self.add_all({suffix: item})

    def add_all(self, items: Mapping[str, Measurement | Curve]) -> None:
        """They are saved together, so an interruption keeps all of them or none."""
        for suffix, item in items.items():
            name = f"{self._benchmark.name}.{suffix}".rstrip(".")
            if isinstance(item, Curve):
                self.result.curves[name] = item
            else:
                self._describe(item, suffix)
                self.result.measurements[name] = item
        self._save(self.result)

    def _describe(self, figure: Measurement, suffix: str) -> None:
        """Whatever the figure does not say of itself, its benchmark does."""
        if not (figure.family or figure.labels or figure.judged or figure.stopped):
            figure.labels = {PART: suffix}
        figure.family = figure.family or self._benchmark.family_name()
        if self._benchmark.gpu is not None:
            figure.labels = {GPU: self._benchmark.gpu, **figure.labels}

    def _link_under_load(self, workload: Workload) -> Link | None:
        """The link's best state between further copies, outside the timed samples."""
        if self._benchmark.gpu is None:
            return None
        links: list[Link] = []
        with nvml_handle(self._benchmark.gpu) as handle:

            def copy_and_look() -> None:
                workload.step()
                if link := link_of(handle):
                    links.append(Link.model_validate(link))

            if handle is not None:
                workload.timer(copy_and_look, 3)
        return max(links, key=lambda link: link.limit, default=None)
