"""Every fault is real: a child that hangs, dies or floods, and a parent that is killed."""

import os
import signal
import subprocess

import pytest

from driving import COMMAND, Machine, eventually, is_gone
from rlperf_core.harness.lock import machine_lock
from rlperf_core.processes import free_port
from servers import http_server

pytestmark = pytest.mark.slow


def by_name(record):
    return {result["name"]: result for result in record["benchmarks"]}


@pytest.mark.parametrize(
    ("fault", "kind", "attempts", "said"),
    [
        ("segfault", "crash", 2, "Segmentation fault"),
        ("raise", "crash", 2, "RuntimeError: boom"),
        ("quit", "crash", 2, "no result"),
        ("oom", "memory", 2, "lack of memory"),
        ("sigbus", "memory", 2, "/dev/shm"),
        ("parameter", "parameter", 1, "no such size"),
        ("library", "library", 1, "rlperf doctor"),
        ("wrong", "incorrect", 1, "the bytes differ"),
        ("nan", "incorrect", 1, "NaN"),
    ],
)
def test_only_passing_faults_are_retried_and_the_rest_still_runs(
    fault, kind, attempts, said, machine
):
    machine.script("bandwidth", fault)
    record = machine.json("measure", "--set", "retries=1", code=3)
    broken = by_name(record)["probe.bandwidth"]
    assert (record["verdict"], broken["status"], broken["attempts"]) == (
        "error",
        "failed",
        attempts,
    )
    assert [failure["kind"] for failure in broken["failures"]] == [kind] * attempts
    assert said in broken["reason"]
    assert (machine.records.folder(record["id"]) / broken["log"]).exists()
    assert list(record["metrics"]) == ["probe.work"]


def test_a_hang_is_killed_with_its_children_and_shows_where_it_stood(machine):
    machine.script("bandwidth", "hang 10")
    result = by_name(machine.json("measure", "--set", "timeout=3"))["probe.bandwidth"]
    assert (result["status"], result["failures"][0]["kind"]) == ("ok", "timeout")
    assert "_misbehave" in result["failures"][0]["traceback"]
    assert all(map(is_gone, machine.pids()))


def test_grandchildren_and_floods_of_output_leave_nothing_behind(machine):
    machine.script("bandwidth", "litter")
    machine.script("work", "flood")
    record = machine.json("measure")
    log = machine.records.folder(record["id"]) / by_name(record)["probe.work"]["log"]
    assert log.stat().st_size < 250_000
    assert all(map(is_gone, machine.pids()))


def test_secrets_reach_no_file_and_no_output(machine):
    machine.env["MY_TOKEN"] = "s3cr3t-value"
    machine.script("bandwidth", "raise")
    machine.configure('[notify]\nwebhook = "http://127.0.0.1:9/hook-key"')
    machine.configure(
        '[custom.x]\nkind = "command"\ncommand = "echo 5 --api-key k3y"\npattern = "(5)"'
    )
    done = machine("measure", "--set", "retries=0", "--only", "probe", "--only", "custom", code=3)
    files = {f.name: f.read_text() for f in machine.home.root.rglob("*") if f.is_file()}
    assert "boom" in files["record.json"]
    for secret in ("s3cr3t-value", "hunter2", "hook-key", "k3y"):
        assert [
            name
            for name, text in {**files, "out": done.stdout + done.stderr}.items()
            if secret in text
        ] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_keeps_its_results_and_resumes(number, machine):
    machine.script("bandwidth", "12 99")
    machine.script("work", "hang 7")
    with machine.background("measure") as (process, _):
        children = machine.pids()
        process.send_signal(number)
        assert process.wait(30) != 0
        eventually(lambda: all(map(is_gone, children)), 10)
    assert "did not finish" in machine("show", "latest").stdout
    [unfinished] = machine.json("runs")
    record = machine.json("measure", "--resume")
    assert (record["id"], record["verdict"]) == (unfinished["id"], "pass")
    assert [metric["value"] for metric in record["metrics"].values()] == [12, 7]
    assert "nothing to resume" in machine("measure", "--resume", code=2).stderr


