"""Which earlier results a metric is compared with."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from rlperf_core.records.run import IMPORTED, Decision
from rlperf_core.records.summary import Summary

_BORROWED_PER_MACHINE = 5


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

    def baseline(self, metric: str, key: str) -> list[float]:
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
        return accepted + [
            entry.value for entry in entries if entry and entry.key == key and entry.sound
        ]

    def borrowed(self, metric: str, key: str, gpu: str | None) -> list[float]:
        """Recent values of a `gpuN.` metric from other machines with the same GPU model."""
        if not gpu or not (name := re.fullmatch(r"gpu\d+(\..*)", metric)):
            return []
        values: defaultdict[str, list[float]] = defaultdict(list)
        for run in self._others:
            for index in run.gpus:
                entry = run.entries.get(f"gpu{index}{name[1]}")
                if entry and entry.sound and (entry.key, entry.gpu) == (key, gpu):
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
