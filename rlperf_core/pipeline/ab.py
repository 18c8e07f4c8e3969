"""`rlperf ab`: two commands by turns, until the answer is clear or the budget is spent."""

import random
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from rlperf_core import environ
from rlperf_core.analysis import ab as analysis
from rlperf_core.analysis.causes import is_contended
from rlperf_core.config.settings import Duration, Section, Settings
from rlperf_core.errors import UsageError
from rlperf_core.hardware.load import LoadWatch
from rlperf_core.home import Home
from rlperf_core.own.checkouts import require_own_code
from rlperf_core.own.invocation import Finished, OutputLost, invoked
from rlperf_core.own.printed import ANY_RATE, Reader, Take, Unreadable, checked_pattern
from rlperf_core.own.watching.watch import Watching, watched
from rlperf_core.pipeline import answering
from rlperf_core.pipeline.run import Progress
from rlperf_core.privacy import redact, secrets_in
from rlperf_core.records.ab import AB, AbResult, Pair
from rlperf_core.records.explanation import Explanation
from rlperf_core.records.results import BenchmarkResult, Conditions, Curve, Measurement, Point
from rlperf_core.records.run import Record, RunVerdict
from rlperf_core.reports.ab import so_far

_LAST_LINES = 12
_VERDICTS: dict[str, RunVerdict] = {"slower": "fail", "inconclusive": "warn"}


def _percent(value: object) -> object:
    if isinstance(value, str) and value.strip().endswith("%"):
        return value.strip()[:-1]
    if re.fullmatch(r"0?\.\d+", str(value)):
        raise ValueError(f"write {value}% or {100 * float(str(value)):g}%, whichever you mean")
    return value


class Question(Section):
    a: str = Field(pattern=r"\S")
    b: str = Field(pattern=r"\S")
    pattern: Annotated[str, AfterValidator(checked_pattern)] | None = None
    take: Take = "last"
    lower_is_better: bool | None = None  # None takes a rate, unless its label names a time.
    seconds: Annotated[Duration, Field(gt=0)] | None = Field(None, alias="for")
    budget: Annotated[Duration, Field(gt=0)] = 120
    margin: Annotated[float, BeforeValidator(_percent), Field(ge=0, lt=100)] = 3

    @property
    def is_timed(self) -> bool:
        """Whether the figure is the commands' wall time."""
        return not self.pattern and not self.seconds

    @property
    def secrets(self) -> list[str]:
        return list(secrets_in([self.a, self.b]))


class _OutOfTime(Exception):
    pass


class _CommandFailed(Exception):
    """Its arguments are what happened, and then the command's last lines."""


@dataclass(frozen=True)
class _Turns:
    question: Question
    deadline: float

    def pair(self, first: str) -> Pair:
        figures = {side: self._figure(side) for side in ("ab" if first == "a" else "ba")}
        return Pair.model_validate({**figures, "first": first})

    def _figure(self, side: str) -> float:
        words, left = ["sh", "-c", getattr(self.question, side)], self.deadline - time.monotonic()
        try:
            with self._run(words, left) as (found, run):
                if run.was_cut_off:
                    raise _OutOfTime(side.upper())
                try:
                    return self._read(run, found)
                except Unreadable as error:
                    raise self._failure(side, error, run.last_lines(_LAST_LINES)) from error
        except OutputLost as error:
            raise self._failure(side, error, []) from error

    @contextmanager
    def _run(self, words: list[str], left: float) -> Iterator[tuple[Explanation | None, Finished]]:
        asked, environment = self.question, environ.of_the_user()
        if asked.seconds:
            how = Watching(asked.seconds, pattern=asked.pattern)
            with watched(words, environment, None, how) as watch:
                yield watch
        else:
            with invoked(words, environment, None, left) as run:
                yield None, run

    def _read(self, run: Finished, found: Explanation | None) -> float:
        asked = self.question
        if run.code:
            raise Unreadable(run.failure().message)
        if found and asked.lower_is_better is None:
            if not found.steps_per_second:
                raise Unreadable(f"has no rate, because {found.why_no_rate}")
            return found.steps_per_second
        if not asked.pattern:
            return run.seconds
        reader = Reader(
            re.compile(asked.pattern),
            asked.take,
            unit="s" if asked.lower_is_better else ANY_RATE,
            lower_is_better=bool(asked.lower_is_better),
            rate_is_assumed=asked.lower_is_better is None,
        )
        if (figure := reader.figure(run.text())) <= 0:
            raise Unreadable(f"printed {figure:g}, and a ratio needs figures above 0")
        return figure

    def _failure(self, side: str, error: Exception, last_lines: list[str]) -> _CommandFailed:
        secrets = self.question.secrets
        # Masked as one text, since a secret may span lines.
        lines = redact("\n".join(last_lines), secrets).splitlines()
        said = redact(f"Command {side.upper()} {error}.", secrets)
        return _CommandFailed(f"{said} Its last lines:" if lines else said, *lines)


