"""Controls for the scaling experiment: what this machine does to work that is not MuJoCo."""

from collections.abc import Iterator
from contextlib import contextmanager

from rlperf_core.benchmarks.physics.scaling import Scaling
from rlperf_core.harness.benchmark import Context, require
from rlperf_core.harness.sampling import Sampling, Workload


class Control(Scaling):
    requires = ("numpy",)
    judged = False

    def sampling(self, default: Sampling) -> Sampling:
        brief = {"min_seconds": default.min_seconds / 2, "max_seconds": default.max_seconds / 2}
        return super().sampling(default).model_copy(update=brief)


class Compute(Control):
    """Arithmetic that fits in a core's own cache, so processes share nothing but the CPU."""

    curve = "compute"
    unit: str = "GFLOP/s"

    @contextmanager
    def member(self, seed: int, context: Context) -> Iterator[Workload]:
        import numpy as np

        size = 64
        left, right, product = np.random.default_rng(seed).normal(size=(3, size, size))
        yield Workload(
            step=lambda: np.matmul(left, right, out=product),
            work=2 * size**3 / 1e9,
            check=lambda: require(
                np.allclose(product, np.einsum("ij,jk", left, right)), "the product is wrong"
            ),
        )


class Memory(Control):
    """Copies that miss every cache, so processes compete for the memory bus."""

    curve = "memory"
    unit: str = "GB/s"

    @contextmanager
    def member(self, seed: int, context: Context) -> Iterator[Workload]:
        import numpy as np

        hardware = context.hardware
        share = (hardware.memory.usable_gb or 8) * 1e9 / hardware.cpu.usable
        source = np.arange(int(min(64e6, share / 8)) // 8)
        target = np.zeros_like(source)
        yield Workload(
            step=lambda: np.copyto(target, source),
            work=source.nbytes / 1e9,
            check=lambda: require(np.array_equal(target, source), "the copied bytes differ"),
        )
