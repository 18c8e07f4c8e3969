"""One run in progress: its plan, its record, and making one attempt at a benchmark."""

import time
from collections.abc import Iterator
from typing import Protocol

from rlperf_core.analysis.baseline import History
from rlperf_core.analysis.confirmation import bandwidth_failures
from rlperf_core.analysis.judge import judge
from rlperf_core.benchmarks.selection import select
from rlperf_core.config.settings import Settings
from rlperf_core.errors import RlperfError
from rlperf_core.harness import supervisor
from rlperf_core.harness.benchmark import Benchmark, Context
from rlperf_core.home import Home
from rlperf_core.pipeline import budget
from rlperf_core.records.results import BenchmarkResult, Failure, Stage
from rlperf_core.records.run import Record
from rlperf_core.store.local import Records
from rlperf_core.store.tracking import Syncer

# Kept back from a budget for judging, reporting and publishing.
_CLOSING_SECONDS = 10


class Progress(Protocol):
    def note(self, text: str) -> None: ...

    def started(self, name: str, position: str) -> None: ...

    def finished(self, result: BenchmarkResult, again: bool) -> None: ...


class Run:
    # With slots, Prefect stores a placeholder for this parameter, not the user's settings.
    __slots__ = (
        "_began", "_history", "benchmarks", "context", "home", "mlflow", "problems", "progress",
        "record", "records", "settings",
    )  # fmt: skip

    def __init__(self, settings: Settings, home: Home, record: Record, progress: Progress) -> None:
        self.settings, self.home, self.record, self.progress = settings, home, record, progress
        self.records, self.mlflow = Records(home), Syncer(home)
        self.problems: list[str] = []  # Services that could not do their work.
        self.benchmarks = select(settings, record.hardware)
        self.context = Context(
            hardware=record.hardware,
            scratch=home.scratch,
            environments=home.environments,
            sampling=settings.sampling_policy(),
        )
        self._began = time.monotonic()
        self._history: History | None = None
        runnable = [b for b in self.benchmarks if not self._obstacle(b)]
        if settings.budget and budget.seconds_for(runnable, self.context) > self._seconds_left():
            self.benchmarks = budget.without_searches(self.benchmarks)
            shorter = settings.sampling_policy("quick")
            self.context = self.context.model_copy(update={"sampling": shorter})
            record.settings["budget_cuts"] = (
                "sweeps and searches were left out, and sampling was shortened"
            )

    @property
    def history(self) -> History:
        if self._history is None:
            earlier = [run for run in self.records.summaries() if run.id != self.record.id]
            self._history = History(earlier, self.record.machine)
        return self._history

    def judge(self) -> None:
        judge(self.record, self.history, self.settings.thresholds, self.settings.expect)

    def save(self) -> None:
        self.records.save(self.record)

    def stages(self) -> list[Stage]:
        return list(dict.fromkeys(benchmark.stage for benchmark in self.benchmarks))

    def runnable(self, stage: Stage) -> Iterator[Benchmark]:
        """The stage's benchmarks that are still to run. Those that cannot are recorded."""
        for benchmark in self.benchmarks:
            if benchmark.stage != stage or self._is_settled(benchmark):
                continue
            result = supervisor.blank_result(benchmark, self.context)
            result.reason = self._obstacle(benchmark) or self._called_off(benchmark)
            if result.reason is None:
                yield benchmark
                continue
            if result.reason == self.record.hardware.gpu_error:
                result.status = "failed"
                result.failures = [Failure(kind="device", message=result.reason)]
            self._keep(result, again=False)

    def _is_settled(self, benchmark: Benchmark) -> bool:
        result = self.record.benchmark(benchmark.name)
        return result is not None and not self._has_tries_left(result)

    def _has_tries_left(self, result: BenchmarkResult) -> bool:
        retryable = result.status == "failed" and result.failures[-1].retryable
        return retryable and result.attempts <= self.settings.retries

    def _obstacle(self, benchmark: Benchmark) -> str | None:
        hardware = self.record.hardware
        if benchmark.gpu is not None and not any(
            g.index == benchmark.gpu for g in hardware.visible_gpus
        ):
            hidden = hardware.gpu(benchmark.gpu) is not None
            return hardware.gpu_error or (
                "hidden by CUDA_VISIBLE_DEVICES" if hidden else "no NVIDIA GPU"
            )
        return benchmark.skip_reason(self.context)

    def _has_failed_fast(self) -> bool:
        return self.settings.fail_fast and bool(bandwidth_failures(self.record))

    def can_spare(self, benchmark: Benchmark) -> bool:
        """Whether there is time for a second measurement that the exit code does not rest on."""
        first = self.record.benchmark(benchmark.name)
        return not self._has_failed_fast() and bool(first and first.seconds < self._seconds_left())

    def _called_off(self, benchmark: Benchmark) -> str | None:
        if self._has_failed_fast():
            return "--fail-fast, after the bandwidth failure"
        if self.settings.budget is None:
            return None
        waiting = [b for b in self.benchmarks if not self._is_settled(b) and not self._obstacle(b)]
        done = [
            (b, r)
            for b in self.benchmarks
            if (r := self.record.benchmark(b.name)) and r.status == "ok"
        ]
        # How much slower than the estimates this machine has been so far.
        pace = (20 + sum(r.seconds for _, r in done)) / (
            20 + sum(b.expected_seconds(self.context) for b, _ in done)
        )
        kept = budget.affordable(waiting, self.context, self._seconds_left() / pace)
        return None if benchmark.name in kept else budget.CUT

    def _seconds_left(self) -> float:
        spent = time.monotonic() - self._began
        return (self.settings.budget or float("inf")) - spent - _CLOSING_SECONDS

    def attempt(self, benchmark: Benchmark, again: bool = False) -> BenchmarkResult:
        """One try in a fresh process. With `again`, the result is kept beside the first one."""
        earlier = (self.record.recheck if again else self.record.benchmark)(benchmark.name)
        usual = max(300.0, 10 * benchmark.expected_seconds(self.context))
        timeout = benchmark.timeout or self.settings.timeout or usual
        # A verdict matters more than the budget, so a second measurement is never cut short.
        allowed = timeout if again else min(timeout, max(1.0, self._seconds_left()))
        todo = [b.name for b in self.benchmarks if not self._obstacle(b)]
        position = "again" if again else f"{todo.index(benchmark.name) + 1}/{len(todo)}"
        self.progress.started(benchmark.name, position)
        try:
            result, log = supervisor.attempt(benchmark, self.context, allowed)
        except OSError as error:
            raise RlperfError(f"Cannot start {benchmark.name}: {error}.") from error
        result.attempts = 1 + (earlier.attempts if earlier else 0)
        result.log = f"logs/{benchmark.name}{'.again' if again else ''}.{result.attempts}.log"
        self.records.write(self.record.id, result.log, log)
        for failure in result.failures:
            failure.log = result.log
            if failure.kind == "timeout" and allowed < timeout:
                result.status, result.reason = "skipped", budget.CUT
        if earlier:
            result.failures[:0] = earlier.failures
            result.seconds = round(result.seconds + earlier.seconds, 2)
        self._keep(result, again)
        return result

    def _keep(self, result: BenchmarkResult, again: bool) -> None:
        record = self.record
        if again:
            record.rechecks = [*(r for r in record.rechecks if r.name != result.name), result]
        else:
            record.add(result)
            figure = result.measurements.get(f"gpu{result.gpu}.h2d.pinned")
            gpu = record.hardware.gpu(result.gpu)
            if figure and figure.conditions and gpu:
                gpu.pcie.under_load = figure.conditions.link
        self.save()
        self.progress.finished(result, again)

    def measure(self, benchmark: Benchmark, again: bool = False) -> None:
        """Attempts with back-off, for when there is no Prefect to retry."""
        pauses = self.settings.backoff()
        while self._has_tries_left(result := self.attempt(benchmark, again)):
            time.sleep(pauses[result.attempts - 1])
