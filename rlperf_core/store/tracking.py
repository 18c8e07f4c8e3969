"""Keeping the home and MLflow in step.

MLflow runs in a process of its own: importing it takes seconds and 170 MB, and with a dead server
its calls block for minutes.
"""

import os
import select
import socket
import subprocess
import tempfile
import urllib.error
import urllib.request
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from http.client import HTTPException
from typing import IO, Any, NamedTuple
from urllib.parse import quote, urlsplit

from pydantic import BaseModel

from rlperf_core import quick_start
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


class _Worker(NamedTuple):
    process: "subprocess.Popen[bytes]"
    errors: IO[bytes]


class Syncer:
    """Has the MLflow process do one request at a time. It lives until `close`."""

    def __init__(self, home: Home) -> None:
        self._home, self._stack = home, ExitStack()
        self._worker: _Worker | None = None
        self._is_busy = False  # With a request that no one waited for.

    def close(self) -> None:
        self._worker, self._is_busy = None, False
        self._stack.close()

    def sync(self, request: Request) -> None:
        self.begin(request)
        self.wait()

    def begin(self, request: Request) -> None:
        """It works in the background until `wait`."""
        if self._is_busy or (self._worker and self._worker.process.poll() is not None):
            self.close()
        if not is_up(self._home.tracking_uri):
            return
        self._worker, self._is_busy = self._worker or self._start(), True
        assert self._worker.process.stdin is not None
        with suppress(BrokenPipeError):  # `wait` says why.
            self._worker.process.stdin.write(request.model_dump_json().encode() + b"\n")

    def _start(self) -> _Worker:
        opt_out_of_telemetry()
        output = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command = python_module(
            quick_start.__name__, "rlperf_core.store.mlflow_sync", self._home.root
        )
        pipes: dict[str, Any] = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": output,
        }
        running = owned(command, 0, env={**_IMPATIENT, **os.environ}, bufsize=0, **pipes)
        return _Worker(self._stack.enter_context(running), output)

    def wait(self, more_follows: bool = False) -> None:
        label = uri_label(self._home)
        if problem := self._problem(label):
            self.close()
            raise RlperfError(f"{problem}. The run is saved in the home, and is published later.")
        self._is_busy = False
        # Using the process again saves seconds, but a connection may not survive the run between.
        if label != HOME_URI and not more_follows:
            self.close()

    def _problem(self, label: str) -> str | None:
        replies = self._worker.process.stdout if self._worker else None
        if not self._worker or not replies or not select.select([replies], [], [], _DEADLINE)[0]:
            return f"MLflow at {label} does not answer"
        if replies.readline():
            return None
        (output := self._worker.errors).seek(0)
        text, log = redact(output.read().decode(errors="replace")), self._home.logs / "mlflow.log"
        with suppress(OSError):
            log.write_text(text)
        cause = text.strip().rpartition("\n")[2][:300]
        return f"MLflow ({label}) failed: {cause} (see {log})"


def sync(home: Home, request: Request) -> None:
    with closing(Syncer(home)) as syncer:
        syncer.sync(request)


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
