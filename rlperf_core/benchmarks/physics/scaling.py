"""A single-threaded workload, measured in 1, 2, 4, … processes."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import ClassVar

from pydantic import Field

from rlperf_core.benchmarks.own import OwnWorkloads
from rlperf_core.benchmarks.physics.family import ProcessScaling
from rlperf_core.harness.benchmark import Benchmark, Context, Preparation
from rlperf_core.harness.meter import Meter
from rlperf_core.harness.parallel import doubling, process_group
from rlperf_core.harness.sampling import Sampling, Workload
from rlperf_core.records.results import Curve, Labels, Measurement, Point, Stage


class Scaling(Benchmark):
    curve: ClassVar[str | None] = None  # None for a model of the user's.
    incidental = frozenset({"max_processes"})
    setup_seconds = 1.5
    stage: Stage = "mujoco"
    max_processes: int | None = Field(None, ge=1)

    @abstractmethod
    def member(self, seed: int, context: Context) -> AbstractContextManager[Workload]:
        """One process's share of the work."""

    def family_name(self) -> str:
        return ProcessScaling.name if self.curve else OwnWorkloads.name

    def figure_labels(self, case: str) -> Labels:
        return {"curve": self.curve or self.name, "processes": int(case.removeprefix("p"))}

    def cases(self, context: Context) -> Sequence[str]:
        usable = context.hardware.cpu.usable
        return [f"p{count}" for count in doubling(min(usable, self.max_processes or usable))]

    def sampling(self, default: Sampling) -> Sampling:
        # A window must span several quota periods of 0.1 s, or throttling would fall between two.
        return default.model_copy(update={"block_seconds": 0.2, "warmup_seconds": 0.0})

    def prepare(self, case: str, context: Context) -> Preparation:
        seeds = range(self.seed, self.seed + int(case.removeprefix("p")))
        return process_group([partial(self.member, seed, context) for seed in seeds])

    def measure(self, meter: Meter) -> None:
        points: list[Point] = []
        for case in self.cases(meter.context):
            count = int(case.removeprefix("p"))
            rate = meter.measure(case, self.prepare(case, meter.context)).value
            points.append(Point(x=count, y=rate))
            speedup = rate / points[0].y
            meter.add(f"{case}.speedup", Measurement(value=speedup, unit="×"))
            meter.add(f"{case}.efficiency", Measurement(value=100 * speedup / count, unit="%"))
        meter.add("scaling", Curve(x="processes", unit=self.unit, points=points))
