"""Letting a job's start-up pass, and then watching it for whole iterations."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from rlperf_core.errors import UsageError
from rlperf_core.own.invocation import Finished, Running, started
from rlperf_core.own.printed import Unreadable
from rlperf_core.own.watching.counters import Counters, Reading, Tally, total
from rlperf_core.own.watching.printed_rate import PrintedRate
from rlperf_core.own.watching.source import Sources
from rlperf_core.own.watching.split import ASYNCHRONOUS, CannotTell, split_of
from rlperf_core.own.watching.stacks import Samples, sampling
from rlperf_core.own.watching.usage import UsageWatch, family, has_loaded, on_the_cards
from rlperf_core.records.explanation import Counted, Explanation
from rlperf_core.records.hardware import Hardware

_POLL_SECONDS, _GRACE_SECONDS = 0.025, 10
_SETTLE_SECONDS = 0.5  # After the first step of a job that has no optimiser to wait for.
_PATIENCE, _LEAST_PATIENCE = 2, 10  # Times the watching, and seconds, since its last import.
_LONGEST_ITERATION = 4  # Times the watching.
_SHORTEST_SECONDS = 0.2
_UNSTEADY = 1.25
_NO_HOOK = (
    "no Python below the command loaded rlperf's counters. They need Python 3.8, no -I, -E or -S, "
    "and a PYTHONPATH that is added to, as in PYTHONPATH=src:$PYTHONPATH"
)
_NO_STEPS = (
    "no step of a Gymnasium, Stable-Baselines3, EnvPool or VMAS environment was seen. For another "
    "kind, give a pattern for the rate that it prints. If it was still starting, raise the start-up"
)


@dataclass(frozen=True)
class Watching:
    """How to watch a job."""

    seconds: float
    start_up: float | None = None  # The longest wait for it. Without one, the job's imports decide.
    pattern: str | None = None
    hardware: Hardware | None = None  # Without it, steps are only counted.
    then: Callable[[Explanation], object] = lambda found: None  # While the job is still running.


class _Watch:
    def __init__(self, job: Running, counters: Counters, how: Watching, folder: Path) -> None:
        self._job, self._counters, self._how, self._folder = job, counters, how, folder
        self._printed = PrintedRate(re.compile(how.pattern)) if how.pattern else None
        self._line: list[tuple[float, float, Reading]] = []  # Each with its time and its steps.
        self.found = Explanation()

    def _poll(self) -> Reading:
        heard = self._job.listen(_POLL_SECONDS)
        if self._printed:
            self._printed.add(heard)
        return self._counters.read()

    def let_start_up_pass(self) -> None:
        """It ends with the first update. Until then, a replay buffer may only be filling."""
        began, first_step = time.monotonic(), None
        patience = max(_LEAST_PATIENCE, _PATIENCE * self._how.seconds)
        while not self._job.is_over:
            counts, now = total(self._poll()), time.monotonic()
            has_printed = self._printed and self._printed.figures
            first_step = first_step or (now if counts.calls or counts.evaluated else None)
            has_settled = first_step and now - first_step > _SETTLE_SECONDS
            if counts.updates or (
                (has_settled or has_printed) and not self._counters.has_optimiser
            ):
                break
            if self._how.start_up is not None:
                if now - began > self._how.start_up:
                    break
            elif now - max(began, first_step or 0, self._counters.last_import) > patience:
                break
        self.found.start_up_seconds = round(time.monotonic() - began, 2)

    def watch(self, sources: Sources, others: set[int]) -> None:
        before, found = self._counters.read(), self.found
        trainer = max(before, key=lambda t: (before[t].updates, before[t].steps), default=None)
        # A job that learns but has no counted step may have its environments anywhere.
        pid, with_children = (trainer.pid, False) if trainer else (self._job.pid, True)
        with ExitStack() as stack:
            samples = usage = None
            if self._how.hardware and not self._job.is_over:
                usage = UsageWatch(self._job.pid, self._how.hardware, stack, others)
                spy = sampling(pid, with_children, self._how.seconds, self._folder)
                samples = stack.enter_context(spy)
            has_jax = has_loaded(family(pid), "jaxlib")
            found.began = round(time.time(), 3)
            is_whole = self._follow(usage)
            found.usage = usage.finish() if usage else None
        tally = self._count(is_whole)
        if not is_whole and self._is_iterating(before):
            found.why_no_phases = found.why_no_rate
        elif tally.is_asynchronous:
            found.why_no_phases = ASYNCHRONOUS
        elif samples:
            is_apart = bool(tally.steppers) and tally.steppers.keys().isdisjoint(tally.learners)
            _split(found, samples, sources, has_jax, is_apart and bool(tally.learners), is_whole)
        else:
            found.why_no_phases = "it ended before it could be sampled"

    @staticmethod
    def _is_iterating(reading: Reading) -> bool:
        return bool(total(reading).iterations)

    def _follow(self, usage: UsageWatch | None) -> bool:
        """Read the counters, and stop at the turn from stepping to learning that fits best.

        An on-policy learner makes no steps for seconds on end, so any other cut would be unfair
        to a phase. Returns whether the watching ended at such a turn.
        """
        reading, began = self._counters.read(), time.monotonic()
        first, end = total(reading), began + self._how.seconds
        self._line, turn, last = [(began, first.steps, reading)], 0, first
        limit = began + _LONGEST_ITERATION * self._how.seconds if first.iterations else end
        while not self._job.is_over and time.monotonic() < limit:
            counts, now = total(reading := self._poll()), time.monotonic()
            if usage:
                usage.look()
            if counts != last:
                self._line.append((now, counts.steps, reading))
            if counts.iterations > last.iterations:
                turn, period = (
                    len(self._line),
                    (now - began) / (counts.iterations - first.iterations),
                )
                limit = end + 2 * period + _POLL_SECONDS
                if now + period > end:
                    break
            last = counts
        has_stalled = not self._job.is_over and time.monotonic() >= limit
        if turn and not has_stalled:
            del self._line[turn:]
        elif not self._job.is_over:
            self._line.append((time.monotonic(), last.steps, reading))
        return bool(turn)

    def _count(self, is_whole: bool) -> Tally:
        (began, _, before), (ended, _, after), found = self._line[0], self._line[-1], self.found
        tally, seconds = self._counters.tally(before, after), ended - began
        found.seconds, stepping = round(seconds, 3), total(tally.steppers)
        if not self._counters.last_import:
            found.why_no_rate = _NO_HOOK
        elif not total(after).calls and not total(after).evaluated:
            found.why_no_rate = _NO_STEPS
        elif self._job.is_over and (seconds < _SHORTEST_SECONDS or not tally.steps):
            found.why_no_rate = "it ended too soon after its start-up. Let it train for longer"
        elif self._is_iterating(before) and not is_whole:
            found.why_no_rate = (
                f"it did not finish one round of stepping and learning in {seconds:.0f} s. "
                "Watch it for longer"
            )
        elif not tally.steps:
            found.why_no_rate = f"it made no step in {seconds:.0f} s"
        else:
            updates = total(tally.learners)
            found.steps_per_second = tally.steps / seconds
            found.updates_per_second = updates.updates / seconds or None
            busiest = max((each.seconds for each in tally.workers.values()), default=None)
            found.counted = Counted(
                steps=round(tally.steps),
                calls=round(stepping.calls),
                updates=round(updates.updates),
                iterations=round(updates.iterations),
                environment=tally.environment,
                workers=len(tally.workers) or len(tally.steppers.keys() - tally.learners.keys()),
                stepping=min(1, stepping.seconds / seconds) if len(tally.steppers) == 1 else None,
                worker_stepping=busiest and min(1, busiest / seconds),
            )
            if not tally.workers and len(tally.steppers) == 1 and not tally.is_asynchronous:
                found.counted.workers = int(bool(tally.learners and found.counted.workers))
            found.notes += self._remarks(tally)
        if self._printed:
            self._take_printed_rate(self._printed, began)
        return tally

    def _remarks(self, tally: Tally) -> Iterator[str]:
        if self._counters.has_optimiser and not tally.learners:
            yield (
                "No step of an optimiser was counted. If it is still filling a buffer, it will be "
                "slower later: raise the start-up. Compiled updates are never counted."
            )
        if len({thread.pid for thread in tally.learners}) > 1:
            yield "Several processes learn. The rate is their sum, and the phases are one's."
        first, middle, last = (self._line[at][:2] for at in (0, len(self._line) // 2, -1))
        if first[0] < middle[0] < last[0] and not 0 < total(tally.learners).iterations < 20:
            rates = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in ((first, middle), (middle, last))]
            if max(rates) > _UNSTEADY * min(rates) > 0:
                change = f"{rates[1] / rates[0]:.2f}×"
                yield f"Its speed was not steady: the second half ran at {change} the first's."

    def _take_printed_rate(self, printed: PrintedRate, began: float) -> None:
        counted = self.found.steps_per_second
        try:
            rate = printed.rate(began)
        except Unreadable as error:
            if counted:
                self.found.notes.append(f"The steps were counted, since it {error}.")
            else:
                self.found.why_no_rate = f"it {error}"
            return
        self.found.steps_per_second, self.found.why_no_rate = rate, None
        if counted and abs(rate / counted - 1) > 0.1:
            self.found.notes.append(
                f"The rate is the one that it printed. rlperf counted {counted:,.0f} steps/s. A "
                "script's own figure often includes its start, or counts frames."
            )


def _split(
    found: Explanation,
    samples: Samples,
    sources: Sources,
    has_jax: bool,
    waits_for_workers: bool = False,
    is_aligned: bool = False,
) -> None:
    how = {"has_jax": has_jax, "waits_for_workers": waits_for_workers, "is_aligned": is_aligned}
    try:
        if samples.problem:
            raise CannotTell(samples.problem)
        found.split = split_of(samples.threads, sources, **how)
        found.phases, found.limit = found.split.phases, found.split.largest
    except CannotTell as reason:
        found.why_no_phases = str(reason)


@contextmanager
def watched(
    words: Sequence[str],
    environment: Mapping[str, str],
    directory: Path | None,
    how: Watching,
    echo: Callable[[bytes], object] = len,
) -> Iterator[tuple[Explanation, Finished]]:
    """Start a command, watch it and stop it. Its output can be read within the block.

    The run's `code` is 0 unless the command failed before it was asked to stop.
    """
    with (
        tempfile.TemporaryDirectory(prefix="rlperf-", ignore_cleanup_errors=True) as name,
        ExitStack() as stack,
    ):
        (folder := Path(name, "counters")).mkdir()
        counters = stack.enter_context(closing(Counters(folder)))
        # Python holds its output back from a pipe, and would print the rate too late.
        unbuffered = {"PYTHONUNBUFFERED": "1"} if how.pattern else {}
        given = counters.environment({**environment, **unbuffered})
        others = on_the_cards(how.hardware) if how.hardware else set()
        job = stack.enter_context(started(words, given, directory, echo))
        watch = _Watch(job, counters, how, Path(name))
        try:
            watch.let_start_up_pass()
            watch.watch(Sources(_folder_of(job.pid) or (directory or Path()).absolute()), others)
            how.then(watch.found)
        finally:
            finished = job.interrupt(_GRACE_SECONDS)
        yield watch.found, finished


def _folder_of(pid: int) -> Path | None:
    try:
        return Path(psutil.Process(pid).cwd())
    except psutil.Error:
        return None


def watch_process(pid: int, how: Watching) -> Explanation:
    """Watch a job that is already running. It has no counters, and goes on afterwards."""
    if not (processes := family(pid)) or pid == os.getpid():
        raise UsageError(f"There is no process {pid}.")
    assert how.hardware is not None
    found = Explanation(pid=pid, began=round(time.time(), 3))
    found.why_no_rate = "steps can be counted only in a job that rlperf starts"
    sources = Sources(_folder_of(pid) or Path("/"), Path(f"/proc/{pid}/root"))
    has_jax = has_loaded(processes, "jaxlib")
    with tempfile.TemporaryDirectory(prefix="rlperf-") as folder, ExitStack() as stack:
        usage, began = UsageWatch(pid, how.hardware, stack), time.monotonic()
        samples = stack.enter_context(sampling(pid, len(processes) > 1, how.seconds, Path(folder)))
        while time.monotonic() - began < how.seconds and samples.goes_on():
            time.sleep(_POLL_SECONDS)
            usage.look()
        found.seconds, found.usage = round(time.monotonic() - began, 3), usage.finish()
    _split(found, samples, sources if _folder_of(pid) else Sources(Path("/")), has_jax)
    how.then(found)
    return found
