"""The families that are known: those of the catalogue's benchmarks, and of plug-ins."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points

from rlperf_core.analysis.family import Family
from rlperf_core.benchmarks import catalogue, names  # noqa: F401 - they declare families
from rlperf_core.records.results import Labels

ENTRY_POINT = "rlperf.benchmarks"
_UNKNOWN = Family()


def _descendants(kind: type[Family]) -> Iterator[type[Family]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


@cache
def declared() -> list[type[Family]]:
    for entry in entry_points(group=ENTRY_POINT):
        with suppress(Exception):  # Stored runs still open; a new run says what is wrong with it.
            entry.load()
    return [kind for kind in _descendants(Family) if vars(kind).get("name")]


@cache
def _known() -> dict[str, Family]:
    return {kind.name: kind() for kind in declared()}


def identify(metric: str, family: str | None, labels: Labels, stage: str) -> tuple[Family, Labels]:
    if family:
        return _known().get(family, _UNKNOWN), labels
    if ours := names.recognise(metric):
        return _known()[ours[0]], ours[1] | labels
    guessed, read = names.guess(metric, stage)
    return guessed, read | labels
