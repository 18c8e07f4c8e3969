"""Publishing recovers from what people do to MLflow. Every store here is the real one."""

import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient

from builders import H100, run, steady
from driving import Machine
from rlperf_core.home import Home
from rlperf_core.processes import free_port, python_module
from rlperf_core.reports.files import write_reports
from rlperf_core.store.local import Records
from rlperf_core.store.mlflow import tracking
from rlperf_core.store.past import history_of
from servers import mlflow_server, proxy

pytestmark = pytest.mark.slow
NOTE = "mlflow.note.content"


def keep(records, runs):
    records.home.prepare()
    for record in runs:
        records.save(record)
        write_reports(records, record, ())
        records.write(record.id, "logs/a.log", "text")


def sync(home, **asked):
    return tracking.sync(home, tracking.SyncRequest(experiment="rlperf", **asked))


def published(home):
    """The records' ids, in the order in which they reached MLflow."""
    with closing(sqlite3.connect(home.database)) as db:
        found = db.execute(
            "SELECT value FROM runs JOIN tags USING (run_uuid) WHERE key = 'rlperf.id' "
            "ORDER BY runs.rowid"
        )
        return [run_id for (run_id,) in found]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    records = Records(Home(tmp_path_factory.mktemp("published")))
    runs = steady(H100, runs=3)
    keep(records, [*runs, run(H100 | {"gpu0.h2d.pinned": 12}, runs)])
    sync(records.home)
    return records.home


@pytest.fixture
def used(original, machine):
    """A machine with three passing runs and a failing one, all published."""
    shutil.copytree(original.root, machine.home.root)
    machine.ids = [row.id for row in machine.records.rows()]
    machine.in_mlflow = [row.run_id for row in machine.records.rows()]
    return machine


def test_a_lost_database_is_filled_again_with_the_newest_run_first(used):
    used.home.database.unlink()
    assert used.json("sync")["published"] == 4
    assert published(used.home) == used.ids[::-1]


def test_a_run_that_a_restored_backup_lacks_is_published_again(used):
    backup = used.home.database.read_bytes()
    keep(used.records, [later := run(H100)])
    sync(used.home)
    used.home.database.write_bytes(backup)
    assert sync(used.home).published == 1
    assert published(used.home)[-1] == later.id


def test_a_deleted_run_stays_deleted_after_gc_and_cannot_be_accepted(used):
    MlflowClient(used.home.tracking_uri).delete_run(used.in_mlflow[1])
    refusal = used("baseline", "accept", used.ids[1], code=2).stderr
    assert "was deleted in MLflow" in refusal
    MlflowClient(used.home.tracking_uri).delete_run(used.in_mlflow[2])
    uri = used.home.tracking_uri
    collect = python_module("mlflow", "gc", "--backend-store-uri", uri, "--tracking-uri", uri)
    subprocess.run(collect, check=True, capture_output=True)
    keep(used.records, [later := run(H100)])
    assert sync(used.home).failed == {}
    expected = [used.ids[0], used.ids[3], later.id]
    assert sorted(published(used.home)) == sorted(expected)
    assert [each.id for each in history_of(used.records, "m").runs] == expected


def test_accepting_keeps_a_users_note(used):
    client = MlflowClient(used.home.tracking_uri)
    client.set_tag(used.in_mlflow[3], NOTE, "The riser was swapped.")
    used("baseline", "accept", "m", "--reason", "x4 slot")
    tags = client.get_run(used.in_mlflow[3]).data.tags
    assert (tags[NOTE], tags["baseline"].endswith("x4 slot")) == ("The riser was swapped.", True)


def test_an_import_that_was_killed_is_published_by_the_next_one(used):
    (used.folder / "t.csv").write_text("run,fps\na,1\nb,2\n")
    dead = Machine(used.folder / "dead", MLFLOW_TRACKING_URI=f"http://127.0.0.1:{free_port()}")
    dead("import", used.folder / "t.csv", "--home", used.home.root, code=3)
    assert [each["new"] for each in used.json("import", "t.csv")] == [False, False]
    assert len(published(used.home)) == 6


