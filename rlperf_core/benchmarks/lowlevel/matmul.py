"""Dense matrix products."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pydantic import Field

from rlperf_core.harness.benchmark import Benchmark, Context, require
from rlperf_core.harness.meter import Meter
from rlperf_core.harness.sampling import Sampling, Workload
from rlperf_core.records.results import Measurement, Stage

if TYPE_CHECKING:
    from torch import Tensor

# The dtype, and the relative error allowed. FP32's bound is below TF32's error of about 3e-4, so
# that TF32 cannot pass as FP32.
_PRECISIONS = {
    "fp32": ("float32", 5e-5),
    "tf32": ("float32", 3e-3),
    "bf16": ("bfloat16", 2e-2),
    "fp16": ("float16", 5e-3),
}
# A GPU slows by 15% in its first seconds at the power cap, so every profile must sample the same
# stretch of that curve, or `quick` and `full` would disagree.
_GPU_SAMPLING = {"warmup_seconds": 0.7, "min_seconds": 1.0, "max_seconds": 1.0}


class Matmul(Benchmark):
    """Square matrix products of random inputs, in each precision that the device has."""

    requires = ("torch",)
    stage: Stage = "lowlevel"
    unit: str = "TFLOP/s"
    size: int = Field(8192, ge=16, le=65536)

    def cases(self, context: Context) -> Sequence[str]:
        if self.gpu is None:
            return ("fp32",)
        gpu = context.hardware.gpu(self.gpu)
        before_ampere = gpu and gpu.capability and float(gpu.capability) < 8
        return ("fp32", "fp16") if before_ampere else tuple(_PRECISIONS)

    def sampling(self, default: Sampling) -> Sampling:
        return default if self.gpu is None else default.model_copy(update=_GPU_SAMPLING)

    def measure(self, meter: Meter) -> None:
        for case in self.cases(meter.context):
            rate = meter.measure(case, self.prepare(case, meter.context)).value
            seconds = Measurement(value=self._teraflops / rate, unit="s", lower_is_better=True)
            meter.add(f"{case}.seconds", seconds)

    @property
    def _teraflops(self) -> float:
        return 2 * self.size**3 / 1e12

    @contextmanager
    def prepare(self, case: str, context: Context) -> Iterator[Workload]:
        import torch

        from rlperf_core.benchmarks.devices import open_device, timer_for

        device = open_device(self, context)
        dtype, tolerance = _PRECISIONS[case]
        torch.set_float32_matmul_precision("high" if case == "tf32" else "highest")
        shape = (3, self.size, self.size)
        left, right, product = torch.randn(shape, device=device, dtype=getattr(torch, dtype))

        def check() -> None:
            error = relative_error(left, right, product)
            require(error <= tolerance, f"the {case} product is off by {error:.1e} against float64")

        yield Workload(
            step=lambda: torch.mm(left, right, out=product),
            work=self._teraflops,
            check=check,
            timer=timer_for(device),
        )


def relative_error(left: "Tensor", right: "Tensor", product: "Tensor") -> float:
    """Compare product·v with left·(right·v) in float64: every element counts, at O(n²)."""
    import torch

    def times(matrix: "Tensor", vectors: "Tensor") -> "Tensor":
        return torch.cat([rows.double() @ vectors for rows in matrix.split(512)])

    vectors = torch.randn(len(right), 4, dtype=torch.float64, device=right.device)
    expected = times(left, times(right, vectors))
    return float((times(product, vectors) - expected).norm() / expected.norm())
