"""Files from elsewhere as records. A file is read whole before anything is stored."""

import hashlib
import re
import zipfile
import zlib
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from rlperf_core.benchmarks.names import place_of
from rlperf_core.errors import UsageError
from rlperf_core.files import read_user_text
from rlperf_core.privacy import redact
from rlperf_core.records.hardware import Gpu
from rlperf_core.records.results import BenchmarkResult
from rlperf_core.records.run import IMPORTED, Record
from rlperf_core.store import tables
from rlperf_core.store.importers import bandwidth_test, nvbandwidth, superbench, table
from rlperf_core.store.importers.found import Found
from rlperf_core.store.local import RECORD, Records, parse_record
from rlperf_core.store.tracking import HOME_URI

MAX_BUNDLE_MB, MAX_ROWS = 1000, 2000
# No part may start with a dot, so nothing in a bundle can point outside its run's folder.
_MEMBER = re.compile(r"([\w-]{1,64})/((?:logs/)?\w[\w.-]{0,200})", re.ASCII)


@dataclass
class Arrival:
    record: Record
    files: dict[str, str] = field(default_factory=dict)


def read(path: Path, machine: str | None = None) -> list[Arrival]:
    """`machine` says whose results these are, in place of whatever the file says."""
    if zipfile.is_zipfile(path):
        arrivals = _bundle(path)
    elif re.match(r'\s*\{[^{]*"format"\s*:', text := read_user_text(path, tables.MAX_MB)):
        arrivals = [Arrival(parse_record(text, path))]
    else:
        return _foreign(path, text, machine)
    for arrival in arrivals:
        record = arrival.record
        record.machine = machine or record.machine
        if record.tracking and record.tracking.uri == HOME_URI:  # That was another home's MLflow.
            record.tracking = None
    return arrivals


def keep(records: Records, arrival: Arrival) -> bool:
    """Whether it was new. A whole run replaces an unfinished copy, or its row from a table."""
    record = arrival.record
    if records.has(record.id):
        here = records.load(record.id)
        if here.verdict or not record.verdict:
            arrival.record = here
            return False
    for name, text in arrival.files.items():
        records.write(record.id, name, text)
    records.save(record)
    return True


def _bundle(path: Path) -> list[Arrival]:
    runs: dict[str, dict[str, str]] = {}
    try:
        with zipfile.ZipFile(path) as bundle:
            members = [member for member in bundle.infolist() if not member.is_dir()]
            if not any(member.filename.endswith(f"/{RECORD}") for member in members):
                raise UsageError(
                    f"{path} is not an rlperf bundle. Save a spreadsheet as CSV first."
                )
            if sum(member.file_size for member in members) > MAX_BUNDLE_MB * 10**6:
                raise UsageError(f"{path} unpacks to more than the limit of {MAX_BUNDLE_MB} MB.")
            for member in members:
                if not (match := _MEMBER.fullmatch(member.filename)):
                    raise UsageError(
                        f"{path} holds {member.filename!r}, which no rlperf bundle does."
                    )
                runs.setdefault(match[1], {})[match[2]] = bundle.read(member).decode(
                    errors="replace"
                )
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError) as error:
        raise UsageError(f"{path} is damaged: {error}.") from error
    return [
        Arrival(parse_record(files.pop(RECORD, ""), f"{path}: {name}"), files)
        for name, files in runs.items()
    ]


def _foreign(path: Path, text: str, machine: str | None) -> list[Arrival]:
    try:
        runs = nvbandwidth.parse(text) or bandwidth_test.parse(text) or superbench.parse(text)
        runs = runs or table.parse(tables.read_table(path))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"Cannot import {path}: {error}.") from error
    runs = [found for found in runs if found.figures]
    if not runs:
        raise UsageError(f"{path} holds no results.")
    if len(runs) > MAX_ROWS:
        raise UsageError(f"{path} has {len(runs):,} runs; the limit is {MAX_ROWS:,} a file.")
    if machine and runs[0].tool == "SuperBench" and len({found.machine for found in runs}) > 1:
        raise UsageError(f"{path} holds several nodes, so --machine cannot name them all.")
    saved = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    arrivals = []
    for at, found in enumerate(runs):
        record = _record(found, at, machine, path)
        record.started = record.finished = found.started or saved - timedelta(
            seconds=len(runs) - 1 - at
        )
        # The source is kept once, with the file's first run.
        arrivals.append(Arrival(record, {} if at else {"source.txt": redact(text)}))
        record.settings["source"] = {
            "tool": found.tool,
            "file": path.name,
            "kept_with": arrivals[0].record.id,
        }
    return arrivals


def _record(found: Found, position: int, machine: str | None, path: Path) -> Record:
    # From the values, not the bytes: a file saved again, or a table that grew, adds nothing twice.
    values = sorted((name, f"{figure.value:.9g}") for name, figure in found.figures.items())
    identity = repr((found.tool, machine or found.machine, found.started or position, values))
    record = Record(
        id=found.id or hashlib.sha256(identity.encode()).hexdigest()[:12],
        machine=machine or found.machine or f"imported-{path.stem}",
        reason=redact(f"{found.tool}: {found.label or path.name}"),
        profile=IMPORTED,
    )
    record.hardware.gpus = [
        Gpu(index=index, name=name, driver=found.driver)
        for index, name in sorted(found.gpus.items())
    ]
    for name, figure in found.figures.items():
        stage, gpu = place_of(name)
        record.add(
            BenchmarkResult(
                name=name,
                status="ok",
                stage=stage,
                gpu=gpu,
                key=found.keys.get(name, f"{IMPORTED}:{found.tool}"),
                measurements={name: figure},
                curves={key: curve for key, curve in found.curves.items() if key.startswith(name)},
            )
        )
    record.benchmarks += [
        BenchmarkResult(name=name, status="failed", reason=why)
        for name, why in found.failures.items()
    ]
    return record
