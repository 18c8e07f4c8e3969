"""What is wrong with a machine across runs, and who has been told of it."""

from collections.abc import Collection
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from rlperf_core.analysis.wording import listing
from rlperf_core.files import write_atomically
from rlperf_core.home import Home
from rlperf_core.records.judgement import HEALTH, WHOLE_RUN, Judgement
from rlperf_core.records.run import Finding, Record
from rlperf_core.records.troubles import FEWER_GPUS, LISTING, ON_CARD, subjects_of
from rlperf_core.reports.verdict import headline
from rlperf_core.store.mlflow.urls import run_link

State = Literal["healthy", "warning", "broken", "failing"]
Troubles = dict[str, State]

_SAID: dict[State, str] = {
    "healthy": "recovered",
    "warning": "has a warning",
    "broken": "cannot be measured",
    "failing": "is failing",
}
_NAMES = {LISTING: "the listing", WHOLE_RUN: "nothing was measured"}
_LASTING_RUNS, _MOST_DETAILS = 3, 3
_NO_BENCHMARKS = (LISTING, FEWER_GPUS, HEALTH, WHOLE_RUN)
# These may show only under full load, so only a run with such a load clears them.
_SEEN_UNDER_LOAD = ("thermal", "power_brake", "slowdown", "clock")


class _Memory(BaseModel):
    # By benchmark or card: an hourly run must not report a recovery of what it never measured.
    troubles: Troubles = {}
    warned: dict[str, int] = {}  # For how many of its runs in a row.
    heard: dict[str, Troubles] = {}  # By target.
    told: dict[str, State] = {}  # The first release kept only the machine's state for each target.

    def upgrade(self) -> None:
        for target, state in self.told.items():
            is_current = state == _gravest(self.troubles)
            behind: Troubles = {} if state == "healthy" else {"an earlier fault": state}
            self.heard.setdefault(target, dict(self.troubles) if is_current else behind)
        self.told = {}


def _gravest(troubles: Troubles) -> State:
    return max(troubles.values(), key=list(_SAID).index, default="healthy")


class Alerts:
    """`offered` are the benchmarks that still exist, and `loaded` the cards under full load."""

    def __init__(
        self,
        home: Home,
        record: Record,
        warnings: bool = False,
        offered: Collection[str] | None = None,
        loaded: Collection[int] = (),
    ) -> None:
        self._file, self._record = home.note("alerts", record.machine), record
        self._link = record.tracking and run_link(record.tracking, home)
        self._judgement, self._memory = Judgement.of(record), _Memory()
        with suppress(OSError, ValueError):
            self._memory = _Memory.model_validate_json(self._file.read_bytes())
        self._memory.upgrade()
        self._details: dict[str, list[str]] = {}
        self._dropped: set[str] = set()
        self._eased: set[str] = set()
        self._update(warnings, offered, loaded)
        self._save()

    def _was_looked_at(self, subject: str, loaded: Collection[int]) -> bool:
        record, (kind, on_card, card) = self._record, subject.partition(ON_CARD)
        used = {n for result in record.benchmarks if result.attempts for n in result.gpus_used}
        if on_card:
            present = {f"gpu{gpu.index}" for gpu in record.hardware.gpus}
            seen = loaded if kind in _SEEN_UNDER_LOAD else used
            return card in {f"gpu{number}" for number in seen} or bool(used and card not in present)
        if subject in (FEWER_GPUS, HEALTH):
            return bool(used)
        result = record.benchmark(subject)
        return result.status != "skipped" if result else subject in (LISTING, WHOLE_RUN)

    def _update(
        self, warnings: bool, offered: Collection[str] | None, loaded: Collection[int]
    ) -> None:
        memory, now = self._memory, Troubles()
        for finding in reversed(self._judgement.findings):
            for subject in subjects_of(finding, self._judgement.metrics):
                now[subject] = "failing" if finding.severity == "fail" else "warning"
                self._details[subject] = [finding.message, _explanation(finding)]
        for error in self._judgement.errors:
            if now.get(error.benchmark) != "failing":
                now[error.benchmark], self._details[error.benchmark] = "broken", [error.reason]
        for subject in {*memory.troubles, *memory.warned} - now.keys():
            is_benchmark = ON_CARD not in subject and subject not in _NO_BENCHMARKS
            if offered is not None and is_benchmark and subject not in offered:
                self._dropped.add(subject)
            if subject in self._dropped or self._was_looked_at(subject, loaded):
                memory.troubles.pop(subject, None)
                memory.warned.pop(subject, None)
        for subject, state in now.items():
            memory.warned[subject] = memory.warned.get(subject, 0) + 1
            has_lasted = warnings and memory.warned[subject] >= _LASTING_RUNS
            if state != "warning" or has_lasted or subject == FEWER_GPUS:
                memory.troubles[subject] = state
            elif memory.troubles.pop(subject, None):
                self._eased.add(subject)

    @property
    def state(self) -> State:
        return _gravest(self._memory.troubles)

    @property
    def subject(self) -> str:
        said = _SAID[self.state]
        if self.state == "healthy" and (self._eased or self._dropped):
            said = "is down to a warning" if self._eased else "has a fault that is not measured now"
        return f"rlperf: {self._record.machine} {said}"

    def is_news_to(self, target: str) -> bool:
        return self._memory.heard.get(target, {}) != self._memory.troubles

    def body(self, target: str) -> str:
        record, now, heard = self._record, self._memory.troubles, self._memory.heard.get(target, {})
        new = [subject for subject, state in now.items() if heard.get(subject) != state]
        over = [subject for subject in heard if subject not in now]
        lines = [headline(record)]
        for lead, subjects in (
            ("New", new),
            ("Recovered", [s for s in over if s not in self._dropped | self._eased]),
            ("Now only a warning", [subject for subject in over if subject in self._eased]),
            ("No longer measured", [subject for subject in over if subject in self._dropped]),
            ("Still wrong", [subject for subject in now if subject not in new]),
        ):
            if subjects:
                lines.append(f"{lead}: {listing([_NAMES.get(s, s) for s in subjects], 8)}.")
            if subjects is new:
                details = dict.fromkeys(tuple(self._details.get(subject, ())) for subject in new)
                lines += [line for each in list(details)[:_MOST_DETAILS] for line in each]
        lines.append(self._link or f"rlperf show {record.id}")
        return "\n".join(lines)

    def mark_told(self, target: str) -> None:
        self._memory.heard[target] = dict(self._memory.troubles)
        self._save()

    def _save(self) -> None:
        write_atomically(self._file, self._memory.model_dump_json())


def _explanation(finding: Finding) -> str:
    causes = (f"Cause: {c.title}: {c.evidence}. {c.action}" for c in finding.causes)
    return next(causes, "The evidence shows no cause.")