def test_a_second_run_waits_and_says_for_what(machine):
    other = Machine(machine.folder / "other", RLPERF_LOCK=machine.env["RLPERF_LOCK"])
    machine.script("work", "wait")
    with machine.background("measure") as (first, _):
        eventually((machine.folder / "waiting").exists)
        with other.background("measure") as (second, output):
            eventually(lambda: f"Waiting for a standard run (pid {first.pid}" in output())
            assert other.records.summaries() == []
            (machine.folder / "go").touch()
            assert (first.wait(60), second.wait(60)) == (0, 0)


def test_damaged_and_newer_records_are_named_and_passed_over(machine):
    cut, newer = (
        machine.records.folder(machine.json("measure")["id"]) / "record.json" for _ in "ab"
    )
    cut.write_text(cut.read_text()[:200])
    newer.write_text(newer.read_text().replace('"format":1', '"format":99'))
    done = machine("measure")
    assert "cut short" in done.stderr
    assert "Upgrade rlperf" in machine("show", newer.parent.name, code=2).stderr
    assert len(machine.json("runs")) == 1


def test_a_home_that_takes_no_writes_is_refused_before_anything_runs(machine):
    assert "Pick another with --home" in machine("measure", "--home", "/proc/rlperf", code=2).stderr


def test_one_cpu_that_is_not_the_first_is_enough(machine):
    last = max(os.sched_getaffinity(0))
    only = [
        "--only",
        "mujoco.physics",
        "--only",
        "atari.envpool_async",
        "--set",
        "sampling.max_seconds=0.1",
    ]
    subprocess.run(
        [*COMMAND, "measure", *only, "--set", "benchmarks.atari.search_seconds=0"],
        cwd=machine.folder,
        env=machine.env,
        preexec_fn=lambda: os.sched_setaffinity(0, {last}),
        check=True,
    )
    record = machine.records.find("latest")
    assert (record.hardware.cpu.allowed, record.hardware.cpu.usable) == ([last], 1)
    assert "mujoco.physics.p2" not in record.metrics
    assert record.measurement("atari.envpool_async").settings["workers"] == 1


def test_a_sudden_warning_is_measured_again_and_a_dip_passes(machine):
    machine.script("work", "100 60 100")
    machine("measure")
    assert "probe.work dipped, but recovered in a fresh process." in machine("measure").stdout
    record = machine.records.find("latest")
    assert (record.verdict, [again.name for again in record.rechecks]) == ("pass", ["probe.work"])


def test_a_cpu_hog_is_flagged_as_the_cause_and_kept_out_of_the_baseline(machine):
    cpu = min(os.sched_getaffinity(0))
    pinned = ["taskset", "-c", str(cpu)]
    with (
        machine.background("-c", "while :; do :; done", command=[*pinned, "sh"], name="hog") as _,
        machine.background("measure", "--only", "cpu.memory", command=pinned + COMMAND) as (run, _),
    ):
        assert run.wait(120) == 0
    record = machine.records.find("latest")
    [finding] = record.findings
    assert (record.verdict, finding.kind) == ("warn", "contention")
    assert any(cause.kind.startswith("cpu_") for cause in finding.causes)
    assert machine.json("baseline", "show")["metrics"] == {}


@pytest.fixture
def small_disk(machine):
    """The home, on a file system of 1 MB."""
    disk = machine.home.root
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "test", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_keeps_what_was_measured_and_the_run_resumes(machine, small_disk):
    machine.script("work", "wait")
    with machine.background("measure") as (process, output):
        eventually((machine.folder / "waiting").exists)
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(2**20))
        (machine.folder / "go").touch()
        assert process.wait(60) == 3
    assert "No space left on device" in output()
    assert list(machine.records.find("latest").metrics) == ["probe.bandwidth"]
    (small_disk / "filler").unlink()
    assert machine.json("measure", "--resume")["verdict"] == "pass"


