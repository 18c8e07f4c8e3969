"""The pipeline under Prefect: each step of pipeline/order.py is a task, each stage a subflow."""

import time
from typing import Any

from prefect import State, flow
from prefect.runtime import flow_run
from prefect.states import Completed, Failed

from rlperf_core.pipeline.order import carry_out
from rlperf_core.pipeline.run import Run
from rlperf_core.pipeline.runner import Work
from rlperf_core.reports.verdict import headline
from rlperf_core.tasks import outputs
from rlperf_core.tasks.step import as_task

# The server writes the last task's states down in the background. SQLite would refuse a subflow
# that met those writes, and the client would then wait 2 s.
_RECORDING_SECONDS = 0.1


class Orchestrated:
    task = staticmethod(as_task)
    notify_block = staticmethod(outputs.notify_block)

    def stage(self, title: str, work: Work) -> None:
        @flow(name="rlperf-stage", flow_run_name=title, persist_result=False)
        def stage() -> str:
            work()
            return title  # A flow that returns None may take on the failures of its tasks.

        time.sleep(_RECORDING_SECONDS)
        stage()


def pipeline(run: Run) -> State[Any]:
    """The body of every flow that measures."""
    run.record.flow_run_id = flow_run.id
    carry_out(run, Orchestrated())
    outputs.leave_artifacts(run.record, run.services.records)
    verdict, problems = run.judgement.verdict, run.services.problems
    message = " ".join([headline(run.record), *problems])
    if verdict == "fail":
        return Failed(name="Regression", message=message)
    if verdict == "error" or problems:
        return Failed(name="Error", message=message)
    return Completed(name="Warning" if verdict == "warn" else "Completed", message=message)


# Flows never retry: that would measure a regression until it went away.
@flow(name="rlperf", validate_parameters=False, persist_result=False)
def suite(run: Run) -> State[Any]:
    return pipeline(run)
