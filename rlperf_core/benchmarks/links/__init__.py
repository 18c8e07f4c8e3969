"""Bandwidth between GPUs."""

from rlperf_core.benchmarks.links.all_reduce import AllReduce
from rlperf_core.benchmarks.links.peer_copy import PeerCopy
from rlperf_core.harness.benchmark import Benchmark
from rlperf_core.records.hardware import Hardware


def link_benchmarks(hardware: Hardware) -> list[Benchmark]:
    gpus = tuple(gpu.index for gpu in hardware.visible_gpus if not gpu.mig_uuid)
    return [PeerCopy(name="links.copy", gpus=gpus), AllReduce(name="links.all_reduce", gpus=gpus)]