def test_a_missing_artifact_client_is_named_and_the_metrics_arrive(machine, monkeypatch):
    (machine.folder / "site/boto3.py").write_text("raise ModuleNotFoundError(name='boto3')")
    machine.env["MLFLOW_TRACKING_URI"] = uri = f"sqlite:///{machine.folder}/team.db"
    client = MlflowClient(uri)
    experiment = client.create_experiment("rlperf", "s3://bucket/rlperf")
    keep(machine.records, steady(H100, runs=2))
    assert "`pip install boto3`" in machine("sync", code=3).stdout
    found = client.search_runs([experiment])
    assert [set(each.data.metrics) for each in found] == [set(H100)] * 2


def test_a_team_server_that_answers_429_gets_every_run_and_shows_every_machine(machine):
    port = free_port()
    with (
        mlflow_server(machine, f"sqlite:///{machine.folder}/server.db", port),
        proxy(port, refuse_every=7) as address,
    ):
        machine.env["MLFLOW_TRACKING_URI"] = address
        good, history = steady(H100, runs=2, machine="a_1"), steady(H100, runs=2, machine="b'2")
        bad = run(H100 | {"gpu0.h2d.pinned": 12}, history, machine="b'2")
        keep(machine.records, [*good, *history, bad])
        assert machine.json("sync") == {"published": 5, "left": 0, "failed": {}}
        desk = Machine(machine.folder / "desk", MLFLOW_TRACKING_URI=f"http://127.0.0.1:{port}")
        seen = desk.json("machines")["machines"]
    assert {each["machine"]: each["verdict"] for each in seen} == {"a_1": "pass", "b'2": "fail"}
    assert "does not answer" in desk.json("machines")["problem"]


def test_odd_names_stay_text_in_prefect_and_mlflow(machine):
    home = Home(machine.folder / "runs?x=1#y %41 $HOME")
    record = machine.json("run", "--machine", "a{b}/c", "--reason", "{0}", "--home", home.root)
    assert published(home) == [record["id"]]
    with closing(sqlite3.connect(home.prefect / "prefect.db")) as db:
        names = db.execute("SELECT name FROM flow_run WHERE parent_task_run_id IS NULL")
        assert names.fetchall() == [("a{b}/c standard: {0}",)]
    assert [path.name for path in machine.folder.glob("runs*")] == [home.root.name]


def test_pruning_frees_the_files_of_passing_runs_and_keeps_every_verdict(used):
    def state():
        runs = [used.records.load(run_id) for run_id in used.ids]
        later = run(H100 | {"gpu0.matmul.fp32": 45}, runs)
        return [(r.verdict, r.metrics) for r in runs], later.metrics

    def files(at):
        uri = MlflowClient(used.home.tracking_uri).get_run(used.in_mlflow[at]).info.artifact_uri
        folders = (used.records.folder(used.ids[at]), Path(uri.removeprefix("file://")))
        return [{"report.html", "logs"} & {f.name for f in each.iterdir()} for each in folders]

    used("baseline", "accept", used.ids[0])
    before, whole = state(), [{"report.html", "logs"}] * 2
    age = f"{time.time() - used.records.rows()[-1].started - 60:.0f}s"
    offer = used.json("prune", "--older-than", age, "--dry-run")
    assert (offer["runs"], offer["done"], files(1)) == (2, False, whole)
    assert offer["home_bytes"] == offer["mlflow_bytes"] > 0
    used("prune", "--older-than", age, "--yes")
    assert [files(at) for at in range(4)] == [whole, [set(), set()], [set(), set()], whole]
    assert state() == before
    assert "This run was pruned" in used("show", used.ids[1], "--full").stdout
    assert "unit" in used("prune", "--older-than", "30", code=2).stderr
