"""Tables of metrics and of hardware, which several reports share."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from rlperf_core.analysis.grid import FEWEST_CARDS, Grid
from rlperf_core.analysis.wording import count, listing, number, quantity
from rlperf_core.document import Table
from rlperf_core.records.hardware import Gpu, Hardware
from rlperf_core.records.run import IMPORTED, Metric, Record


def change(metric: Metric) -> str:
    return "" if metric.change is None else f"{metric.change:+.1%}"


def baseline(metric: Metric) -> str:
    return (
        ""
        if metric.baseline is None
        else number(metric.baseline) + " (other machines)" * metric.borrowed
    )


def metric_table(metrics: Mapping[str, Metric]) -> Table:
    rows = [
        (
            name,
            number(m.value),
            m.unit,
            baseline(m),
            change(m),
            m.verdict,
            "suspect" if m.suspect else "",
        )
        for name, m in metrics.items()
        if m.verdict
    ]
    return Table(("Metric", "Value", "Unit", "Baseline", "Change", "Verdict", ""), rows, "lrlrr")


def metric_tables(metrics: Mapping[str, Metric]) -> list[Table]:
    grid = Grid({name: metric for name, metric in metrics.items() if metric.verdict})
    return [grid.table(), metric_table({n: m for n, m in metrics.items() if grid.needs_a_row(n)})]


def _known(*parts: tuple[object, str]) -> str:
    """The parts whose value is known, each put into its template."""
    shown = (text.format(number(v) if isinstance(v, float) else v) for v, text in parts if v)
    return ", ".join(shown) or "unknown"


def _gpu_rows(gpu: Gpu) -> Iterator[tuple[str, str]]:
    name, pcie = f"gpu{gpu.index}", gpu.pcie
    yield (
        name,
        _known(
            (gpu.model, "{}"),
            (gpu.vram_gb, "{} GB"),
            (gpu.bus_id, "at {}"),
            (gpu.problem, "cannot be used: {}"),
            (not gpu.visible, "hidden by CUDA_VISIBLE_DEVICES"),
        ),
    )
    yield f"{name} driver", _known((gpu.driver, "{}"), (gpu.cuda, "CUDA up to {}"))
    yield (
        f"{name} limits",
        _known(
            (gpu.power_limit_w, "{} W"),
            (gpu.sm_max_mhz, "{} MHz"),
            (gpu.memory_max_mhz, "memory {} MHz"),
        ),
    )
    yield (
        f"{name} PCIe",
        _known(
            (pcie.under_load, "{} under load"),
            (not pcie.under_load and pcie.current, "{} now"),
            (pcie.max, "{} at most"),
            (pcie.slot, "slot {}"),
            (gpu.numa_node is not None and str(gpu.numa_node), "NUMA node {}"),
        ),
    )


def _card_facts(gpu: Gpu) -> dict[str, str]:
    """Those in which the cards of one machine are usually alike."""
    state = gpu.problem or "hidden by CUDA_VISIBLE_DEVICES" * (not gpu.visible)
    pcie = gpu.pcie
    return {
        "Model": _known((gpu.model, "{}"), (gpu.vram_gb, "{} GB"), (state, "{}")),
        "Limits": _known((gpu.power_limit_w, "{} W"), (gpu.sm_max_mhz, "{} MHz")),
        "PCIe": _known(
            (pcie.under_load, "{} under load"), (not pcie.under_load and pcie.max, "{} at most")
        ),
    }


def _card_grid(gpus: Sequence[Gpu]) -> Table:
    facts = [_card_facts(gpu) for gpu in gpus]
    counts = Counter(pair for each in facts for pair in each.items())
    usual = {name for (name, _), cards in counts.items() if cards > len(gpus) / 2}
    rows = [
        (
            f"gpu{gpu.index}",
            *(
                text + " (odd)" * (name in usual and counts[name, text] < len(gpus) / 2)
                for name, text in each.items()
            ),
            gpu.bus_id or "",
            "" if gpu.numa_node is None else str(gpu.numa_node),
        )
        for gpu, each in zip(gpus, facts, strict=True)
    ]
    return Table(("GPU", *facts[0], "Bus", "NUMA node"), rows)


def _rows_for_all(gpus: Sequence[Gpu], with_facts: bool) -> Iterator[tuple[str, str]]:
    for name in _card_facts(gpus[0]) if with_facts else ():
        cards: dict[str, list[str]] = {}
        for gpu in gpus:
            cards.setdefault(_card_facts(gpu)[name], []).append(f"gpu{gpu.index}")
        each = (
            f"{listing(who, 2) if len(who) < 3 else count(len(who), 'card')}: {text}"
            for text, who in cards.items()
        )
        yield f"GPUs: {name}", "; ".join(each)
    yield "GPU driver", _known((gpus[0].driver, "{}"), (gpus[0].cuda, "CUDA up to {}"))


def hardware_tables(hardware: Hardware) -> list[Table]:
    if len(hardware.gpus) < FEWEST_CARDS:
        return [hardware_table(hardware)]
    return [_card_grid(hardware.gpus), hardware_table(hardware, beside_grid=True)]


def hardware_table(hardware: Hardware, beside_grid: bool = False) -> Table:
    cpu, memory, disk, board = hardware.cpu, hardware.memory, hardware.disk, hardware.board
    shape = (
        (cpu.sockets, "socket"),
        (cpu.cores, "core"),
        (cpu.threads, "thread"),
        (cpu.numa_nodes, "NUMA node"),
    )
    rows = [row for gpu in hardware.gpus for row in _gpu_rows(gpu)]
    if len(hardware.gpus) >= FEWEST_CARDS:
        rows = list(_rows_for_all(hardware.gpus, not beside_grid))
    if not rows:
        rows.append(("GPU", hardware.gpu_error or "no NVIDIA GPU"))
    rows += [
        ("CPU", _known((cpu.model, "{}"), (cpu.virtual, "virtual"))),
        ("Topology", _known(*((n and count(n, noun), "{}") for n, noun in shape))),
        ("Usable CPUs", _known((cpu.usable, "{}"), (cpu.quota, "under a quota of {}"))),
        (
            "Memory",
            _known(
                (memory.total_gb, "{} GB"),
                (memory.usable_gb != memory.total_gb and memory.usable_gb, "{} GB usable"),
                (memory.shm_gb, "/dev/shm {} GB"),
            ),
        ),
        (
            "Board",
            _known(
                (board.vendor, "{}"),
                (board.name, "{}"),
                (board.product != board.name and board.product, "{}"),
            ),
        ),
        (
            "Disk",
            _known(
                (disk.model, "{}"),
                (disk.filesystem, "{}"),
                (disk.total_gb, "{} GB"),
                (disk.free_gb, "{} GB free"),
            ),
        ),
        (
            "Network",
            _known(
                (hardware.network.interface, "{}"),
                (
                    hardware.network.link_mbps and quantity(hardware.network.link_mbps, "Mb/s"),
                    "link {}",
                ),
            ),
        ),
        ("OS", _known((hardware.os.name, "{}"), (hardware.os.kernel, "Linux {}"))),
    ]
    return Table(("Part", "Details"), rows)


def specifications(record: Record) -> Table:
    """Another tool's output tells at most which GPUs there were."""
    if record.profile != IMPORTED:
        return hardware_table(record.hardware)
    rows = [(f"gpu{gpu.index}", gpu.name) for gpu in record.hardware.gpus if gpu.name]
    return Table(("Part", "Details"), rows)
