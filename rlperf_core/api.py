"""The public Python API. docs/results.md describes it, and what else may be relied on."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rlperf_core.errors import RlperfError, UsageError
from rlperf_core.home import Home
from rlperf_core.processes import owned, python_module
from rlperf_core.records.run import Record
from rlperf_core.store import exporting
from rlperf_core.store.local import Records, parse_record

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["Record", "RlperfError", "UsageError", "history", "load", "run"]


def _records(home: str | Path | None) -> Records:
    return Records(Home.locate(Path(home) if home else None))


def run(
    profile: str | None = None,
    *,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    reason: str | None = None,
    settings: Mapping[str, str | float | bool | Sequence[str]] | None = None,
    config: str | Path | None = None,
    home: str | Path | None = None,
    publish: bool = True,
) -> Record:
    """Run the suite and return its record, whatever the verdict.

    `settings` takes the keys of `--set`. With `publish=False`, neither Prefect nor MLflow is used.
    It runs in a process of its own, so the caller's Prefect settings and threads are untouched.
    """
    named = {"profile": profile, "reason": reason, "config": config, "home": home}
    options = [f"--{name}={value}" for name, value in named.items() if value is not None]
    for name, globs in (("only", only), ("skip", skip)):
        options += [f"--{name}={glob}" for glob in ([globs] if isinstance(globs, str) else globs)]
    options += [
        f"--set={key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in (settings or {}).items()
    ]
    command = python_module("rlperf_core", "run" if publish else "measure", *options, "--json=-")
    with owned(command, grace=10, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        output, messages = process.communicate()
    if output:
        return parse_record(output, "the run's output")
    problem = messages.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("Error: ")
    raise (UsageError if process.returncode == UsageError.exit_code else RlperfError)(problem)


def load(run: str = "latest", *, home: str | Path | None = None) -> Record:
    """A stored run, by a prefix of its id, its MLflow run id, or "latest"."""
    return _records(home).find(run)


def history(
    *, machine: str | None = None, all_metrics: bool = False, home: str | Path | None = None
) -> "DataFrame":
    """A row for each run, oldest first, and a column for each judged metric."""
    records = _records(home)
    runs = [each for each in records.summaries() if machine in (None, each.machine)]
    return exporting.frame(records, runs, all_metrics)
