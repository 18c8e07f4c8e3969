"""What `rlperf tune` and `rlperf bisect` found."""

from typing import Literal

from rlperf_core.records.ab import Pair
from rlperf_core.records.base import Model, Shown

TUNE, BISECT = "tune", "bisect"  # The profiles of their records.


class Search(Shown):
    id: str = ""  # Of its record.
    command: str = ""
    unit: str = "steps/s"  # Of the figures. Empty for a printed one.
    lower_is_better: bool = False
    ratio: float | None = None  # Of two rates, from the pairs alone.
    low: float | None = None
    high: float | None = None
    pairs: list[Pair] = []
    notes: list[str] = []
    seconds: float = 0.0
    interrupted: bool = False
    error: str | None = None
    short_error: str | None = None  # The same without the command's last lines.
    last_lines: list[str] = []


class Candidate(Model):
    values: dict[str, str]
    figures: list[float] = []
    updates_per_step: float | None = None
    state: Literal["not tried", "racing", "dropped", "failed", "won"] = "not tried"
    problem: str | None = None


class Copies(Model):
    """So many copies of the command at once."""

    copies: int
    total: float
    each: float
    efficiency: float  # Each one's rate, over that of one alone.
    memory_gb: float | None = None
    gpu_memory_gb: float | None = None


class Tuning(Search):
    best: dict[str, str] = {}  # The starting point's values, unless others were clearly better.
    start: dict[str, str] = {}
    winner: dict[str, str] | None = None  # What `ratio` is of.
    paste: str = ""  # The command with the best values.
    until_return: float | None = None
    candidates: list[Candidate] = []
    copies: list[Copies] = []
    best_copies: int | None = None

    @property
    def verdict(self) -> str:
        return "tuned" if self.best != self.start or self.best_copies else "no gain"


class Commit(Model):
    hash: str
    subject: str = ""
    state: Literal["good", "bad", "unclear", "broken"]
    ratio: float | None = None  # Its rate over that of the good commit.
    runs: int = 0
    problem: str | None = None


class Bisection(Search):
    """Its `ratio` is the commit's rate over its parent's, or without one, BAD's over GOOD's."""

    good: str = ""
    bad: str = ""
    commit: str | None = None
    subject: str = ""
    files: list[str] = []
    phase: str | None = None  # Which phase grew, as a sentence.
    whole_ratio: float | None = None  # BAD's rate over GOOD's.
    suspects: list[str] = []  # Without a commit: those that may have done it, newest first.
    why: str | None = None  # Why there is no single commit.
    tried: list[Commit] = []

    @property
    def verdict(self) -> str:
        return "found" if self.commit else "range" if self.suspects else "no loss"
