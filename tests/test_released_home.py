"""A home that format 1 wrote. Every later version must open it whole; it is never made again."""

import json
import shutil
from pathlib import Path

from mlflow import MlflowClient

FIXTURE = Path(__file__).parent / "homes/format-1"


def test_a_format_1_home_opens_whole_and_still_gives_the_baseline(machine):
    shutil.copytree(FIXTURE, machine.home.root)
    stored = {
        f.parent.name: json.loads(f.read_text()) for f in FIXTURE.glob("records/*/record.json")
    }
    assert [run["verdict"] for run in machine.json("runs")] == [None, "fail", "pass"]
    for run_id, record in stored.items():
        shown = machine.json("show", run_id, "--full")
        assert {key: shown[key] for key in record} == record

    machine.script("bandwidth", "3.3")
    metric = machine.json("measure", "--machine", "fixture")["metrics"]["probe.bandwidth"]
    assert (metric["verdict"], metric["baseline"]) == ("ok", 3.32)

    machine("import", next(FIXTURE.glob("records/*/source.txt")), "--machine", "another")
    client = MlflowClient(machine.home.tracking_uri)
    runs = client.search_runs([client.get_experiment_by_name("rlperf").experiment_id])
    assert {run.data.tags["rlperf.id"] for run in runs} >= set(stored)
