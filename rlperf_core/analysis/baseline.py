"""Which earlier results a metric is compared with."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import median

from rlperf_core.analysis.detector import WINDOW
from rlperf_core.records.hardware import Gpu
from rlperf_core.records.run import IMPORTED, Decision
from rlperf_core.records.summary import Summary

_BORROWED_PER_MACHINE = 5


@dataclass(frozen=True)
class Level:
    baseline: float
    unit: str
    runs: int


class History:
    """Finished runs, oldest first, as one machine sees them."""

    def __init__(self, runs: Sequence[Summary], machine: str) -> None:
        kept = [run for run in runs if run.finished and not (run.tracking and run.tracking.deleted)]
        self.runs = [run for run in kept if run.machine == machine]
        self._others = [run for run in kept if run.machine != machine and run.gpus]
        self.decisions: list[tuple[int, Decision]] = sorted(
            ((at, decision) for at, run in enumerate(self.runs) for decision in run.decisions),
            key=lambda pair: pair[1].at,
        )

    def baseline(self, metric: str, key: str, gpu: Gpu | None = None) -> list[float]:
        """This machine's comparable, sound values since the latest decision on the metric."""
        start = 0
        accepted: list[float] = []
        for at, decision in self.decisions:
            entry = self.runs[at].entries.get(metric)
            if decision.kind == "reset":
                start, accepted = at + 1, []
            # Accepting an import says that its method is close enough.
            elif entry and (entry.key == key or entry.key.startswith(IMPORTED)):
                start, accepted = at + 1, [entry.value]
        entries = (run.entries.get(metric) for run in self.runs[start:])
        # RL runs on whichever GPU is visible first, and another model's rate is no baseline for it.
        model = gpu.model if gpu and not metric.startswith("gpu") else None
        return accepted + [
            entry.value
            for entry in entries
            if entry and entry.key == key and entry.sound and model in (None, entry.gpu)
        ]

    def levels(self) -> dict[str, Level]:
        """What the next run would be compared with, if it had the latest settings."""
        latest = {metric: entry for run in self.runs for metric, entry in run.entries.items()}
        return {
            metric: Level(median(values), entry.unit, len(values))
            for metric, entry in latest.items()
            if (values := self.baseline(metric, entry.key)[-WINDOW:])
        }

    def is_accepted(self, metric: str) -> bool:
        bearing = [
            d.kind
            for at, d in self.decisions
            if d.kind == "reset" or metric in self.runs[at].entries
        ]
        return bearing[-1:] == ["accept"]

    def borrowed(self, metric: str, key: str, gpu: Gpu) -> list[float]:
        """Recent values of a `gpuN.` metric from other machines with the same GPU model."""
        name = re.fullmatch(r"gpu\d+(\..*)", metric)
        # These depend more on the host than on the card.
        if not name or not gpu.model or "pageable" in metric or "during_rl" in metric:
            return []
        # A healthy card in an older or narrower slot is no slower than it should be.
        link = gpu.pcie.wired if metric.endswith(".pinned") else None
        values: defaultdict[str, list[float]] = defaultdict(list)
        for run in self._others:
            for index, their_link in run.gpus.items():
                entry = run.entries.get(f"gpu{index}{name[1]}")
                alike = not link or not their_link or link == their_link
                if entry and entry.sound and alike and (entry.key, entry.gpu) == (key, gpu.model):
                    values[run.machine].append(entry.value)
        return [value for own in values.values() for value in own[-_BORROWED_PER_MACHINE:]]

    def last_good(self, troubled: Collection[str] = ()) -> Summary | None:
        """The latest run in which the troubled metrics were fine, or else that did not fail."""

        def accepted(run: Summary) -> bool:
            return any(decision.kind == "accept" for decision in run.decisions)

        runs = [run for run in reversed(self.runs) if run.profile != IMPORTED]
        for run in runs:
            entries = [run.entries[name] for name in troubled if name in run.entries]
            if entries and (accepted(run) or all(e.sound and e.verdict != "warn" for e in entries)):
                return run
        good = (run for run in runs if run.verdict != "fail" or accepted(run))
        return next(good, None)
