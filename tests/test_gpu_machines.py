"""`rlperf measure` on simulated machines. Each runs only what its verdict needs."""

import pytest

from driving import eventually
from simulation import machines
from simulation.machines import H100, RTX_3060, RTX_4090, T4, changed, slowed

pytestmark = pytest.mark.slow

ONE_PRODUCT = ["--set", "benchmarks.gpu*.matmul.precisions=['fp16']"]
PINNED_ONLY = ["--set", "benchmarks.gpu*.h2d.pageable=false"]


def measure(machine, *only, code=0):
    options = [word for glob in only for word in ("--only", glob)]
    done = machine("measure", *options, *ONE_PRODUCT, *PINNED_ONLY, code=code)
    return machine.records.find("latest"), done.stdout


def baselines(machine):
    return machine.json("baseline", "show")["metrics"]


@pytest.mark.parametrize(
    ("name", "only", "said"),
    [
        ("h100", ["gpu0.matmul", "gpu0.h2d"], "start the baseline"),
        ("h100x8", ["gpu[07].h2d"], "2 metrics"),
        ("mig", ["gpu0.matmul"], "1 metric"),
        ("wsl", ["gpu0.matmul", "gpu0.h2d"], "2 metrics"),
        ("gh200", ["gpu0.h2d"], "370"),
        ("gb10", ["gpu0.h2d"], "58"),
        ("rdp", ["gpu0.memory"], "390"),
        ("vm_gen4", ["gpu0.h2d"], "can do PCIe Gen5 x16, and the host gives it Gen4 x16"),
        ("p5", ["gpu0.h2d"], "a bridge above the slot is Gen4 x8"),
        ("second_slot", ["gpu[01].h2d"], "gpu1: the card can do PCIe Gen4 x16, and the slot gives"),
        ("gen3_host", ["gpu0.h2d"], "can do PCIe Gen4 x16, and the slot gives it Gen3 x16"),
        ("5060ti_claims_x16", ["gpu0.h2d"], "13.4"),
        ("board_limit", ["gpu0.matmul"], "1 metric"),
        ("guest_with_four", ["gpu[03].memory"], "6 of their 12 NVLinks up"),
        ("garbled_name", ["gpu0.memory"], "390"),
        ("one_of_eight", ["gpu*.memory"], "1 metric"),
        ("one_of_eight_opens", ["gpu*.memory"], "gpu5.memory"),
        ("old_driver", ["gpu0.matmul"], "1 metric"),
    ],
)
def test_a_healthy_machine_passes(name, only, said, machine):
    record, output = measure(machine.simulate(name), *only)
    assert (record.verdict, record.findings) == ("pass", [])
    assert said in output
    assert not any(metric.suspect for metric in record.metrics.values())
    if name == "garbled_name":
        assert (record.hardware.gpus[0].name, record.hardware.gpus[0].vram_gb) == (None, 17.103)
    if name == "old_driver":
        assert record.measurement("gpu0.matmul.fp16").conditions.throttles == ["power cap"]


@pytest.mark.parametrize(
    ("name", "cause", "remedy"),
    [
        ("nodevices", "the driver lists no device", "dmesg"),
        ("no_driver", "its driver does not answer", "Install the driver"),
        ("driver_mismatch", "have different versions", "Reboot"),
        ("lost", "gpu1 is lost: it has fallen off the bus", "Reboot"),
        ("lost_late", "gpu1 is lost: it has fallen off the bus", "Reboot"),
        ("needs_reset", "gpu0 needs a reset", "--gpu-reset"),
        ("mig_empty", "in MIG mode, but has no slice", "-mig 0"),
    ],
)
def test_an_unreachable_card_is_an_error_with_its_cause_and_remedy(name, cause, remedy, machine):
    card = "gpu1" if "lost" in name else "gpu0"
    record, output = measure(machine.simulate(name, cuda=False), card, code=3)
    headline = next(line for line in output.splitlines() if line.startswith("ERROR"))
    assert (record.verdict, cause in headline, remedy in headline) == ("error", True, True)
    assert (
        f'errors="{len(record.benchmarks)}"'
        in (machine.records.folder(record.id) / "junit.xml").read_text()
    )


@pytest.mark.parametrize("hardware", ["lost", machines.machine(H100, changed(H100, uncorrected=3))])
def test_a_bad_card_that_the_run_does_not_use_leaves_its_verdict_alone(hardware, machine):
    assert measure(machine.simulate(hardware), "gpu0.memory")[0].verdict == "pass"


