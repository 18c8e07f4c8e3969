"""Watching a benchmark must not disturb it, and a large machine must not stop it."""

import resource
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import psutil
import pytest

from rlperf_core.benchmarks.envs.engine import Setting
from rlperf_core.benchmarks.envs.gym_vector import Subprocess
from rlperf_core.hardware import gpu_jobs, load
from rlperf_core.hardware.discovery import discover
from rlperf_core.hardware.nvml import nvml_handle
from rlperf_core.hardware.telemetry import recording
from rlperf_core.harness import supervisor
from rlperf_core.harness.benchmark import Benchmark
from rlperf_core.harness.meter import Meter
from rlperf_core.harness.parallel import process_group
from rlperf_core.harness.sampling import Workload
from rlperf_core.processes import owned
from rlperf_core.records.results import Measurement
from simulation import host
from simulation.machines import H100, POWER_CAP, WARM, machine


def test_the_process_table_is_not_walked_between_the_first_step_and_the_last(context, monkeypatch):
    events = []

    class Stepping(Benchmark):
        @contextmanager
        def prepare(self, case, context):
            yield Workload(
                step=lambda: events.append("step"), work=1, check=lambda: None, repeats=1
            )

    for module, name in ((psutil, "process_iter"), (psutil.Process, "children")):
        walk = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *a, walk=walk, **k: events.append("walk") or walk(*a, **k)
        )
    (benchmark := Stepping(name="x")).measure(Meter(benchmark, context))
    steps = [at for at, event in enumerate(events) if event == "step"]
    assert ("walk" in events, "walk" in events[steps[0] : steps[-1]]) == (True, False)


RENAMES_ITSELF = """
import sys, time
while time.process_time() < 0.6: pass
print(flush=True)
sys.stdin.readline()
open("/proc/self/comm", "w").write("kworker/renamed")
print(flush=True)
time.sleep(60)
"""


def test_a_process_that_changes_its_name_is_not_blamed_for_its_past(monkeypatch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with owned([sys.executable, "-c", RENAMES_ITSELF], **pipes) as worker:
        monkeypatch.setattr(load, "_family", lambda: [psutil.Process()])
        monkeypatch.setattr(psutil, "pids", lambda: [worker.pid])
        worker.stdout.readline()
        watch = load.LoadWatch([0])
        watch.begin()
        worker.stdin.write(b"\n")
        worker.stdout.readline()
        time.sleep(0.35)
        assert psutil.Process(worker.pid).name() == "kworker/renamed"
        assert watch.finish().busiest_other is None


def test_telemetry_sums_up_the_gpu_and_sees_a_job_that_starts_later(simulate, tmp_path):
    card = H100 | {"sm_mhz": 1200, "temperature": 88, "reasons": WARM | POWER_CAP, "power_mw": None}
    desktop = [(4_000_001, 25), (4_000_002, 176)]
    folder = simulate(machine(card | {"others": desktop}))
    with recording([0], discover(tmp_path).gpus) as recorder:
        host.describe(
            folder, machine(card | {"others": [*desktop, (7, 600), (8, 3000)], "replays": 12})
        )
        while len(recorder.telemetry.seconds) < 3:
            time.sleep(0.05)
    shared, alone = (Measurement(value=1, unit="", window=(0, 1000)) for _ in "ab")
    recorder.annotate(shared)
    recorder.annotate(alone, alone=True)
    state = alone.conditions
    assert (state.sm_mhz, state.temperature_c, state.power_w) == (1200, 88, None)
    assert (state.throttles, state.slowdowns["warm"]) == (["power cap", "thermal"], state.readings)
    assert state.gpu_others == ["a process that started during the benchmark"]
    assert shared.conditions.gpu_others == []


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ({"others": [(4_000_001, 999)], "utilisation": 7}, []),
        ({"others": [(4_000_001, None)]}, []),
        ({"others": [(4_000_001, 1000)]}, ["pid 4000001 holding 1.0 GB"]),
        (
            {"others": [(4_000_001, 25), (4_000_002, 400)], "utilisation": 40},
            ["pid 4000002 holding 0.4 GB"],
        ),
        ({"utilisation": 40}, ["an unseen process at 40% load"]),
    ],
)
def test_a_job_is_one_with_load_or_with_a_gigabyte(card, expected, simulate, monkeypatch):
    monkeypatch.setattr(gpu_jobs, "_LOAD_LINGERS", 0)
    simulate(machine(H100 | card))
    assert gpu_jobs.gpu_users(0) == expected


def test_the_load_of_a_benchmark_that_has_just_ended_is_no_job(simulate, monkeypatch):
    folder = simulate(machine(H100 | {"utilisation": 100}))
    monkeypatch.setattr(gpu_jobs.time, "sleep", lambda _: host.describe(folder, machine(H100)))
    with nvml_handle(0) as handle:
        assert gpu_jobs.jobs(handle) == []


MANY_WORKERS = """
import resource, time
from contextlib import contextmanager
from rlperf_core.harness.parallel import process_group
from rlperf_core.harness.sampling import Workload

@contextmanager
def member():
    yield Workload(step=lambda: time.sleep(0.01), work=1, check=lambda: None)

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
with process_group([member] * 256) as one, process_group([member] * 256) as other:
    print(one.window(0).work, other.window(0).work)
    one.check()
"""


@pytest.mark.slow
def test_256_workers_fit_the_usual_limit_of_open_files_twice_over():
    done = subprocess.run([sys.executable, "-c", MANY_WORKERS], capture_output=True, text=True)
    assert done.stdout == "256.0 256.0\n", done.stderr


def test_a_search_opens_no_more_subprocesses_than_the_limit_allows(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    engine, (large, small) = Subprocess(name="x"), (Setting(n, n, n) for n in (256, 32))
    assert [engine.can_hold(large), engine.can_hold(large, large)] == [True, False]
    assert engine.can_hold(small, large)


def test_each_of_several_cards_is_watched_for_jobs_and_xids(simulate, tmp_path):
    busy = H100 | {"others": [(4_000_001, 30_000)]}
    folder = simulate(machine(H100, busy))
    with recording([0], discover(tmp_path).gpus) as recorder:
        host.describe(folder, machine(H100 | {"xids": [74]}, busy))
    assert recorder.telemetry.xids == {0: [74], 1: []}
    assert {number: found.held_gb for number, found in recorder.telemetry.others.items()} == {1: 30}


def test_a_groups_window_lasts_until_its_slowest_worker_is_done():
    @contextmanager
    def member(seconds):
        yield Workload(step=lambda: time.sleep(seconds), work=1, check=lambda: None)

    with process_group([partial(member, 0), partial(member, 0.3)]) as group:
        assert group.window(0).seconds >= 0.3


def test_a_child_gets_none_of_the_variables_that_distort_a_measurement(context, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    environment = supervisor._environment(Subprocess(name="x"), context)
    assert not {"NVIDIA_TF32_OVERRIDE", "CUDA_LAUNCH_BLOCKING"} & environment.keys()
    assert environment["CUDA_VISIBLE_DEVICES"] == ""
