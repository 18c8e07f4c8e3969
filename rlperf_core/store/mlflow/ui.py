"""The MLflow UI for a home."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points

from rlperf_core.home import Home
from rlperf_core.privacy import opt_out_of_telemetry
from rlperf_core.processes import free_port, owned, python_module, wait_until_serving
from rlperf_core.store.home_database import URI, experiment_id
from rlperf_core.store.mlflow.tracking import HOME_URI, SyncRequest, sync, uri_label
from rlperf_core.store.mlflow.urls import WORKFLOW, announcing_ui


def _runs_table(home: Home, experiment: str) -> str:
    number = experiment_id(home, experiment)
    return f"#/experiments{'' if number is None else f'/{number}/runs'}?{WORKFLOW}"


@contextmanager
def serving(
    home: Home, port: int, experiment: str, say: Callable[[str], object]
) -> Iterator[tuple[str, "subprocess.Popen[bytes]"]]:
    """Yields the address of the runs table. Runs that are not in MLflow yet are published first."""
    port = free_port(port)
    home.prepare()
    for remark in sync(home, SyncRequest(experiment=experiment)).remarks():
        say(remark)
    uri, folder = (URI, home.root) if uri_label(home) == HOME_URI else (home.tracking_uri, None)
    opt_out_of_telemetry()
    # The defaults take 2.6 GB, for workers and job runners that a viewer has no use for.
    command = python_module("mlflow", "server", "--backend-store-uri", uri, "--workers", 1)
    command += ["--host", "127.0.0.1", "--port", str(port), "--no-serve-artifacts"]
    command += ["--default-artifact-root", home.artifacts.as_uri()]
    if entry_points(group="mlflow.app", name="rlperf"):  # An older editable install lacks it.
        command += ["--app-name", "rlperf"]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    log, address = home.logs / "mlflow-ui.log", f"http://127.0.0.1:{port}"
    with (
        log.open("w") as output,
        owned(
            command, grace=5, env=environment, cwd=folder, stdout=output, stderr=output
        ) as server,
    ):
        wait_until_serving("MLflow", server, f"{address}/health", log)
        with announcing_ui(home, server.pid, port):
            yield f"{address}/{_runs_table(home, experiment)}", server
