"""One rule for each known cause. A rule speaks only when a measurement supports it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from rlperf_core.analysis import limits
from rlperf_core.analysis.health import is_contended
from rlperf_core.analysis.thresholds import is_bandwidth
from rlperf_core.analysis.wording import listing, quantity
from rlperf_core.records.hardware import Gpu
from rlperf_core.records.results import Conditions, Measurement
from rlperf_core.records.run import Cause, Record

# Facts that cannot slow a benchmark, and those that matter only to benchmarks with these words.
_IRRELEVANT = ("prefect", "mlflow")
_ONLY_FOR = {
    "mujoco": "mujoco|custom",
    "envpool": "envpool|custom",
    "gymnasium|ale-py|opencv.*": "^rl|atari|custom",
    "vmas|benchmarl|torchrl|tensordict": "mappo|custom",
    "driver|CUDA|GPUs|gpu.*|nvidia.*": "^gpu|cuda|custom",
    "disk|file system": "^disk|custom",
    "torch": "^gpu|matmul|^rl|reference|custom",
}


@dataclass(frozen=True)
class Case:
    """One troubled metric, and the last run in which it was fine."""

    name: str
    record: Record
    figure: Measurement
    gpu: Gpu | None
    good: Record | None

    @property
    def now(self) -> Conditions:
        return self.figure.conditions or Conditions()

    @property
    def then(self) -> Conditions:
        figure = self.good.measurement(self.name) if self.good else None
        return (figure.conditions if figure else None) or Conditions()

    @property
    def is_transfer(self) -> bool:
        return self.gpu is not None and is_bandwidth(self.name)


# A rule gives how strongly the evidence points at its cause, from 0 to 1.
Verdict = tuple[float, Cause] | None


def _cause(strength: float, kind: str, title: str, evidence: str, action: str) -> Verdict:
    return strength, Cause(kind=kind, title=title, evidence=evidence, action=action)


def trained_down(case: Case) -> Verdict:
    link = limits.link_under_load(case.gpu, case.figure) if case.gpu and case.is_transfer else None
    if not case.gpu or not link:
        return None
    before, best, slot = case.then.link, case.gpu.pcie.max, case.gpu.pcie.slot
    if before and link.limit < before.limit:
        evidence = f"under load it is {link}; in the last good run it was {before}"
    elif best and (link.gen < min(best.gen, (slot or best).gen) or link.width * 4 <= best.width):
        evidence = f"under load it is {link}, and the card can do {best}"
    else:
        return None
    # If the copies fill what is left of the link, the link is the whole story.
    return _cause(
        0.95 if case.figure.value >= 0.55 * link.limit else 0.6,
        "link",
        "the PCIe link trained down",
        evidence,
        "Reseat the card and its riser, and check the slot's speed in the BIOS. If the machine is "
        "rented, send the host this report or move.",
    )


def bridge(case: Case) -> Verdict:
    narrow = limits.narrow_bridge(case.gpu, case.figure) if case.gpu and case.is_transfer else None
    if not narrow or case.figure.value < 0.55 * narrow.limit:
        return None
    return _cause(
        0.9,
        "bridge",
        "a narrow bridge upstream",
        f"a hop above the slot is {narrow}, which carries at most {narrow.limit:.1f} GB/s",
        "Move the card to a slot that is wired to the CPU.",
    )


def link_errors(case: Case) -> Verdict:
    if not case.is_transfer or (case.now.replays or 0) < 20:  # Healthy links replay now and then.
        return None
    return _cause(
        0.7,
        "replays",
        "errors on the PCIe link",
        f"{case.now.replays} packets were replayed while it was measured",
        "Reseat the card, and replace its riser.",
    )


def other_gpu_user(case: Case) -> Verdict:
    traffic = case.now.idle_pcie_gb_s or 0
    seen = [f"the GPU also ran {listing(case.now.gpu_others)}"] if case.now.gpu_others else []
    if traffic >= 1:
        seen.append(f"its link carried {traffic:.1f} GB/s before the benchmark began")
    if not seen or "during_rl" in case.name:
        return None
    return _cause(
        0.9 if traffic >= 1 or not case.then.gpu_others else 0.4,
        "gpu_process",
        "another process on the GPU or its bus",
        "; ".join(seen),
        "Find it with nvidia-smi, and run again once it has ended.",
    )


def wrong_node(case: Case) -> Verdict:
    if not case.gpu or not case.is_transfer:
        return None
    rates = {
        int(match[1]): figure.value
        for result in case.record.rechecks
        for name, figure in result.measurements.items()
        if (match := re.fullmatch(rf"gpu{case.gpu.index}\.node(\d+)\.h2d\.pinned", name))
    }
    best, home = max(rates, key=rates.__getitem__, default=None), case.gpu.numa_node
    usable = case.record.hardware.cpu.allowed_by_node()
    if (
        best is not None
        and rates[best] >= 1.25 * min(rates.values())
        and rates[best] >= 1.2 * case.figure.value
    ):
        strength, node = 0.92, best
        evidence = "copies ran at " + listing(
            [f"{r:.1f} GB/s from node {n}" for n, r in rates.items()], 8
        )
    elif home is not None and usable and home not in usable:
        strength, node = 0.65, home
        evidence = f"the GPU is on node {home}, and this process may use no CPU there"
    else:
        return None
    action = (
        f"Start jobs with numactl --cpunodebind={node} --membind={node}, or ask for CPUs there."
    )
    return _cause(strength, "numa", "the wrong NUMA node", evidence, action)


def host_memory(case: Case) -> Verdict:
    pinned = case.record.metrics.get(case.name.replace("pageable", "pinned"))
    if case.name.endswith(".pageable") and pinned and pinned.verdict in ("ok", "improved"):
        evidence = (
            f"pageable copies fell, while pinned ones held at {quantity(pinned.value, pinned.unit)}"
        )
    elif (case.now.swapped_mb or 0) >= 50:
        evidence = f"{case.now.swapped_mb:.0f} MB were swapped while it was measured"
    else:
        return None
    action = "Look for swapping, memory-heavy neighbours, or a lost memory channel."
    return _cause(0.75, "host_memory", "a host-memory problem", evidence, action)


def gpu_throttling(case: Case) -> Verdict:
    now, gpu = case.now, case.gpu
    if not gpu or case.is_transfer:
        return None
    clock = f"; the clock was {now.sm_mhz:.0f} MHz" if now.sm_mhz else ""
    clock += (
        f" against {case.then.sm_mhz:.0f} in the last good run"
        if clock and case.then.sm_mhz
        else ""
    )
    earlier = case.good.hardware.gpu(gpu.index) if case.good else None
    usual = (earlier.power_limit_w if earlier else None) or gpu.default_power_limit_w
    if "thermal" in now.throttles:
        heat = f" at {now.temperature_c:.0f} °C" if now.temperature_c else ""
        action = "Check the fans, the dust and the airflow."
        return _cause(
            0.9, "thermal", "thermal throttling", f"the GPU slowed itself{heat}{clock}", action
        )
    if usual and gpu.power_limit_w and gpu.power_limit_w < 0.95 * usual:
        evidence = f"the limit is {gpu.power_limit_w:.0f} W, not {usual:.0f} W{clock}"
        action = f"Restore it with nvidia-smi -i {gpu.index} -pl {usual:.0f}."
        strength = 0.9 if "power cap" in now.throttles else 0.5
        return _cause(strength, "power_limit", "a lowered power limit", evidence, action)
    # Every healthy card reaches its power cap in a matmul; it matters only if the clock fell too.
    slower = now.sm_mhz and case.then.sm_mhz and now.sm_mhz < 0.95 * case.then.sm_mhz
    if set(now.throttles) - {"power cap"} or (now.throttles and slower):
        evidence = f"the GPU reported: {listing(now.throttles)}{clock}"
        return _cause(
            0.8, "power", "power throttling", evidence, "Check the power supply and its cables."
        )
    if slower:
        action = "Undo locked clocks with nvidia-smi -rgc."
        return _cause(0.6, "clock", "a lower GPU clock", clock.removeprefix("; "), action)
    return None


def cpu_contention(case: Case) -> Verdict:
    now, cpu = case.now, case.record.hardware.cpu
    cpus, others = len(cpu.allowed) or cpu.usable, now.other_cpus or 0
    if (now.steal or 0) >= 0.05:
        evidence = f"the hypervisor took {now.steal:.0%} of the CPU time for other guests"
        return _cause(
            0.8, "cpu_steal", "CPU contention on the host", evidence, "Move to a less crowded host."
        )
    contended = is_contended(now, cpus)
    if not contended and others - (case.then.other_cpus or 0) < max(0.5, 0.2 * cpus):
        return None
    evidence = f"other processes used {others:.1f} of {cpus} CPUs"
    evidence += f", above all {now.busiest_other}" if now.busiest_other else ""
    evidence += (
        f"; the benchmark waited for a CPU {now.waiting:.0%} of the time" if now.waiting else ""
    )
    strength = (0.85 if contended else 0.5) - 0.3 * (
        case.name.endswith("pinned") or case.name.startswith("disk")
    )
    return _cause(
        strength,
        "cpu_contention",
        "CPU contention",
        evidence,
        "Run again when that work has ended.",
    )


def cpu_quota(case: Case) -> Verdict:
    cpu = case.record.hardware.cpu
    if case.name.startswith(("gpu", "disk")):
        return None
    if case.good and cpu.usable < case.good.hardware.cpu.usable:
        evidence = (
            f"{cpu.usable} CPUs are usable; the last good run had {case.good.hardware.cpu.usable}"
        )
    elif (case.now.throttled or 0) - (case.then.throttled or 0) >= 0.2:
        evidence = f"the cgroup was stopped in {case.now.throttled:.0%} of its quota periods"
    else:
        return None
    return _cause(
        0.85, "cpu_quota", "a CPU quota", evidence, "Raise the container's or the job's CPU limit."
    )


def changed(case: Case) -> Verdict:
    def matters(fact: str) -> bool:
        scope = next((s for facts, s in _ONLY_FOR.items() if re.fullmatch(facts, fact)), "")
        return fact not in _IRRELEVANT and bool(re.search(scope, case.name))

    if not (relevant := [str(change) for change in case.record.changes if matters(change.fact)]):
        return None
    return _cause(
        0.55,
        "change",
        "a change since the last good run",
        listing(relevant, 6),
        "Undo it to see whether the rate returns, or keep it with `rlperf baseline accept`.",
    )


RULES: tuple[Callable[[Case], Verdict], ...] = (
    trained_down,
    bridge,
    link_errors,
    other_gpu_user,
    wrong_node,
    host_memory,
    gpu_throttling,
    cpu_contention,
    cpu_quota,
    changed,
)
