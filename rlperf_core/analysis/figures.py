"""A run's measurements, each with its family, its labels and its GPUs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rlperf_core.analysis.family import Family
from rlperf_core.records.hardware import Gpu, Hardware
from rlperf_core.records.results import (
    PART,
    BenchmarkResult,
    Conditions,
    Curve,
    Labels,
    Measurement,
)
from rlperf_core.records.run import Metric, Record
from rlperf_core.records.summary import Entry

# From a metric's name, and what its benchmark stated. `stage` helps where it stated nothing.
Identify = Callable[[str, str | None, Labels, str], tuple[Family, Labels]]


@dataclass(frozen=True, eq=False)
class Figure:
    name: str
    measurement: Measurement
    family: Family
    labels: Labels
    result: BenchmarkResult
    run: "Figures" = field(repr=False)

    @property
    def value(self) -> float:
        return self.measurement.value

    @property
    def judged(self) -> bool:
        return self.measurement.judged

    @property
    def conditions(self) -> Conditions:
        return self.measurement.conditions or Conditions()

    @property
    def hardware(self) -> Hardware:
        return self.run.record.hardware

    @property
    def numbers(self) -> tuple[int, ...]:
        """The numbers of the GPUs that it was measured on."""
        return self.result.gpus_of(self.measurement)

    @property
    def gpu(self) -> Gpu | None:
        """The GPU that it was measured on, or None if there were several or none."""
        return self.hardware.gpu(self.numbers[0]) if len(self.numbers) == 1 else None

    @property
    def is_main(self) -> bool:
        """Whether it stands by itself, and is not a detail of another figure."""
        stated = self.measurement.family and PART not in self.labels
        return bool(stated or self.judged or self.measurement.stopped)

    @property
    def is_sound(self) -> bool:
        """Whether advice may rest on it."""
        return self.result.status == "ok" and not self.run.record.metrics[self.name].suspect

    @property
    def entry(self) -> Entry:
        """Its entry in a summary, which decides the earlier results that it compares with."""
        metric = Metric.of(self.name, self.measurement, self.result.name)
        return Entry.of(self.name, metric, self.measurement, self.result, self.hardware)

    def extra(self, suffix: str) -> Measurement | None:
        """What its workload's `extras` gave under this suffix."""
        return self.result.measurements.get(f"{self.name}.{suffix}")

    def curve(self, suffix: str) -> Curve | None:
        return self.result.curves.get(f"{self.result.name}.{suffix}")


class Figures:
    """Iterating gives the main figures, in the order in which they were measured."""

    def __init__(self, record: Record, identify: Identify) -> None:
        self.record, self.identify = record, identify
        self._by_name = {f.name: f for result in record.benchmarks for f in self._within(result)}

    def _within(self, result: BenchmarkResult) -> Iterator[Figure]:
        for name, stated in result.measurements.items():
            family, labels = self.identify(name, stated.family, stated.labels, result.stage)
            yield Figure(name, stated, family, labels, result, self)

    def __iter__(self) -> Iterator[Figure]:
        return (figure for figure in self._by_name.values() if figure.is_main)

    def __getitem__(self, name: str) -> Figure:
        return self._by_name[name]

    def get(self, name: str) -> Figure | None:
        return self._by_name.get(name)

    @property
    def judged(self) -> list[Figure]:
        return [figure for figure in self if figure.judged]

    @property
    def probes(self) -> list[Figure]:
        """The experiments for a diagnosis."""
        results = (r for r in self.record.rechecks if not self.record.benchmark(r.name))
        return [figure for result in results for figure in self._within(result)]

    def of(self, family: type[Family], **labels: object) -> list[Figure]:
        return [
            figure
            for figure in self
            if figure.family.name == family.name and labels.items() <= figure.labels.items()
        ]

    def find(self, family: type[Family], **labels: object) -> Figure | None:
        return next(iter(self.of(family, **labels)), None)

    def by_family(self) -> Iterator[tuple[Family, list[Figure]]]:
        groups: dict[Family, list[Figure]] = {}
        for figure in self:
            groups.setdefault(figure.family, []).append(figure)
        return iter(groups.items())
