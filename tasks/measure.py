"""A benchmark as a task, with Prefect's retries."""

from typing import Any

from prefect import State, Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import TaskRun

from rlperf_core.harness.benchmark import Benchmark
from rlperf_core.pipeline.run import Run
from rlperf_core.records.results import Failure


class BenchmarkFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(f"{failure.kind}: {failure.message}")
        self.retryable = failure.retryable


def _worth_retrying(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    return isinstance(state.data, BenchmarkFailed) and state.data.retryable


def measure(run: Run, benchmark: Benchmark, again: bool = False) -> None:
    """A failed benchmark is in the record, and the others still run. Other errors end the flow."""

    # The supervisor owns the deadline: Prefect's timeout would not kill the child.
    @task(
        name="benchmark",
        task_run_name=benchmark.name + (" (again)" if again else ""),
        retries=run.settings.retries,
        retry_delay_seconds=run.settings.backoff() or None,
        retry_condition_fn=_worth_retrying,
        cache_policy=NO_CACHE,
        persist_result=False,
    )
    def attempt() -> None:
        if (result := run.attempt(benchmark, again)).status == "failed":
            raise BenchmarkFailed(result.failures[-1])

    try:
        attempt()
    except BenchmarkFailed:
        return
