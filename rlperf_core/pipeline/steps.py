"""The steps after measuring. Each can be called again on a resumed run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rlperf_core.analysis.advice import advise
from rlperf_core.analysis.confirmation import possible_dips, unconfirmed
from rlperf_core.analysis.diagnose import diagnose
from rlperf_core.analysis.judge import verdict_of
from rlperf_core.analysis.thresholds import is_bandwidth
from rlperf_core.benchmarks.lowlevel.transfer import Transfer, TransferFromNode
from rlperf_core.errors import RlperfError, UsageError
from rlperf_core.harness.benchmark import Benchmark
from rlperf_core.pipeline.run import Run
from rlperf_core.records.run import EXIT_CODES, now
from rlperf_core.reports.files import write_reports
from rlperf_core.store import tracking

Measure = Callable[[Benchmark, bool], object]


@contextmanager
def fetching_history(run: Run) -> Iterator[None]:
    """Bring this machine's runs from MLflow into the home, while the block does something else."""
    gpus = sorted({gpu.name for gpu in run.record.hardware.gpus if gpu.name})
    request = tracking.Request(
        experiment=run.settings.experiment, machine=run.record.machine, gpus=gpus
    )
    run.mlflow.begin(request)
    yield
    try:
        run.mlflow.wait()
    except RlperfError as error:
        run.progress.note(f"{error} It is judged by the home's history.")


def confirm(run: Run, measure: Measure, bandwidth_only: bool = False) -> None:
    """Judge, and measure each failure and each sudden warning once more in a fresh process."""
    chosen = [b for b in run.benchmarks if is_bandwidth(b.name) or not bandwidth_only]
    run.judge()
    failing = unconfirmed(run.record)
    for benchmark in chosen:
        if benchmark.name in failing:
            measure(benchmark, True)
            run.judge()
    for benchmark in chosen:
        if benchmark.name in possible_dips(run.record) and run.can_spare(benchmark):
            measure(benchmark, True)
            run.judge()
    for probe in _numa_probes(run):
        measure(probe, True)


def _numa_probes(run: Run) -> Iterator[Benchmark]:
    """Where a GPU's bandwidth is in doubt and there are several nodes, a copy from each."""
    record = run.record
    nodes = record.hardware.cpu.allowed_by_node()
    troubled = {
        record.metrics[name].benchmark
        for f in record.findings
        for name in f.metrics
        if name.endswith(".pinned")
    }
    for benchmark in run.benchmarks:
        if len(nodes) > 1 and isinstance(benchmark, Transfer) and benchmark.name in troubled:
            for node in nodes:
                if not record.recheck(name := f"gpu{benchmark.gpu}.node{node}.h2d"):
                    yield TransferFromNode(
                        name=name, gpu=benchmark.gpu, node=node, mebibytes=benchmark.mebibytes
                    )


def conclude(run: Run) -> None:
    """Causes, advice and the verdict."""
    record, population = run.record, run.settings.population
    troubled = [name for finding in record.findings for name in finding.metrics]
    good = None
    if summary := run.history.last_good(troubled):
        with suppress(UsageError):
            good = run.records.load(summary.id)
    diagnose(record, good)
    record.advice = advise(record, population.individuals, population.steps, run.settings.price)
    record.verdict, record.finished = verdict_of(record), now()
    run.save()


def report(run: Run) -> None:
    write_reports(run.records, run.record, run.history.runs)


def publish(run: Run) -> None:
    """A dead MLflow loses nothing: the record waits in the home for the next sync."""
    try:
        run.mlflow.sync(tracking.Request(experiment=run.settings.experiment))
    except RlperfError as error:
        run.problems.append(str(error))
    run.record.tracking = run.records.load(run.record.id).tracking


def complete_directly(run: Run) -> None:
    """The whole run without Prefect, from wherever it stands."""
    for stage in run.stages():
        for benchmark in run.runnable(stage):
            run.measure(benchmark)
        confirm(run, run.measure, bandwidth_only=True)
    confirm(run, run.measure)
    conclude(run)
    report(run)


def exit_code(run: Run) -> int:
    return EXIT_CODES[run.record.verdict or "error"] or (3 if run.problems else 0)
