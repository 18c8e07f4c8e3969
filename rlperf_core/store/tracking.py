"""Keeping the home and MLflow in step.

MLflow runs in a process of its own: importing it takes seconds and 170 MB, and with a dead server
its calls block for minutes.
"""

import os
import socket
import subprocess
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPException
from urllib.parse import quote, urlsplit

from pydantic import BaseModel

from rlperf_core.errors import RlperfError
from rlperf_core.home import Home
from rlperf_core.privacy import opt_out_of_telemetry, redact
from rlperf_core.processes import owned, python_module
from rlperf_core.records.run import Tracking

HOME_URI = "home"  # Stands for the home's own database, wherever the home is moved.
UI_PORT = 5000
_DEADLINE = 600
_PROBE_SECONDS = 3
_DATABASE_PORTS = {"postgresql": 5432, "mysql": 3306, "mssql": 1433}
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}


class Request(BaseModel):
    """Publish what is pending; with `machine`, also fetch its history and its GPUs'."""

    experiment: str
    machine: str | None = None
    gpus: list[str] = []


def uri_label(home: Home) -> str:
    return HOME_URI if home.tracking_uri == home.local_tracking_uri else redact(home.tracking_uri)


def is_up(uri: str) -> bool:
    """A quick look, since MLflow itself waits minutes for a dead server or database."""
    parts = urlsplit(uri)
    usual_port = _DATABASE_PORTS.get(parts.scheme.partition("+")[0])
    try:
        if parts.scheme in ("http", "https"):
            address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
            urllib.request.urlopen(f"{address}/health", timeout=_PROBE_SECONDS).close()
        elif usual_port and parts.hostname:
            database = (parts.hostname, parts.port or usual_port)
            socket.create_connection(database, _PROBE_SECONDS).close()
    except urllib.error.HTTPError as error:
        return error.code < 500
    except OSError as error:
        # Certificates are MLflow's to judge: it has its own settings for them.
        return "CERTIFICATE" in str(error)
    except (ValueError, HTTPException):  # Not an address, or not an HTTP server.
        return False
    return True


@contextmanager
def syncing(home: Home, request: Request) -> Iterator[Callable[[], None]]:
    """Start a sync in the background. The yielded call waits, and raises if it failed."""
    label, log = uri_label(home), home.logs / "mlflow.log"
    later = "The run is saved in the home, and the next run publishes it."

    def unreachable() -> None:
        raise RlperfError(f"MLflow at {label} does not answer. {later}")

    if not is_up(home.tracking_uri):
        yield unreachable
        return
    opt_out_of_telemetry()
    command = python_module("rlperf_core.store.mlflow_sync", home.root, request.model_dump_json())
    environment = {**_IMPATIENT, **os.environ}
    with owned(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as worker:

        def wait() -> None:
            try:
                output = redact(worker.communicate(timeout=_DEADLINE)[0].decode(errors="replace"))
            except subprocess.TimeoutExpired:
                unreachable()
            if worker.returncode:
                log.write_text(output)
                cause = output.strip().rpartition("\n")[2][:300]
                raise RlperfError(f"MLflow ({label}) failed: {cause} (see {log}). {later}")

        yield wait


def sync(home: Home, request: Request) -> None:
    with syncing(home, request) as wait:
        wait()


def _ui_base(tracking: Tracking) -> str:
    return (
        tracking.uri.replace("***@", "").rstrip("/")
        if tracking.uri.startswith("http")
        else f"http://127.0.0.1:{UI_PORT}"
    )


# Without this, the UI opens on its pages for language models.
WORKFLOW = "workflowType=machine_learning"


def run_link(tracking: Tracking) -> str:
    page = f"experiments/{tracking.experiment_id}/runs/{tracking.run_id}"
    return f"{_ui_base(tracking)}/#/{page}?{WORKFLOW}"


def compare_link(runs: Sequence[Tracking]) -> str:
    def listed(ids: Sequence[str]) -> str:
        return quote('["' + '","'.join(dict.fromkeys(ids)) + '"]')

    return (
        f"{_ui_base(runs[0])}/#/compare-runs?runs={listed([run.run_id for run in runs])}"
        f"&experiments={listed([run.experiment_id for run in runs])}&{WORKFLOW}"
    )
