"""Judging, reporting and publishing as tasks."""

from functools import partial

from prefect import task
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.cache_policies import NO_CACHE

from rlperf_core.pipeline import steps
from rlperf_core.pipeline.run import Run
from rlperf_core.reports import markdown
from rlperf_core.reports.verdict import verdict_blocks
from rlperf_core.store.tracking import run_link
from rlperf_core.tasks.measure import measure


@task(task_run_name="bandwidth gate", cache_policy=NO_CACHE, persist_result=False)
def bandwidth_gate(run: Run) -> None:
    steps.confirm(run, partial(measure, run), bandwidth_only=True)


@task(task_run_name="judge", cache_policy=NO_CACHE, persist_result=False)
def judge(run: Run) -> None:
    steps.confirm(run, partial(measure, run))


@task(task_run_name="diagnose", cache_policy=NO_CACHE, persist_result=False)
def diagnose(run: Run) -> None:
    steps.conclude(run)


@task(task_run_name="report", cache_policy=NO_CACHE, persist_result=False)
def report(run: Run) -> None:
    steps.report(run)
    create_markdown_artifact(markdown.render(verdict_blocks(run.record)), key="rlperf-summary")


@task(task_run_name="publish", cache_policy=NO_CACHE, persist_result=False)
def publish(run: Run) -> None:
    steps.publish(run)
    if run.record.tracking:
        create_link_artifact(
            run_link(run.record.tracking), "This run in MLflow", key="rlperf-mlflow"
        )