def _take_turns(question: Question, result: AbResult, progress: Progress) -> None:
    began, leaders = time.monotonic(), analysis.who_goes_first(random.Random())
    turns = _Turns(question, began + question.budget)
    progress.started("A and B", "warming up")
    warm_up = turns.pair(next(leaders))
    if time.monotonic() - began > question.budget / 10:  # Too dear to throw away.
        result.pairs.append(warm_up)
    else:
        leaders = analysis.who_goes_first(random.Random())
    taken = 1
    while len(result.pairs) < analysis.MOST_PAIRS:
        spent = time.monotonic() - began
        if spent + spent / taken > question.budget:
            return
        progress.started(f"pair {len(result.pairs) + 1}", f"{spent:.0f} of {question.budget:g} s")
        result.pairs.append(turns.pair(next(leaders)))
        taken += 1
        if len(result.pairs) in analysis.LOOKS:
            found = _look(result, is_last=False)
            if found.is_clear(result.margin):
                result.stopped = "clear"
                return
            progress.note(so_far(result))


def _look(result: AbResult, is_last: bool) -> analysis.Estimate:
    found = analysis.estimate(result.ratios, is_last)
    result.ratio, result.low, result.high = found
    return found


def _answer(question: Question, result: AbResult, progress: Progress) -> None:
    cut_off = ""
    try:
        _take_turns(question, result, progress)
    except _OutOfTime as side:
        cut_off = f"; {side} was still running"
    except KeyboardInterrupt:
        result.stopped = "interrupted"
    except _CommandFailed as failure:
        result.short_error, *result.last_lines = failure.args
        result.stopped, result.error = "error", "\n  ".join(failure.args)
    if result.stopped == "budget" and not result.pairs:
        result.error = (
            f"The two commands did not finish once within {question.budget:g} s{cut_off}. "
            "Raise --budget, or make them shorter."
        )
    if result.pairs:
        found = _look(result, is_last=result.stopped == "budget")
        # Whoever stops it by hand has chosen the moment, so that look proves nothing.
        if result.stopped in ("clear", "budget"):
            result.verdict = found.answer(result.margin)


def _contention(seen: Conditions, cpus: int) -> str | None:
    if (seen.steal or 0) >= 0.05:
        return f"the hypervisor took {seen.steal:.0%} of the CPU time for other guests"
    # The commands have gone, and with them the count of how long they waited for a CPU.
    if is_contended(seen.model_copy(update={"waiting": None}), cpus):
        who = f", above all {seen.busiest_other}" if seen.busiest_other else ""
        return f"other processes used {seen.other_cpus:.1f} of {cpus} CPUs{who}"
    return None


def _as_figures(result: AbResult) -> BenchmarkResult:
    """Return the result as figures for MLflow's charts. None of them is judged."""
    figures = BenchmarkResult(name=AB, status="ok", seconds=result.seconds)
    if result.error:
        figures.status, figures.reason = "failed", result.error
    if result.ratio:
        ratio = Measurement(value=result.ratio, unit="×", low=result.low, high=result.high)
        ends = {"ab.low": result.low, "ab.high": result.high}
        figures.measurements = {"ab.ratio": ratio} | {
            name: Measurement(value=end, unit="×") for name, end in ends.items() if end
        }
    for side in "ab":
        points = [Point(x=n, y=getattr(pair, side)) for n, pair in enumerate(result.pairs, 1)]
        figures.curves[f"ab.pairs.{side}"] = Curve(x="pair", unit=result.unit, points=points)
    return figures


def compare_commands(
    question: Question, settings: Settings, home: Home, progress: Progress, publish: bool = True
) -> tuple[Record, str | None]:
    """The stored record, and why it could not be published."""
    if question.seconds and not question.pattern and question.lower_is_better is not None:
        raise UsageError(
            "With --for and no --pattern, the figure is steps/s and needs no direction."
        )
    require_own_code({"A": question.a, "B": question.b}, environ.of_the_user())
    home.prepare()
    with answering.alone(AB, settings, home, progress):
        record = answering.new_record(AB, settings, home)
        hardware = record.hardware
        result = record.ab = AbResult(
            id=record.id,
            a=redact(question.a, question.secrets),
            b=redact(question.b, question.secrets),
            pattern=question.pattern,
            lower_is_better=bool(question.lower_is_better) or question.is_timed,
            watched_seconds=question.seconds,
            margin=question.margin / 100,
        )
        record.settings = {"a": result.a, "b": result.b} | question.model_dump(
            exclude={"a", "b"}, by_alias=True
        )
        progress.note(f"Running A and B by turns, for at most {question.budget:g} s.")
        watch, began = LoadWatch(hardware.cpu.allowed), time.monotonic()
        watch.begin()
        _answer(question, result, progress)
        result.seconds = round(time.monotonic() - began, 2)
        cpus = len(hardware.cpu.allowed) or hardware.cpu.usable
        result.contention = _contention(watch.finish(), cpus)
        record.add(_as_figures(result))
        record.verdict = "error" if result.error else _VERDICTS.get(result.verdict, "pass")
        publish = publish and result.stopped != "interrupted"
        return answering.keep(record, settings, home, progress, publish)
