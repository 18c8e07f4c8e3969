"""What a reader found, before it becomes a record."""

import math
import re
from dataclasses import dataclass, field
from datetime import datetime

from rlperf_core.benchmarks.names import place_of
from rlperf_core.records.results import Curve, Measurement


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_") or "_"


@dataclass
class Found:
    tool: str
    machine: str | None = None
    started: datetime | None = None
    label: str | None = None
    id: str | None = None
    gpus: dict[int, str | None] = field(default_factory=dict)
    driver: str | None = None
    figures: dict[str, Measurement] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)  # For figures whose method is also ours.
    failures: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, value: object, unit: str, lower_is_better: bool = False) -> None:
        """Tools write N/A, null or -1 where they have no result; those are passed over."""
        try:
            number = float(str(value))
        except ValueError:
            return
        if math.isfinite(number) and (number > 0 or self.tool == "table"):
            self.figures[name] = Measurement(
                value=number, unit=unit, judged=True, lower_is_better=lower_is_better
            )
            if (gpu := place_of(name)[1]) is not None:
                self.gpus.setdefault(gpu, None)
