import tarfile
import time

import pynvml
import pytest

import fake_nvml
from builders import gpu, link, run
from rlperf_core.hardware import pcie
from rlperf_core.hardware.discovery import discover, machine_name
from rlperf_core.hardware.telemetry import recording
from rlperf_core.records.results import Measurement
from rlperf_core.records.summary import Summary


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("intel-hybrid-i7-1370p", ("13th Gen Intel(R) Core(TM) i7-1370P", 1, 14, 20, 1, 20)),
        ("arm-kunpeng920-2s", ("HiSilicon Kunpeng 920", 2, 128, 128, 4, 128)),
        ("offline-cpu0-node0", ("Intel(R) Xeon(R) CPU E5-2680 v3 @ 2.50GHz", 2, 17, 17, 1, 17)),
        ("slurm-cgroup2-cpuset", ("AMD Opteron(tm) Processor 6134", 4, 32, 32, 8, 6)),
    ],
)
def test_captured_hosts_are_read_rightly(host, expected, data, machine):
    with tarfile.open(data / f"hosts/{host}.tar.bz2") as archive:
        archive.extractall(machine.folder / "host", filter="tar")
    found = machine.json("hardware", "--sysroot", next((machine.folder / "host").iterdir()))
    keys = ("model", "sockets", "cores", "threads", "numa_nodes", "usable")
    assert tuple(found["cpu"][key] for key in keys) == expected
    assert found["gpus"] == []
    assert found["os"]["hostname"] is None


HOST = {"sys/devices/system/cpu/online": "0-15", "proc/meminfo": "MemTotal: 62500000 kB"}
V2 = {"proc/mounts": "x /sys/fs/cgroup cgroup2 rw 0 0", "proc/self/cgroup": "0::/a/b"}
V1 = {
    "proc/self/mountinfo": "1 0 0:1 /docker/x /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "2 0 0:2 /docker/x /cg/mem rw - cgroup cgroup rw,memory",
    "proc/self/cgroup": "3:cpu,cpuacct:/docker/x\n2:memory:/docker/x",
    "cg/cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("files", "usable", "memory"),
    [
        (
            {
                **V2,
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
                "sys/fs/cgroup/a/b/memory.max": "max",
            },
            16,
            64,
        ),
        (
            {
                **V2,
                "sys/fs/cgroup/a/b/cpu.max": "800000 100000",
                "sys/fs/cgroup/a/cpu.max": "250000 100000",
            },
            2,
            64,
        ),
        (
            {
                **V2,
                "sys/fs/cgroup/cpu.max": "50000 100000",
                "sys/fs/cgroup/memory.max": "2000000000",
            },
            1,
            2,
        ),
        (
            {
                **V1,
                "cg/cpu/cpu.cfs_quota_us": "400000",
                "cg/mem/memory.limit_in_bytes": "8000000000",
            },
            4,
            8,
        ),
        (
            {
                **V1,
                "cg/cpu/cpu.cfs_quota_us": "-1",
                "cg/mem/memory.limit_in_bytes": "9223372036854771712",
            },
            16,
            64,
        ),
        ({"proc/self/status": "Cpus_allowed_list:\t4-6"}, 3, 64),
    ],
)
def test_limits_come_from_the_tightest_cgroup_or_the_affinity(files, usable, memory, tmp_path):
    found = discover(tmp_path, tree(tmp_path, HOST | files))
    assert (found.cpu.usable, found.memory.usable_gb) == (usable, memory)


def test_what_cannot_be_read_stays_unknown(tmp_path):
    found = discover(tmp_path, tmp_path)
    assert (found.cpu.model, found.cpu.cores, found.cpu.numa_nodes, found.cpu.usable) == (
        None,
        None,
        None,
        1,
    )
    assert found.memory.total_gb is None


def test_the_slot_and_the_narrowest_bridge_come_from_sysfs(tmp_path):
    path, files = "sys/devices/pci0000:00", {}
    for device, speed, width in (
        ("00:01.0", "8.0", 4),
        ("01:00.0", "16.0", 16),
        ("02:00.0", "16.0", 16),
    ):
        path += f"/0000:{device}"
        files |= {f"{path}/{kind}_link_width": str(width) for kind in ("max", "current")}
        files[f"{path}/max_link_speed"] = f"{speed} GT/s PCIe"
    tree(
        tmp_path,
        files
        | {f"{path}/vendor": "0x10de", f"{path}/class": "0x030000", f"{path}/numa_node": "-1"},
    )
    (tmp_path / "sys/bus/pci/devices").mkdir(parents=True)
    (tmp_path / "sys/bus/pci/devices/0000:02:00.0").symlink_to(tmp_path / path)
    [found] = discover(tmp_path, tmp_path).gpus
    assert (found.pcie.slot, found.pcie.bridge, found.numa_node) == (link(4, 16), link(3, 4), None)


