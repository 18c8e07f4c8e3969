"""Why something is wrong, and what to do about it."""

from rlperf_core.records.base import Model


class Cause(Model):
    kind: str
    title: str
    evidence: str
    action: str

    def __str__(self) -> str:
        return f"Cause: {self.title}: {self.evidence}. {self.action}"
