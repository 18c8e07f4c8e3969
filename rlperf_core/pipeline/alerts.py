"""A machine's state across runs, and who has been told of it."""

from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from rlperf_core.files import write_atomically
from rlperf_core.home import Home
from rlperf_core.records.judgement import Judgement
from rlperf_core.records.run import Record
from rlperf_core.reports.verdict import headline
from rlperf_core.store.tracking import run_link

State = Literal["healthy", "failing", "broken"]
_WHOLE_MACHINE = ""
_SAID = {"healthy": "recovered", "failing": "is failing", "broken": "cannot be measured"}


class _Memory(BaseModel):
    # By benchmark: an hourly quick run must not report a recovery of what it never measured.
    troubles: dict[str, State] = {}
    told: dict[str, State] = {}


class Alerts:
    def __init__(self, home: Home, record: Record) -> None:
        self._file, self._record = home.note("alerts", record.machine), record
        self._judgement = judgement = Judgement.of(record)
        self._memory = _Memory()
        with suppress(OSError, ValueError):
            self._memory = _Memory.model_validate_json(self._file.read_bytes())
        troubles = self._memory.troubles
        troubles.pop(_WHOLE_MACHINE, None)
        for result in record.benchmarks:
            if result.status == "ok":
                troubles.pop(result.name, None)
        troubles.update({error.benchmark: "broken" for error in judgement.errors})
        for finding in judgement.findings:
            if finding.severity == "fail":
                names = [judgement.metrics[name].benchmark or name for name in finding.metrics]
                subjects = names or [finding.benchmark or _WHOLE_MACHINE]
                troubles.update(dict.fromkeys(subjects, "failing"))
        self._save()

    @property
    def state(self) -> State:
        return max(self._memory.troubles.values(), default="healthy")  # "failing" sorts last.

    @property
    def subject(self) -> str:
        return f"rlperf: {self._record.machine} {_SAID[self.state]}"

    @property
    def body(self) -> str:
        record, lines = self._record, [headline(self._record)]
        for finding in [f for f in self._judgement.findings if f.severity == "fail"][:3]:
            lines.append(finding.message)
            lines += [
                f"Cause: {c.title}: {c.evidence}. {c.action}" for c in finding.causes[:1]
            ] or ["The evidence shows no cause."]
        lines += [f"{error.benchmark}: {error.reason}" for error in self._judgement.errors[:3]]
        lines.append(run_link(record.tracking) if record.tracking else f"rlperf show {record.id}")
        return "\n".join(lines)

    def is_news_to(self, target: str) -> bool:
        return self._memory.told.get(target, "healthy") != self.state

    def mark_told(self, target: str) -> None:
        self._memory.told[target] = self.state
        self._save()

    def _save(self) -> None:
        write_atomically(self._file, self._memory.model_dump_json())
