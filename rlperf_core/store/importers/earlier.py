"""Finding the run that an earlier import made of the same results, so that none is stored twice.

A run's id comes from its figures, and the first release read other figures from some files.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from rlperf_core.errors import UsageError
from rlperf_core.records.run import IMPORTED, Record
from rlperf_core.records.summary import GPU_IN_NAME
from rlperf_core.store.importers.found import Found
from rlperf_core.store.local import Records

SOURCE, UNNAMED = "source.txt", "imported-"


def _digits(values: Iterable[float]) -> Counter[str]:
    return Counter(f"{value:.9g}" for value in values)


def _stored(records: Records, machines: set[str]) -> list[Record]:
    found = []
    for row in records.rows():
        if row.profile == IMPORTED and (row.machine in machines or row.machine.startswith(UNNAMED)):
            with suppress(UsageError):
                found.append(records.load(row.id))
    return [record for record in found if "source" in record.settings]


def find_earlier(
    records: Records, runs: Sequence[tuple[Found, Record]], text: str, is_named: bool
) -> dict[str, Record]:
    """By the id of each new record. `is_named` says that the user gave their machine."""
    earlier = {new.id: records.load(new.id) for _, new in runs if records.has(new.id)}
    if not (
        missing := [(found, new) for found, new in runs if new.id not in earlier and not found.id]
    ):
        return earlier
    stored = _stored(records, {new.machine for _, new in missing})
    updated = {old.settings["source"].get("fingerprint"): old for old in stored}
    earlier |= {new.id: updated[new.id] for _, new in missing if new.id in updated}
    taken, about = {old.id for old in earlier.values()}, missing[0][1].settings["source"]
    free = [
        (
            old,
            _digits(metric.value for metric in old.metrics.values()),
            _has_source(records, old, about["file"], text),
        )
        for old in stored
        if old.id not in taken and old.settings["source"].get("tool") == about["tool"]
        if "fingerprint" not in old.settings["source"]
    ]
    # Those with the same date first, so that a row cannot take the run of another with its values.
    for is_strict in (True, False) if free else ():
        for found, new in (pair for pair in missing if pair[1].id not in earlier):
            values = _digits(figure.value for figure in found.figures.values())
            whole = values + _digits(found.numbers)
            for at, (old, had, is_from_it) in enumerate(free):
                is_theirs = old.machine == new.machine or (
                    not is_named and old.machine.startswith(UNNAMED)
                )
                fits = had == values or (is_from_it and had <= whole)
                is_undated = is_from_it or not found.started
                is_then = old.started == new.started or (not is_strict and is_undated)
                if is_theirs and fits and is_then:
                    earlier[new.id] = free.pop(at)[0]
                    break
    return earlier


def _has_source(records: Records, old: Record, file: str, text: str) -> bool:
    source = old.settings["source"]
    with suppress(OSError, ValueError):
        kept = records.folder(Path(str(source.get("kept_with"))).name) / SOURCE
        if kept.read_text("utf-8") == text:
            return True
    return bool(source.get("file") == file)


def take_place_of(old: Record, new: Record, is_dated: bool) -> None:
    """Its id, its decisions and its place in a baseline stay."""
    new.id, new.decisions, new.tracking = old.id, old.decisions, old.tracking
    new.machine = old.machine if new.machine.startswith(UNNAMED) else new.machine
    new.reason = old.reason if new.reason.endswith(new.settings["source"]["file"]) else new.reason
    if not is_dated:
        new.started, new.finished = old.started, old.finished
    keys = {GPU_IN_NAME.sub("", result.name): result.key for result in old.benchmarks}
    for result in new.benchmarks:
        result.key = keys.get(GPU_IN_NAME.sub("", result.name), result.key)
