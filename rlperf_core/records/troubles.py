"""What a run found wrong, and the one rule that says when that is over.

Alerts and `rlperf machines` both use it.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from rlperf_core.records.judgement import HEALTH, WHOLE_RUN, errors_of
from rlperf_core.records.names import identity
from rlperf_core.records.results import BRIEF_LOAD, BenchmarkResult, Cause
from rlperf_core.records.run import Finding, Record, RunVerdict

# A weekly run's trouble outlasts the hourly passes, and that of a retired benchmark does not.
LAPSES_AFTER_SECONDS = 15 * 86_400
_SHOWN_BY_WORK = ("thermal", "power_brake", "slowdown", "clock")  # Kinds of finding.
_SLOWDOWNS = {"hardware", "warm", "hot", "brake"}


class Subject(NamedTuple):
    about: Literal["benchmark", "card", "port", "node", "gpus", "listing", "health", "run"]
    name: str = ""  # Of the benchmark, the port or the node, or the kind of the card's fault.
    gpu: int | None = None

    def __str__(self) -> str:
        if self.about == "card":
            return f"{self.name} on gpu{self.gpu}"
        if self.about == "port":
            return f"port {self.name}"
        if self.about == "node":
            return f"{self.name} among other nodes"
        return self.name or ("the number of GPUs" if self.about == "gpus" else "the listing")


FEWER_GPUS, LISTING = Subject("gpus"), Subject("listing")
NOT_BENCHMARKS = {HEALTH: Subject("health", HEALTH), WHOLE_RUN: Subject("run", WHOLE_RUN)}


class Effort(NamedTuple):
    """A benchmark that showed a fault, and how long it worked on its card."""

    benchmark: str
    gpu: int
    seconds: float


class Trouble(NamedTuple):
    subject: Subject
    verdict: RunVerdict
    message: str = ""
    short: str = ""
    cause: Cause | None = None  # The likeliest, with the remedy.
    acceptable: bool = False
    shown_by: tuple[Effort, ...] = ()  # Only where lighter work may not show it.
    remedy: str = ""  # Of an error, where one is known.


class Work(NamedTuple):
    """What a run put the machine through."""

    tried: tuple[str, ...] = ()
    light: tuple[str, ...] = ()  # The benchmarks that passed, and put no card under full load.
    loads: dict[int, float] = {}  # For each card that it used: the longest full load that passed.
    present: tuple[int, ...] = ()  # The machine's cards.
    has_read_ports: bool = False

    @classmethod
    def of(cls, record: Record) -> "Work":
        tried = [r for r in record.benchmarks if r.status != "skipped" and not r.interrupted]
        passed = [result for result in tried if result.status == "ok"]
        loads = {
            gpu: max((_full_load(each) for each in passed if each.gpu == gpu), default=0)
            for gpu in sorted({gpu for result in tried for gpu in result.gpus_used})
        }
        return cls(
            tried=tuple(sorted(result.name for result in tried)),
            light=tuple(sorted(result.name for result in passed if not _full_load(result))),
            loads=loads,
            present=tuple(gpu.index for gpu in record.hardware.gpus),
            has_read_ports=record.hardware.ports is not None,
        )

    def would_show(self, trouble: Trouble) -> bool:
        """Whether this is the work that showed the trouble, or harder work.

        A trouble is over once a later run, whose work would show it, does not have it.
        """
        about, name, gpu = trouble.subject
        if about in ("port", "node"):  # Only a run between nodes can clear a node.
            return about == "port" and self.has_read_ports
        if about == "card" and self.loads and gpu not in self.present:
            return True
        is_hard_enough = all(
            effort.benchmark in self.light or self.loads.get(effort.gpu, 0) >= effort.seconds > 0
            for effort in trouble.shown_by
        )
        if about == "benchmark":
            return name in self.tried and is_hard_enough
        if about == "card":
            return gpu in self.loads and is_hard_enough
        return bool(self.loads) or about in ("listing", "run")


def _full_load(result: BenchmarkResult) -> float:
    if result.full_load is not None:
        return result.full_load
    # Earlier releases did not state it.
    if result.stage == "burn":
        return float(result.parameters.get("seconds", BRIEF_LOAD))
    families = {identity(name, each.family, {})[0] for name, each in result.measurements.items()}
    return BRIEF_LOAD if "matmul" in families else 0


def _subjects(finding: Finding, record: Record) -> Iterator[Subject]:
    if finding.nodes:
        yield from (Subject("node", name) for name in finding.nodes)
    elif finding.ports:
        yield from (Subject("port", name) for name in finding.ports)
    elif finding.metrics:
        for name in finding.metrics:
            metric = record.metrics.get(name)
            yield Subject("benchmark", (metric and metric.benchmark) or name)
    elif finding.benchmark:
        yield Subject("benchmark", finding.benchmark)
    elif finding.gpus:
        yield from (Subject("card", finding.kind, number) for number in finding.gpus)
    else:
        yield FEWER_GPUS if finding.kind == "gpus" else LISTING


def _shown_by(subject: Subject, record: Record) -> tuple[Effort, ...]:
    def was_slowed(result: BenchmarkResult) -> bool:
        seen = (figure.conditions for figure in result.measurements.values())
        return any(each and _SLOWDOWNS & each.slowdowns.keys() for each in seen)

    ran = [result for result in record.benchmarks if result.status != "skipped"]
    if subject.about == "benchmark":
        results = [result for result in ran if result.name == subject.name and _full_load(result)]
    elif subject.about == "card" and subject.name in _SHOWN_BY_WORK:
        on_card = [result for result in ran if result.gpu == subject.gpu]
        loading = [result for result in on_card if _full_load(result)]
        results = list(filter(was_slowed, on_card)) or loading or on_card
    else:
        return ()
    return tuple(Effort(r.name, r.gpu or 0, _full_load(r) or max(r.seconds, 1)) for r in results)


def troubles_of(record: Record) -> list[Trouble]:
    """Return the gravest trouble that the run found with each subject."""
    found: dict[Subject, Trouble] = {}
    for finding in sorted(record.findings, key=lambda finding: finding.precedence):
        cause = next(iter(finding.causes), None)
        said = (finding.severity, finding.message, finding.short, cause, finding.acceptable)
        for subject in _subjects(finding, record):
            found.setdefault(subject, Trouble(subject, *said, _shown_by(subject, record)))
    for error in errors_of(record) if record.verdict in ("fail", "error") else ():
        subject = NOT_BENCHMARKS.get(error.benchmark) or Subject("benchmark", error.benchmark)
        if subject not in found or found[subject].verdict != "fail":
            what = record.hardware.without_remedy(error.reason)
            # A GPU's problem says which GPU, and is the same for every benchmark that needs it.
            short = f"{error.benchmark}: {what}" if what == error.reason else what
            remedy = error.reason.removeprefix(what).strip()
            message = f"{error.benchmark}: {error.reason}"
            found[subject] = Trouble(subject, "error", message, short, remedy=remedy)
    return list(found.values())
