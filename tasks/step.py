"""A step of the pipeline as a Prefect task, with Prefect's retries."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from prefect import State, Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import TaskRun

from rlperf_core.pipeline.runner import Setback, Work


def _worth_retrying(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    return isinstance(state.data, Setback) and state.data.retryable


def as_task(name: str, work: Work, pauses: Sequence[float] = ()) -> None:
    """A Setback fails only the task. Other errors end the flow."""

    # The supervisor owns deadlines: Prefect's timeout would not kill a child.
    @task(
        name=name,
        task_run_name=lambda: name,  # Prefect would read a plain name as a template.
        retries=len(pauses),
        retry_delay_seconds=list(pauses) or None,
        retry_condition_fn=_worth_retrying,
        cache_policy=NO_CACHE,
        persist_result=False,
    )
    def step() -> None:
        work()

    with suppress(Setback):
        step()
