"""Memory bandwidth of the GPU and of the host."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import Field

from rlperf_core.benchmarks.lowlevel.transfer import MIB
from rlperf_core.harness.benchmark import Benchmark, Context, require
from rlperf_core.harness.sampling import Workload
from rlperf_core.records.results import Stage


class GpuMemory(Benchmark):
    """A copy inside GPU memory, counting bytes read and bytes written as data sheets do."""

    requires = ("torch",)
    stage: Stage = "lowlevel"
    unit: str = "GB/s"
    mebibytes: int = Field(1024, ge=1)

    @contextmanager
    def prepare(self, case: str, context: Context) -> Iterator[Workload]:
        import torch

        from rlperf_core.benchmarks.devices import open_device, timer_for

        device = open_device(self, context)
        source = torch.randint(1, 2**62, (self.mebibytes * MIB // 8,), device=device)
        target = torch.zeros_like(source)
        yield Workload(
            step=lambda: target.copy_(source),
            work=2 * self.mebibytes * MIB / 1e9,
            check=lambda: require(torch.equal(target, source), "the copied bytes differ"),
            timer=timer_for(device),
        )


class HostMemory(Benchmark):
    """A one-thread copy between two buffers larger than the caches, counting bytes copied."""

    requires = ("numpy",)
    setup_seconds = 1.5
    stage: Stage = "lowlevel"
    unit: str = "GB/s"
    mebibytes: int = Field(256, ge=1)

    @contextmanager
    def prepare(self, case: str, context: Context) -> Iterator[Workload]:
        import numpy as np

        source = np.arange(self.mebibytes * MIB // 8)
        target = np.zeros_like(source)
        yield Workload(
            step=lambda: np.copyto(target, source),
            work=source.nbytes / 1e9,
            check=lambda: require(np.array_equal(target, source), "the copied bytes differ"),
        )