@pytest.mark.parametrize(
    ("name", "only", "verdict", "cause", "said"),
    [
        ("5060ti_slow", "gpu0.h2d", "fail", "link", "under load it is Gen2 x8"),
        ("x1", "gpu0.h2d", "fail", "link", "Reseat the card"),
        ("gen2_host", "gpu0.h2d", "fail", "link", "its host holds it to Gen2 x8"),
        ("gen2_guest", "gpu0.h2d", "fail", "link", "and the card can do Gen4 x8"),
        ("dead_fabric", "gpu0.memory", "fail", "fabric", "nvidia-fabricmanager"),
        ("one_x8", "gpu2.h2d", "warn", "link", "The PCIe link of gpu2"),
        ("hot", "gpu0.matmul", "fail", "thermal", "at 92 °C"),
        ("b200_brake", "gpu0.matmul", "fail", "power_brake", "power supply"),
        ("capped", "gpu0.memory", "warn", "power_limit", "300 W, where its default is 700 W"),
        ("locked", "gpu0.matmul", "warn", "clock", "900 of 1980 MHz"),
        ("shared", "gpu0.memory", "warn", "gpu_process", "pid 4100000 holding 30.0 GB"),
        ("ecc", "gpu0.memory", "fail", "ecc", "a row remap failed"),
        ("corrupt", "gpu0.matmul", "fail", "corruption", "at row 5, column 7"),
        ("corrupt_later", "gpu0.matmul", "fail", "corruption", "product was repeated"),
        ("stuck_bit", "gpu0.memory", "fail", "corruption", "of a copy within its memory differ"),
    ],
)
def test_a_sick_machine_is_named_on_its_first_run_and_starts_no_baseline(
    name, only, verdict, cause, said, machine
):
    record, output = measure(machine.simulate(name), only, code=int(verdict == "fail"))
    assert (record.verdict, record.findings[0].causes[0].kind) == (verdict, cause)
    assert said in output
    assert "could not run" not in output
    assert ("No baseline starts here" in output) == bool(record.metrics)
    assert baselines(machine) == {}


def test_a_hidden_bridge_only_warns_and_a_guest_is_not_told_to_reseat(machine):
    record, output = measure(machine.simulate("p5_hidden"), "gpu0.h2d")
    assert record.verdict == "warn"
    assert "bridge may be hidden" in output
    assert "Ask the provider" in output


def test_history_follows_the_card_when_the_numbers_change(machine):
    first, _ = measure(machine.simulate("mixed"), "gpu*.memory")
    record, output = measure(machine.simulate("mixed_renumbered"), "gpu*.memory")
    assert (record.verdict, record.machine) == ("pass", first.machine)
    assert [m.baseline for m in record.metrics.values()] == pytest.approx([330, 900])
    assert "power limit" not in output
    assert "critical" not in machine("compare", first.id, record.id).stdout

    record, output = measure(machine.simulate(machines.machine(RTX_4090)), "gpu*.memory")
    assert (record.verdict, record.metrics["gpu0.memory"].baseline_runs) == ("warn", 2)
    assert record.metrics["gpu0.memory"].baseline == pytest.approx(900)
    assert "A GPU is missing" in output
    assert RTX_3060["name"] in output


def test_an_accepted_limit_is_normal_for_runs_and_for_health(machine):
    measure(machine.simulate("capped"), "gpu0.memory")
    machine("baseline", "accept")
    record, _ = measure(machine, "gpu0.memory")
    assert (record.verdict, record.metrics["gpu0.memory"].verdict) == ("pass", "ok")
    assert machine.json("health")["verdict"] == "pass"
    machine.change_card(0, limit_mw=200_000)
    assert machine.json("health")["verdict"] == "warn"


def test_what_rises_during_a_run_is_a_finding_and_nvml_announces_xids(machine):
    machine.simulate("h100")
    options = ["--only", "gpu0.memory", "--set", "sampling.min_seconds=2"]
    with machine.background("measure", *options) as (process, output):
        eventually(lambda: list((machine.folder / "simulated").glob("context.*")))
        machine.change_card(0, uncorrected=2, replays=5000, xids=[48])
        assert process.wait(60) == 1
    assert "2 of them during the run" in output()
    assert "4,991 replays during the run" in output()
    assert "Xid 48, a double-bit memory error, during the run" in output()


@pytest.mark.parametrize("call_sleeps", [0, 0.05])
def test_each_figure_gets_two_readings_from_a_slow_driver(call_sleeps, machine):
    hot = slowed(T4, 1, loaded={"reasons": machines.HOT})
    machine.simulate(machines.machine(hot, call_seconds=0.05, call_sleeps=call_sleeps))
    (machine.folder / "rlperf.toml").write_text('[benchmarks."gpu*"]\nmebibytes = 16')
    machine("measure", "--profile", "quick", "--only", "gpu0.h2d", code=1)
    figures = machine.records.find("latest").benchmarks[0].measurements.values()
    assert [figure.conditions.readings >= 2 for figure in figures] == [True, True]
