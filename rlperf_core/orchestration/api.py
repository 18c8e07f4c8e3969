"""Calls to Prefect's API that several flows and commands share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar
from uuid import UUID

import httpx
from packaging.version import Version
from prefect.client.base import ServerType
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas import FlowRun
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.events import Event, Resource

from rlperf_core.errors import RlperfError
from rlperf_core.orchestration.requests import EVENT, Request, resource_id

MERGED = "Merged"  # The state of a run that another took over; its message ends with that one's id.
PAGE = 200  # The most rows that the server gives at once.
_BUSY_ROUNDS = 5  # Each has the client's own retries and pauses.

Result = TypeVar("Result")


def too_old(client: SyncPrefectClient) -> str:
    """An older server may refuse what this client sends, with errors that do not say why."""
    if client.server_type == ServerType.CLOUD:
        return ""
    try:
        theirs, ours = Version(client.api_version()), Version(client.client_version())
    except (ValueError, TypeError, httpx.HTTPStatusError):  # A proxy may hide it.
        return ""
    said = (
        f"The Prefect server is too old: it has version {theirs}, and rlperf uses {ours}. "
        "Upgrade the server."
    )
    if theirs.major < ours.major:
        raise RlperfError(said)
    return said if theirs.release[:2] < ours.release[:2] else ""


@contextmanager
def connected() -> Iterator[SyncPrefectClient]:
    with get_client(sync_client=True) as client:
        age = ""
        try:
            client.hello()
            age = too_old(client)
            yield client
        except httpx.HTTPError as error:
            detail = str(error).partition("\n")[0]
            raise RlperfError(
                f"The Prefect server at {client.api_url} did not answer as it should: {detail}"
                + f". {age}" * bool(age)
            ) from error


def despite_busy(call: Callable[[], Result]) -> Result:
    """For calls that read and then write, which SQLite fails if any other write comes between.

    The server has then rolled back, and answers 503. Raising the client's own retries instead would
    also lengthen every wait for a dead server.
    """
    for _ in range(_BUSY_ROUNDS - 1):
        try:
            return call()
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                raise
    return call()


def runs_of(
    client: SyncPrefectClient, deployments: Sequence[UUID], states: Sequence[str] = ()
) -> list[FlowRun]:
    """The newest runs of these deployments."""
    where: dict[str, object] = {"deployment_id": {"any_": list(deployments)}}
    if states:
        where["state"] = {"type": {"any_": list(states)}}
    return client.read_flow_runs(
        flow_run_filter=FlowRunFilter.model_validate(where),
        sort=FlowRunSort.EXPECTED_START_TIME_DESC,
        limit=PAGE,
    )


def send_request(client: SyncPrefectClient, machine: str, request: Request) -> UUID:
    """Over plain HTTP: `emit_event` sends in the background, and would hide a failure."""
    event = Event(
        event=EVENT,
        resource=Resource({"prefect.resource.id": resource_id(machine)}),
        payload=request.model_dump(exclude_defaults=True),
    )
    client.request("POST", "/events", json=[event.model_dump(mode="json")]).raise_for_status()
    return event.id
