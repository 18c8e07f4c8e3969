"""What is wrong with a machine across runs, and who has been told of it."""

import json
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from rlperf_core.analysis.wording import listing
from rlperf_core.files import write_atomically
from rlperf_core.home import Home
from rlperf_core.records.names import fault_on_card
from rlperf_core.records.run import Record, RunVerdict
from rlperf_core.records.summary import Summary
from rlperf_core.records.troubles import (
    FEWER_GPUS,
    LAPSES_AFTER_SECONDS,
    LISTING,
    NOT_BENCHMARKS,
    Subject,
    Trouble,
    Work,
    troubles_of,
)
from rlperf_core.reports.verdict import headline
from rlperf_core.store.mlflow.urls import hint, run_link

# The mildest first.
_SAID: dict[RunVerdict, str] = {
    "pass": "recovered",
    "warn": "has a warning",
    "error": "cannot be measured",
    "fail": "is failing",
}
_EARLIER_STATES: dict[str, RunVerdict] = {"warning": "warn", "broken": "error", "failing": "fail"}
_LASTING_RUNS, _MOST_DETAILS = 3, 3
_gravity = list(_SAID).index


class _Open(BaseModel):
    """A trouble that is not over."""

    trouble: Trouble
    seen: float  # When a run last found it.
    runs: int  # How many have found it.
    is_told: bool  # A warning is told only once it has lasted.


class _Memory(BaseModel):
    open: list[_Open] = []
    heard: dict[str, list[tuple[Subject, RunVerdict]]] = {}  # By target.


def _upgraded(stored: dict[str, Any], past: Sequence[Summary]) -> _Memory:
    """Earlier releases stored each subject as a string, and not the work that showed it."""
    named = {"": LISTING, str(FEWER_GPUS): FEWER_GPUS, **NOT_BENCHMARKS}

    def subject(key: str) -> Subject:
        on_card = fault_on_card(key)
        return Subject("card", *on_card) if on_card else named.get(key, Subject("benchmark", key))

    memory, states, counts = _Memory(), stored.get("troubles", {}), stored.get("warned", {})
    found = {each.subject: each for run in past for each in run.troubles}
    for key in {**counts, **states}:
        trouble = found.get(subject(key), Trouble(subject(key), "warn"))
        trouble = trouble._replace(verdict=_EARLIER_STATES[states.get(key, "warning")])
        runs = counts.get(key, 1)
        memory.open.append(
            _Open(trouble=trouble, seen=time.time(), runs=runs, is_told=key in states)
        )
    heard = {}
    gravest = max(states.values(), key=list(_EARLIER_STATES).index, default="healthy")
    for target, state in stored.get("told", {}).items():  # The first release kept only this.
        behind = {} if state == "healthy" else {"an earlier fault": state}
        heard[target] = states if state == gravest else behind
    for target, told in (heard | stored.get("heard", {})).items():
        memory.heard[target] = [(subject(key), _EARLIER_STATES[x]) for key, x in told.items()]
    return memory


