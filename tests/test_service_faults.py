"""Signals and dying servers under `rlperf run`, with real Prefect and MLflow."""

import signal
import sys
from contextlib import ExitStack

import psutil
import pytest
from mlflow import MlflowClient

import warm
from driving import eventually, is_gone
from rlperf_core.errors import RlperfError
from rlperf_core.processes import free_port
from rlperf_core.store.mlflow import tracking
from servers import http_server, mlflow_server

pytestmark = pytest.mark.slow


def test_each_signal_ends_every_process_and_the_run_resumes(machine):
    interpreters = machine.env.pop(warm.FOLDER)  # The signalled runs need real children.
    machine.script("bandwidth", "12 99")
    machine.script("work", "hang hang hang 7")
    for at, number in enumerate((signal.SIGINT, signal.SIGTERM, signal.SIGKILL)):
        with machine.background("run", *["--resume"] * bool(at)) as (process, output):
            started = machine.pids()
            started += [child.pid for child in psutil.Process(process.pid).children(True)]
            process.send_signal(number)
            assert process.wait(60) in (128 + number, -signal.SIGKILL), output()
            eventually(lambda started=started: all(map(is_gone, started)), 20)
        assert "Traceback" not in output()
        assert number == signal.SIGKILL or "`rlperf run --resume` completes it" in output()
        (machine.folder / "pids").unlink()
    machine.env[warm.FOLDER] = interpreters
    record = machine.json("run", "--resume")
    assert [metric["value"] for metric in record["metrics"].values()] == [12, 7]
    client = MlflowClient(machine.home.tracking_uri)
    [published] = client.search_runs([record["tracking"]["experiment_id"]])
    assert published.data.tags["verdict"] == "pass"


def test_mlflow_dies_midway_and_gets_the_run_once_when_it_is_back(machine):
    port, database = free_port(), f"sqlite:///{machine.folder}/server.db"
    machine.env["MLFLOW_TRACKING_URI"] = address = f"http://127.0.0.1:{port}"
    machine.script("work", "wait")
    with ExitStack() as first_server:
        first_server.enter_context(mlflow_server(machine, database, port))
        with machine.background("run") as (process, output):
            eventually((machine.folder / "waiting").exists)
            first_server.close()
            (machine.folder / "go").touch()
            assert process.wait(120) == 3
    assert "does not answer" in output()
    record = machine.records.find("latest")
    assert (record.verdict, record.tracking) == ("pass", None)
    with mlflow_server(machine, database, port):
        resumed = machine.json("run", "--resume")
        [published] = MlflowClient(address).search_runs([resumed["tracking"]["experiment_id"]])
    assert published.data.tags["rlperf.id"] == record.id
    assert "nothing to resume" in machine("run", "--resume", code=2).stderr


@pytest.mark.parametrize(
    "uri", ["http://127.0.0.1:{}", "postgresql+psycopg2://ann:hunter2@127.0.0.1:{}/mlflow"]
)
def test_a_dead_server_or_database_is_noticed_without_starting_mlflow(uri, machine, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format(free_port()))
    with pytest.raises(RlperfError, match="does not answer") as raised:
        tracking.sync(machine.home, tracking.SyncRequest(experiment="rlperf"))
    assert "hunter2" not in str(raised.value)


def ask_a_busy_prefect(machine, busy, statements):
    program = f"""
from rlperf_core.orchestration import server
from rlperf_core.home import Home
server.use_existing(Home.locate())
from rlperf_core.orchestration import api
{statements}
"""
    with http_server(busy=busy) as (address, _):
        machine.env |= {"PREFECT_API_URL": address, "PREFECT_HOME": str(machine.folder)}
        with machine.background(program, command=[sys.executable, "-c"]) as (process, output):
            return process.wait(120), output()


def test_a_prefect_server_that_is_busy_several_times_in_a_row_is_no_error(machine):
    connect = "with api.connected(): print('connected')"
    assert ask_a_busy_prefect(machine, 3, connect) == (0, "connected\n")


def test_a_contended_call_outlasts_the_clients_retries_but_not_for_ever(machine):
    call = "print(api.despite_busy(api.get_client(sync_client=True).hello).status_code)"
    assert ask_a_busy_prefect(machine, 19, call) == (0, "200\n")
    code, output = ask_a_busy_prefect(machine, 20, call)
    assert (code, "503 Service Unavailable" in output) == (1, True)
