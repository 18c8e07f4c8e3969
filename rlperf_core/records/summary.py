"""The part of a record that lists and baselines need, small enough to read thousands at once."""

from datetime import datetime
from typing import NamedTuple

from pydantic import BaseModel

from rlperf_core.records.hardware import Hardware, Link
from rlperf_core.records.run import IMPORTED, Decision, Record, RunVerdict, Tracking, outcome


class Entry(NamedTuple):
    value: float
    unit: str
    key: str
    verdict: str | None
    sound: bool  # Neither failed nor suspect.
    gpu: str | None  # The model that it was measured on.
    lower_is_better: bool


class Summary(BaseModel):
    id: str
    machine: str
    reason: str
    verdict: RunVerdict | None
    profile: str
    started: datetime
    finished: datetime | None
    host: str
    hostname: str | None
    named_by_default: bool
    gpus: dict[int, Link | None]
    gpu_uuids: list[str]
    decisions: list[Decision]
    tracking: Tracking | None
    entries: dict[str, Entry]
    record_bytes: int = 0

    @property
    def outcome(self) -> str:
        return outcome(self.verdict, self.finished)

    @classmethod
    def of(cls, record: Record) -> "Summary":
        entries = {}
        results = {result.name: result for result in record.benchmarks}
        for name, metric in record.metrics.items():
            result = results.get(metric.benchmark or "")
            if result and result.status == "ok" and metric.verdict:
                gpu = record.hardware.gpu(result.gpu)
                entries[name] = Entry(
                    metric.value,
                    metric.unit,
                    result.key,
                    metric.verdict,
                    sound=metric.verdict != "fail" and not metric.suspect,
                    gpu=gpu.model if gpu else None,
                    lower_is_better=metric.lower_is_better,
                )
        return cls(
            **record.model_dump(include=set(cls.model_fields) & set(Record.model_fields)),
            host=host_signature(record.hardware),
            hostname=record.hardware.os.hostname,
            named_by_default=not record.settings.get("machine") and record.profile != IMPORTED,
            gpus={gpu.index: gpu.pcie.wired for gpu in record.hardware.gpus},
            gpu_uuids=[gpu.uuid for gpu in record.hardware.gpus if gpu.uuid],
            entries=entries,
        )


def host_signature(hardware: Hardware) -> str:
    """The facts about a host, GPUs aside, that no container or software update changes."""
    cpu, board = hardware.cpu, hardware.board
    return "|".join(map(str, (cpu.model, cpu.sockets, cpu.cores, board.vendor, board.name)))
