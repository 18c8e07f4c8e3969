"""The flows that deployments start. The machine's environment names the home and the config."""

import time
from datetime import timedelta
from typing import Any

from prefect import State, flow, get_run_logger
from prefect.client.orchestration import get_client
from prefect.client.schemas import FlowRun
from prefect.client.schemas.actions import ArtifactCreate
from prefect.context import FlowRunContext
from prefect.states import Cancelled, Completed, Failed

from rlperf_core.analysis.fleet import Member
from rlperf_core.config.loading import load_settings
from rlperf_core.config.settings import Profile
from rlperf_core.config.validation import validated
from rlperf_core.errors import UsageError
from rlperf_core.flows.suite import pipeline
from rlperf_core.home import Home
from rlperf_core.orchestration import api
from rlperf_core.orchestration.requests import RESULT_ARTIFACT, Glob, Reason, Request
from rlperf_core.pipeline import watch
from rlperf_core.pipeline.session import open_run, this_machine
from rlperf_core.records.results import BenchmarkResult
from rlperf_core.records.run import now
from rlperf_core.reports.verdict import headline


class _LogProgress:
    def note(self, text: str) -> None:
        get_run_logger().info("%s", text)

    def started(self, name: str, position: str) -> None:
        self.note(f"{name} ({position})")

    def finished(self, result: BenchmarkResult, again: bool) -> None:
        self.note(f"{result.name}: {result.status} {result.reason or ''}")


def _this_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context is not None
    assert context.flow_run is not None
    return context.flow_run


def _absorb_waiting() -> list[FlowRun]:
    """Take over the due runs that ask for the same as this one: a burst, or missed schedules."""

    def wish(run: FlowRun) -> object:
        asked = run.parameters.get("request", run.parameters)
        return (
            (asked.get("profile"), asked.get("only") or []) if isinstance(asked, dict) else run.id
        )

    ours, absorbed = _this_run(), []
    if ours.deployment_id is None:
        return []
    with get_client(sync_client=True) as client:
        for other in api.runs_of(client, [ours.deployment_id], ["SCHEDULED"]):
            due = other.expected_start_time and other.expected_start_time <= now() + timedelta(
                seconds=1
            )
            if due and other.work_queue_id == ours.work_queue_id and wish(other) == wish(ours):
                client.set_flow_run_state(
                    other.id, Cancelled(name=api.MERGED, message=str(ours.id)), force=True
                )
                absorbed.append(other)
    return absorbed


def _measure(request: Request) -> State[Any]:
    home, progress = Home.locate(), _LogProgress()
    try:
        profile = request.profile or load_settings().serve.rerun_profile
        settings = load_settings(profile=profile, reason=request.reason, only=request.only)
        if users := watch.wait_for_idle_gpus(home, settings.serve.busy_wait, settings.lock_wait):
            return Completed(name="Skipped", message=f"The GPU stayed busy: {users}.")
        with open_run(settings, home, progress) as run, get_client(sync_client=True) as client:
            client.update_flow_run(
                _this_run().id, name=f"{run.record.machine} {profile} {run.record.id}"
            )
            state = pipeline(run)
            figures = run.plan.policy.figures(run.record)
            data = Member.of(figures, headline(run.record)).model_dump(mode="json")
            client.create_artifact(
                ArtifactCreate(type=RESULT_ARTIFACT, data=data, flow_run_id=_this_run().id)
            )
            return state
    except UsageError as error:
        return Failed(name="Rejected", message=str(error))


@flow(name="rlperf-scheduled", persist_result=False)
def scheduled(
    profile: Profile = "standard", reason: Reason = "scheduled", only: list[Glob] | None = None
) -> State[Any]:
    """Measure this machine once its GPUs are idle."""
    _absorb_waiting()
    return _measure(Request(profile=profile, reason=reason, only=only or []))


@flow(name="rlperf-rerun", persist_result=False)
def rerun(request: dict[str, Any] | None = None, event: str = "") -> State[Any]:
    """Measure this machine because an event asked for it. `request` is the event's payload."""
    try:
        asked = validated(Request, request or {}, "payload")
        time.sleep(load_settings().serve.settle)  # For the rest of a burst to arrive.
    except UsageError as error:
        return Failed(name="Rejected", message=str(error))
    others = ((other.parameters.get("request") or {}).get("reason") for other in _absorb_waiting())
    reasons = dict.fromkeys([asked.reason, *(text for text in others if isinstance(text, str))])
    return _measure(asked.model_copy(update={"reason": "; ".join(reasons)[:500]}))


@flow(name="rlperf-watch", persist_result=False)
def watcher() -> State[Any]:
    """Ask for a rerun if the driver, hardware or libraries differ from the last run's."""
    home, settings = Home.locate(), load_settings()
    machine = this_machine(settings, home)
    if not (news := watch.unannounced_changes(home, machine)):
        return Completed(name="Unchanged")
    reason = f"changed: {', '.join(map(str, news))}"[:500]
    with get_client(sync_client=True) as client:
        api.send_request(client, machine, Request(reason=reason))
    watch.mark_announced(home, machine, news)
    return Completed(name="Changed", message=reason)
