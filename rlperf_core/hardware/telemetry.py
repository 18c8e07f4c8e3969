"""Time series of the machine's state while a benchmark runs."""

import os
import threading
import time
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from statistics import median
from typing import Any

import psutil
import pynvml

from rlperf_core.hardware import cgroups
from rlperf_core.hardware.gpu import ask, nvml_handle, read_link, watts
from rlperf_core.hardware.load import Counters
from rlperf_core.hardware.sysroot import Sysroot
from rlperf_core.records.results import Conditions, Measurement, Telemetry

_INTERVAL = 0.25
# Where readings are slow, the interval grows until they take this share of one CPU.
_MAX_COST = 0.005
_THROTTLES = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal",
    0x40: "thermal",
    0x80: "power brake",
}
# A desktop compositor holds tens of MB; a CUDA context alone takes more than this.
_SMALLEST_GPU_JOB = 100e6


class Recorder:
    """Samples from the supervising process, so that the benchmark's own is left alone."""

    def __init__(self, cpus: Collection[int], handle: Any) -> None:
        self.telemetry = Telemetry()
        self.began = time.monotonic()
        self._cpus, self._handle = cpus, handle
        self._cpu_stat = cgroups.throttling_file(Sysroot())
        self._counters = Counters.read(cpus, self._cpu_stat)
        # Read before the benchmark starts: in a container NVML gives the host's process ids, so
        # ours cannot be told from others by id later.
        self._gpu_others = _gpu_jobs(handle) if handle is not None else []
        self._idle_traffic = _pcie_traffic(handle) if handle is not None else None

    def run(self, stop: threading.Event) -> None:
        spent = 0.0
        while not stop.wait(max(_INTERVAL, spent / _MAX_COST - (time.monotonic() - self.began))):
            self.sample()
            spent = time.thread_time()
        self.telemetry.cost = round(spent / (time.monotonic() - self.began), 5)

    def sample(self) -> None:
        counters = Counters.read(self._cpus, self._cpu_stat)
        row: dict[str, float | None] = {
            **counters.since(self._counters),
            "load": os.getloadavg()[0],
        }
        self._counters = counters
        if self._handle is not None:
            row |= _gpu_row(self._handle)
        self.telemetry.seconds.append(round(counters.at - self.began, 3))
        for name, value in row.items():
            rounded = None if value is None else round(value, 3)
            self.telemetry.series.setdefault(name, []).append(rounded)

    def annotate(self, figure: Measurement) -> None:
        """Add what the GPU did while `figure` was sampled to its conditions."""
        if self._handle is None or figure.window is None:
            return
        (start, end), times = figure.window, self.telemetry.seconds

        def during(name: str, around: bool = False) -> list[float]:
            """Where readings are too sparse to fall into the window, those on either side count."""
            first, last = bisect_left(times, start), bisect_right(times, end)
            if around or first == last:
                first, last = max(0, first - 1), last + 1
            return [v for v in self.telemetry.series.get(name, [])[first:last] if v is not None]

        state = figure.conditions = figure.conditions or Conditions()
        state.sm_mhz = median(clocks) if (clocks := during("sm_mhz")) else None
        state.power_w = median(power) if (power := during("power_w")) else None
        state.temperature_c = max(during("temperature_c"), default=None)
        state.replays = (
            int(replays[-1] - replays[0]) if (replays := during("replays", around=True)) else None
        )
        masks = during("throttle_mask")
        seen = Counter(
            name
            for mask in masks
            for name in {name for bit, name in _THROTTLES.items() if int(mask) & bit}
        )
        state.throttles = sorted(name for name, count in seen.items() if count * 4 >= len(masks))
        state.gpu_others = self._gpu_others
        if not self._gpu_others and max(during("gpu_processes"), default=0) > 1:
            state.gpu_others = ["a process that started during the benchmark"]
        state.idle_pcie_gb_s = self._idle_traffic


@contextmanager
def recording(cpus: Collection[int], gpu: int | None) -> Iterator[Recorder]:
    with nullcontext() if gpu is None else nvml_handle(gpu) as handle:
        recorder, stop = Recorder(cpus, handle), threading.Event()
        thread = threading.Thread(target=recorder.run, args=(stop,), daemon=True)
        thread.start()
        try:
            yield recorder
        finally:
            stop.set()
            thread.join(5)


def _gpu_row(handle: Any) -> dict[str, float | None]:
    link = read_link(handle)
    mask = ask("DeviceGetCurrentClocksEventReasons", handle)
    if mask is None:  # Drivers before 535 know only the older name.
        mask = ask("DeviceGetCurrentClocksThrottleReasons", handle)
    return {
        "sm_mhz": ask("DeviceGetClockInfo", handle, pynvml.NVML_CLOCK_SM),
        "memory_mhz": ask("DeviceGetClockInfo", handle, pynvml.NVML_CLOCK_MEM),
        "temperature_c": ask("DeviceGetTemperature", handle, pynvml.NVML_TEMPERATURE_GPU),
        "power_w": watts(ask("DeviceGetPowerUsage", handle)),
        "throttle_mask": mask,
        "link_gen": link.gen if link else None,
        "link_width": link.width if link else None,
        "replays": ask("DeviceGetPcieReplayCounter", handle),
        "gpu_processes": len(_gpu_processes(handle)),
    }


def _gpu_processes(handle: Any) -> list[Any]:
    running = ask("DeviceGetComputeRunningProcesses", handle) or []
    return [p for p in running if p.usedGpuMemory is None or p.usedGpuMemory >= _SMALLEST_GPU_JOB]


def _gpu_jobs(handle: Any) -> list[str]:
    jobs = []
    for process in _gpu_processes(handle):
        label = f"pid {process.pid}"
        with suppress(psutil.Error):
            label = f"{psutil.Process(process.pid).name()} ({label})"
        held = f" holding {process.usedGpuMemory / 1e9:.1f} GB" if process.usedGpuMemory else ""
        jobs.append(label + held)
    return jobs


def gpu_users(index: int, mig_uuid: str | None = None) -> list[str]:
    """Who is using a GPU now. Of a partitioned one, only our own slice counts."""
    with nvml_handle(index) as handle:
        handle = ask("DeviceGetHandleByUUID", mig_uuid) if mig_uuid else handle
        if handle is None:
            return []
        # A container may not see other containers' processes, but it sees their load.
        load = ask("DeviceGetUtilizationRates", handle)
        return _gpu_jobs(handle) or ([f"{load.gpu}% load"] if load and load.gpu >= 30 else [])


def _pcie_traffic(handle: Any) -> float | None:
    counters = (pynvml.NVML_PCIE_UTIL_TX_BYTES, pynvml.NVML_PCIE_UTIL_RX_BYTES)
    kilobytes = [ask("DeviceGetPcieThroughput", handle, counter) for counter in counters]
    return None if None in kilobytes else round(max(kilobytes) / 1e6, 2)