class Alerts:
    """`offered` are the benchmarks that still exist, and `past` the machine's earlier runs.

    With `node`, it is about that node of a run between nodes, and not about their group.
    """

    def __init__(
        self,
        home: Home,
        record: Record,
        warnings: bool,
        offered: Collection[str],
        past: Sequence[Summary],
        node: str | None = None,
    ) -> None:
        self._machine, self._node = node or record.machine, node and Subject("node", node)
        self._file, self._record = home.note("alerts", self._machine), record
        self._link = record.tracking and run_link(record.tracking, home) + hint(
            record.tracking, home
        )
        self._memory = _Memory()
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            stored = json.loads(self._file.read_bytes())
            self._memory = _Memory(**stored) if "open" in stored else _upgraded(stored, past)
        self._dropped: set[Subject] = set()
        earlier = list(self._memory.open)
        self._update(warnings, offered)
        self._known = {x.trouble.subject: x.trouble for x in (*earlier, *self._memory.open)}
        self._troubles = {x.trouble.subject: x.trouble for x in self._memory.open if x.is_told}
        self._states = {subject: trouble.verdict for subject, trouble in self._troubles.items()}
        self._save()

    def _update(self, warnings: bool, offered: Collection[str]) -> None:
        work, now = Work.of(self._record), time.time()
        before, kept = {each.trouble.subject: each for each in self._memory.open}, {}
        for subject, each in before.items():
            is_retired = subject.about == "benchmark" and subject.name not in offered
            if self._node and subject != self._node:  # This run says nothing of the rest.
                kept[subject] = each
                continue
            if self._node or work.would_show(each.trouble):
                continue
            if is_retired or now - each.seen > LAPSES_AFTER_SECONDS:
                self._dropped.add(subject)
            else:
                kept[subject] = each
        self._eased: set[Subject] = set()
        for trouble in filter(self._is_ours, troubles_of(self._record)):
            subject, earlier = trouble.subject, before.get(trouble.subject)
            if subject in kept:  # Lighter work neither eases a fault nor makes it easier to end.
                harder = kept[subject].trouble
                graver = max(trouble, harder, key=lambda each: _gravity(each.verdict))
                trouble = graver._replace(shown_by=tuple({*harder.shown_by, *trouble.shown_by}))
            runs = 1 + (earlier.runs if earlier else 0)
            has_lasted = warnings and runs >= _LASTING_RUNS
            is_told = trouble.verdict != "warn" or has_lasted or subject == FEWER_GPUS
            kept[subject] = _Open(trouble=trouble, seen=now, runs=runs, is_told=is_told)
            if earlier and earlier.is_told and not is_told:
                self._eased.add(subject)
        self._dropped -= kept.keys()
        self._memory.open = list(kept.values())

    def _is_ours(self, trouble: Trouble) -> bool:
        return trouble.subject == self._node if self._node else trouble.subject.about != "node"

    @property
    def subject(self) -> str:
        said = _SAID[max(self._states.values(), key=_gravity, default="pass")]
        if not self._states and (self._eased or self._dropped):
            said = "is down to a warning" if self._eased else "has a fault that is not measured now"
        return f"rlperf: {self._machine} {said}"

    def is_news_to(self, target: str) -> bool:
        return dict(self._memory.heard.get(target, ())) != self._states

    def body(self, target: str) -> str:
        now, heard = self._states, dict(self._memory.heard.get(target, ()))
        new = [subject for subject, state in now.items() if heard.get(subject) != state]
        over = [subject for subject in heard if subject not in now]
        lines = [] if self._node else [headline(self._record)]
        for lead, subjects in (
            ("New", new),
            ("Recovered", [s for s in over if s not in self._dropped | self._eased]),
            ("Now only a warning", [subject for subject in over if subject in self._eased]),
            ("No longer measured", [subject for subject in over if subject in self._dropped]),
            ("Still wrong", [subject for subject in now if subject not in new]),
        ):
            names = list(map(self._in_words, subjects))
            if names:
                lines.append(f"{lead}: {listing(names, 8)}.")
            if subjects is new:
                details = dict.fromkeys(_details(self._troubles[subject]) for subject in new)
                lines += list(filter(None, details))[:_MOST_DETAILS]
        lines.append(self._link or f"rlperf show {self._record.id}")
        return "\n".join(lines)

    def _in_words(self, subject: Subject) -> str:
        if subject.about == "card" and (known := self._known.get(subject)) and known.cause:
            return f"{known.cause.title} on gpu{subject.gpu}"
        return "nothing was measured" if subject.about == "run" else str(subject)

    def mark_told(self, target: str) -> None:
        self._memory.heard[target] = list(self._states.items())
        self._save()

    def _save(self) -> None:
        write_atomically(self._file, self._memory.model_dump_json())


def _details(trouble: Trouble) -> str:
    if trouble.verdict == "error" or not trouble.message:
        return trouble.message
    return f"{trouble.message}\n{trouble.cause or 'The evidence shows no cause.'}"
