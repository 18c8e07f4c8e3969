"""The families and the kinds of benchmark that are known: the catalogue's, and plug-ins'."""

import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import TypeVar

from rlperf_core.analysis.family import Family
from rlperf_core.benchmarks import catalogue  # noqa: F401 - importing it declares them
from rlperf_core.benchmarks.guessed import Guessed
from rlperf_core.benchmarks.lowlevel import network  # noqa: F401
from rlperf_core.records import names
from rlperf_core.records.results import Labels

ENTRY_POINT = "rlperf.benchmarks"
_UNKNOWN = Family()
_guessed = cache(Guessed)

T = TypeVar("T")


def plug_ins() -> EntryPoints:
    return _plug_ins_on(tuple(sys.path))


@cache
def _plug_ins_on(search_path: tuple[str, ...]) -> EntryPoints:
    """Looking opens a file of every installed package, so it is done once for each search path."""
    return entry_points(group=ENTRY_POINT)


@cache
def _load_plug_ins() -> None:
    for entry in plug_ins():
        with suppress(Exception):  # Stored runs still open; a new run says what is wrong with it.
            entry.load()


def subclasses(base: type[T]) -> list[type[T]]:
    _load_plug_ins()
    return [each for child in base.__subclasses__() for each in (child, *subclasses(child))]


@cache
def declared() -> list[type[Family]]:
    return [kind for kind in subclasses(Family) if vars(kind).get("name")]


@cache
def _known() -> dict[str, Family]:
    return {kind.name: kind() for kind in declared()}


def identify(metric: str, family: str | None, labels: Labels, stage: str) -> tuple[Family, Labels]:
    family, labels = names.identity(metric, family, labels)
    if family:
        return _known().get(family, _UNKNOWN), labels
    guess = names.guess(metric)
    return _guessed(guess, stage, _known().get(guess.judged_as or "")), labels