def test_a_read_only_home_refuses_a_run_and_can_still_be_read(machine, small_disk):
    record = machine.json("measure")
    (machine.records.folder(record["id"]) / "summary.json").unlink()
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    assert "Pick another with --home" in machine("run", code=2).stderr
    assert "Read-only file system" in machine("baseline", "reset", code=3).stderr
    assert machine.json("show", "latest") == record
    assert len(machine.json("history", "probe.work")["runs"]) == 1


@pytest.mark.fresh  # A warm interpreter has the host's /dev/shm.
@pytest.mark.parametrize(("size", "code"), [("2m", 0), ("64k", 3)])
def test_a_small_dev_shm_is_enough_and_a_full_one_is_named(size, code, machine):
    shrink = f'mount -t tmpfs -o size={size} test /dev/shm && exec "$@"'
    confined = ["unshare", "--mount", "sh", "-c", shrink, "sh"]
    if subprocess.run([*confined, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a file system")
    machine.configure("[benchmarks.atari]\nsweep = false")
    options = ["--only", "atari.subprocess", "--only", "probe"]
    with machine.background("measure", *options, command=[*confined, *COMMAND]) as (run, _):
        assert run.wait(120) == code
    record = machine.records.find("latest")
    assert record.hardware.memory.shm_gb < 0.01
    assert ("docker --shm-size" in (record.benchmark("atari.subprocess").reason or "")) == bool(
        code
    )
    assert "probe.work" in record.metrics


def test_a_run_that_was_cut_off_before_its_reports_resumes_without_measuring(machine):
    machine.script("bandwidth", "12 99")
    first = machine.json("measure")
    report = machine.records.folder(first["id"]) / "report.html"
    report.unlink()
    resumed = machine.json("measure", "--resume")
    assert (resumed["id"], resumed["metrics"]) == (first["id"], first["metrics"])
    assert report.exists()


def test_measure_notifies_too_and_a_dead_target_leaves_its_exit_code_alone(machine):
    machine.script("bandwidth", "12 3")
    machine("measure")
    with http_server() as (hook, notices):
        machine.configure(f'[notify]\nslack = "{hook}"\nwebhook = "http://127.0.0.1:{free_port()}"')
        done = machine("measure", code=1)
        machine.script("bandwidth", "12")
        machine("measure")
    assert "Could not notify webhook" in done.stderr
    assert [notice["text"].split("*")[1].split()[-1] for notice in notices] == [
        "failing",
        "recovered",
    ]


def test_a_run_that_measured_nothing_is_an_error_and_a_pass_says_that_it_saw_no_gpu(machine):
    machine.env["CUDA_VISIBLE_DEVICES"] = ""
    assert "ERROR Nothing was measured: " in machine("measure", "--only", "gpu*", code=3).stdout
    record = machine.json("measure")
    assert record["last_good"] is None
    assert "baseline. No GPU was checked." in machine("show").stdout


def test_fail_on_warn_changes_only_the_exit_code_and_advice_names_the_run(machine):
    machine.script("work", "100 70")
    machine("measure", "--fail-on", "warn")
    output = machine("measure", "--set", "fail_on=warn", code=1).stdout
    record = machine.records.find("latest")
    assert (record.verdict, f"`rlperf baseline accept {record.id}`" in output) == ("warn", True)


def test_waiting_for_the_machine_ends_after_lock_wait(machine, monkeypatch):
    monkeypatch.setenv("RLPERF_LOCK", machine.env["RLPERF_LOCK"])
    with machine_lock("a stuck run", print):
        refusal = machine("measure", "--set", "lock_wait=0.3", code=3).stderr
    assert "still taken by a stuck run after 0.3 s" in refusal


@pytest.mark.parametrize(
    ("arguments", "code"), [([], 0), (["--json", "-"], 0), (["--only", "gpu*"], 3)]
)
def test_a_closed_pipe_keeps_the_verdicts_exit_code(arguments, code, machine):
    reader, writer = os.pipe()
    os.close(reader)
    environment = machine.env | {"CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": writer, "stderr": writer}
    done = subprocess.run(
        [*COMMAND, "measure", *arguments], cwd=machine.folder, env=environment, **pipes
    )
    os.close(writer)
    assert done.returncode == code