def test_nvml_facts_are_read_and_missing_ones_stay_unknown(monkeypatch, tmp_path):
    fake_nvml.install(monkeypatch, [fake_nvml.card(), {"Name": "Bare"}])
    full, bare = discover(tmp_path).gpus
    assert (full.vram_gb, full.cuda, full.power_limit_w, full.bus_id) == (
        17.171,
        "13.2",
        320,
        "0000:01:00.0",
    )
    assert (full.pcie.current, full.pcie.max, full.pcie.under_load) == (
        link(1, 16),
        link(4, 16),
        None,
    )
    assert (bare.name, bare.vram_gb, bare.pcie.max) == ("Bare", None, None)


@pytest.mark.parametrize(
    ("setting", "visible"), [("1", [1]), ("GPU-0a", [0]), ("1,0", [0, 1]), ("", []), ("-1,0", [])]
)
def test_cuda_visible_devices_hides_gpus(setting, visible, monkeypatch, tmp_path):
    fake_nvml.install(monkeypatch, [fake_nvml.card(0), fake_nvml.card(1)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [found.index for found in discover(tmp_path).visible_gpus] == visible


def test_a_partitioned_gpu_is_measured_on_its_visible_slice(monkeypatch, tmp_path):
    slices = [{"UUID": f"MIG-{n}", "Name": f"H100 MIG {n}g"} for n in (3, 1)]
    mig = {"MigMode": [1, 1], "MaxMigDeviceCount": 2, "MigDeviceHandleByIndex": slices.__getitem__}
    fake_nvml.install(monkeypatch, [fake_nvml.card(**mig)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    assert [(g.mig_uuid, g.mig_name) for g in discover(tmp_path).visible_gpus] == [
        ("MIG-1", "H100 MIG 1g")
    ]


@pytest.mark.parametrize(
    ("error", "on_bus", "said"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, [], None),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, ["0000:01:00.0"], "driver does not answer"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, [], "different versions"),
    ],
)
def test_a_gpu_without_a_working_driver_is_an_error(error, on_bus, said, monkeypatch, tmp_path):
    fake_nvml.install(monkeypatch, [], init_error=error)
    monkeypatch.setattr(pcie, "nvidia_bus_ids", lambda system: on_bus)
    problem = discover(tmp_path).gpu_error
    assert said in problem if said else problem is None


def test_the_machine_name_survives_software_and_link_changes_and_a_lost_gpu():
    first = run({}, gpus=[gpu(0), gpu(1)])
    first.machine = machine_name(first.hardware)
    moved = run({}, gpus=[gpu(0, driver="999", load=(1, 4)), gpu(1)]).hardware
    moved.os.hostname, moved.cpu.usable = "new-container", 2
    assert machine_name(moved) == first.machine
    moved.gpus.pop()
    assert machine_name(moved) != first.machine
    assert machine_name(moved, [Summary.of(first)]) == first.machine
    moved.gpus[0].uuid = "GPU-elsewhere"
    assert machine_name(moved, [Summary.of(first)]) != first.machine


def test_telemetry_sums_up_the_gpu_and_ignores_a_desktop(monkeypatch):
    others = [fake_nvml.process(4_000_001, 25), fake_nvml.process(4_000_002, 3000)]
    card = fake_nvml.card(
        ClockInfo=1200,
        Temperature=88,
        CurrentClocksEventReasons=0x24,
        PcieReplayCounter=4,
        ComputeRunningProcesses=others,
    )
    fake_nvml.install(monkeypatch, [card])
    with recording([0], gpu=0) as recorder:
        while not recorder.telemetry.seconds:
            time.sleep(0.05)
    figure = Measurement(value=1, unit="", window=(0, 1000))
    recorder.annotate(figure)
    state = figure.conditions
    assert (state.sm_mhz, state.temperature_c, state.replays, state.power_w) == (1200, 88, 0, None)
    assert state.throttles == ["power cap", "thermal"]
    assert state.gpu_others == ["pid 4000002 holding 3.0 GB"]
