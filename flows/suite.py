"""The pipeline: hardware → low level → gate → RL → MuJoCo → Atari → verdict → MLflow."""

from typing import Any

from prefect import State, flow
from prefect.runtime import flow_run
from prefect.states import Completed, Failed

from rlperf_core.pipeline.run import Run
from rlperf_core.records.results import Stage
from rlperf_core.reports.verdict import headline
from rlperf_core.tasks import results
from rlperf_core.tasks.measure import measure
from rlperf_core.tasks.notify import notify

_TITLES = {
    "lowlevel": "Low level",
    "rl": "RL",
    "mujoco": "MuJoCo",
    "atari": "Atari",
    "custom": "Custom",
}


def pipeline(run: Run) -> State[Any]:
    """The body of every flow that measures. `run` arrives with its hardware discovered."""
    run.record.flow_run_id = flow_run.id
    for name in run.stages():
        stage.with_options(flow_run_name=_TITLES[name])(run, name)
        if name in ("lowlevel", "rl"):
            results.bandwidth_gate(run)
    results.judge(run)
    results.diagnose(run)
    results.report(run)
    results.publish(run)
    notify(run)
    return _final_state(run)


# Flows never retry: that would measure a regression until it went away.
@flow(name="rlperf", validate_parameters=False, persist_result=False)
def suite(run: Run) -> State[Any]:
    return pipeline(run)


@flow(name="rlperf-stage", validate_parameters=False, persist_result=False)
def stage(run: Run, name: Stage) -> str:
    for benchmark in run.runnable(name):
        measure(run, benchmark)
    return name  # A flow that returns None may take on the failures of its tasks.


def _final_state(run: Run) -> State[Any]:
    message = " ".join([headline(run.record), *run.problems])
    if run.record.verdict == "fail":
        return Failed(name="Regression", message=message)
    if run.record.verdict == "error" or run.problems:
        return Failed(name="Error", message=message)
    return Completed(
        name="Warning" if run.record.verdict == "warn" else "Completed", message=message
    )
