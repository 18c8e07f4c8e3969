"""Racing the candidates of `rlperf tune` by turns, and dropping the clear losers."""

import math
import random
import time
from collections.abc import Callable, Sequence
from statistics import fmean, median

from rlperf_core.analysis.detector import to_levels
from rlperf_core.own.figures import CommandFailed, Outcome, OutOfTime
from rlperf_core.records.searches import Candidate

# One run differs from the next by 15% on a shared host. A candidate that is behind by more than
# this after one run is dropped, and by less after more.
_BEHIND = math.log(1.35)
_HOPELESS = math.log(1.6)  # By its settings' effects when each was tried alone.
_MOST_ROUNDS = 6
_HANGS_AFTER, _LEAST_PATIENCE = 5, 20  # Times the longest run so far, and seconds.


class Race:
    """The first candidate is the starting point, and has had one run."""

    def __init__(
        self,
        candidates: Sequence[Candidate],
        lower_is_better: bool,
        run: Callable[[Candidate, float], Outcome],
        first_seconds: float,
    ) -> None:
        self._all, self._lower_is_better, self._run = candidates, lower_is_better, run
        self.run_seconds = [first_seconds]
        self._hung: list[Candidate] = []

    def _level(self, candidate: Candidate) -> float:
        """Return its mean gain over the starting point's first run, on a scale of logarithms."""
        first = self._all[0].figures[0]
        pairs = (to_levels([first, each], self._lower_is_better) for each in candidate.figures)
        return fmean(now - then for then, now in pairs)

    def ranked(self) -> list[Candidate]:
        racing = (each for each in self._all if each.state == "racing")
        return sorted(racing, key=self._level, reverse=True)

    def _try(self, candidate: Candidate, deadline: float) -> bool:
        """Give it one run, and return whether there was time for that."""
        began = time.monotonic()
        if began + median(self.run_seconds) > deadline:
            return False
        least = min(_LEAST_PATIENCE, (deadline - began) / 3)  # One hang must not end the race.
        patience = min(max(least, _HANGS_AFTER * self.run_seconds[0]), deadline - began)
        try:
            outcome = self._run(candidate, began + patience)
        except OutOfTime:
            if candidate.figures and time.monotonic() >= deadline:
                return False
            candidate.state, candidate.problem = "failed", f"It gave no figure in {patience:.0f} s."
            self._hung.append(candidate)
        except CommandFailed as failure:
            candidate.state = "failed"
            candidate.problem = " ".join([failure.what, *failure.last_lines[-1:]])
        else:
            note(candidate, outcome)
            self.run_seconds.append(time.monotonic() - began)
        return True

    def _changed(self, candidate: Candidate) -> list[tuple[str, str]]:
        return [
            each for each in candidate.values.items() if each not in self._all[0].values.items()
        ]

    def _effect(self, single: Candidate) -> float:
        """A value that crashed may run beside others, so those come last. A hang costs too much."""
        if single.figures:
            return self._level(single)
        return -math.inf if single in self._hung else -_BEHIND

    def _first_round(self, deadline: float) -> None:
        """Try each setting alone, and then their combinations, the most promising first."""
        singles = [each for each in self._all if len(self._changed(each)) == 1]
        if not all(self._try(each, deadline) for each in singles):
            return
        effects = {self._changed(each)[0]: self._effect(each) for each in singles}

        def promise(candidate: Candidate) -> float:
            return sum(effects[setting] for setting in self._changed(candidate))

        rest = [each for each in self._all if len(self._changed(each)) > 1]
        for each in sorted(rest, key=promise, reverse=True):
            is_hopeless = promise(each) < self._level(self.ranked()[0]) - _HOPELESS
            if is_hopeless or not self._try(each, deadline):
                return

    def hold(self, deadline: float) -> None:
        self._first_round(deadline)
        for rounds in range(1, _MOST_ROUNDS):
            if not (ranked := self.ranked()):
                return
            least = self._level(ranked[0]) - _BEHIND / math.sqrt(rounds)
            # The slower half goes too, or the time would be spread over many that are all alike.
            kept = [x for x in ranked[: max(2, len(ranked) // 2)] if self._level(x) >= least]
            for each in ranked[len(kept) :]:
                each.state = "dropped"
            if len(kept) == 1 or time.monotonic() + len(kept) * median(self.run_seconds) > deadline:
                return
            for each in random.sample(kept, len(kept)):
                self._try(each, deadline)


def note(candidate: Candidate, outcome: Outcome) -> None:
    candidate.state = "racing"
    candidate.figures.append(outcome.figures[0])
    if outcome.found and (counted := outcome.found.counted) and counted.updates:
        candidate.updates_per_step = counted.updates / counted.steps
