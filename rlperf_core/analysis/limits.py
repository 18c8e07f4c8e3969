"""What the hardware allows at best: the PCIe path, and the card's data-sheet peak."""

import re

from rlperf_core.records.hardware import Gpu, Link
from rlperf_core.records.results import Measurement
from rlperf_core.records.run import Record

# Dense FP32 and BF16 TFLOP/s (FP32 accumulation) from NVIDIA's data sheets. Cards of about 70 W
# and laptop cards are left out: healthy ones stay far below their peak.
_PEAKS = {
    r"H100 (80GB HBM3|SXM.*)|H200": (66.9, 989.0),
    r"H100 PCIe": (51.2, 756.0),
    r"A100[- ].*": (19.5, 312.0),
    r"GeForce RTX 5090": (104.8, 209.5),
    r"GeForce RTX 5080": (56.3, 112.6),
    r"GeForce RTX 5060 Ti": (23.7, 47.4),
    r"GeForce RTX 4090": (82.6, 165.2),
    r"GeForce RTX 4080 SUPER": (52.2, 104.4),
    r"GeForce RTX 4080": (48.7, 97.5),
    r"GeForce RTX 3090": (35.6, 71.0),
}


def peak_tflops(gpu: Gpu, precision: str) -> float | None:
    name = (gpu.name or "").removeprefix("NVIDIA ")
    for pattern, (fp32, bf16) in _PEAKS.items():
        if re.fullmatch(pattern, name) and not gpu.mig_uuid:
            return {"fp32": fp32, "bf16": bf16, "fp16": bf16}.get(precision)
    return None


def link_under_load(gpu: Gpu, figure: Measurement) -> Link | None:
    """The card's link. A virtual machine may report one that the measured rate disproves."""
    link = (figure.conditions.link if figure.conditions else None) or gpu.pcie.under_load
    return link if link and figure.value <= 1.05 * link.limit else None


def narrow_bridge(gpu: Gpu, figure: Measurement) -> Link | None:
    link, bridge = link_under_load(gpu, figure), gpu.pcie.bridge
    real = link and bridge and figure.value / 1.05 <= bridge.limit < link.limit
    return bridge if real else None


def path_limit(gpu: Gpu, figure: Measurement) -> Link | None:
    return narrow_bridge(gpu, figure) or link_under_load(gpu, figure)


def gpu_of(record: Record, metric: str) -> Gpu | None:
    result = record.result_of(metric)
    return record.hardware.gpu(result.gpu) if result else None


def limit_of(record: Record, metric: str) -> tuple[float, str] | None:
    """The ceiling of a pinned copy or a matmul, and what sets it."""
    gpu, figure = gpu_of(record, metric), record.measurement(metric)
    if not gpu or not figure:
        return None
    if metric.endswith(".pinned") and (link := path_limit(gpu, figure)):
        return link.limit, f"PCIe {link}"
    if ".matmul." in metric and (peak := peak_tflops(gpu, metric.rpartition(".")[2])):
        return peak, "the card's peak"
    return None
