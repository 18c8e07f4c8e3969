"""Results as a table with a row for each run, or as a bundle of whole runs."""

import zipfile
from collections.abc import Sequence
from datetime import UTC
from pathlib import Path
from typing import TYPE_CHECKING

from rlperf_core.exchange.tables.headings import LOWER_IS_BETTER, LOWER_KEY
from rlperf_core.records.summary import Summary
from rlperf_core.store.local import SUMMARY, Records

if TYPE_CHECKING:
    from pandas import DataFrame

LABELS = ("run", "started", "machine", "profile", "reason", "verdict")


def frame(records: Records, runs: Sequence[Summary], all_metrics: bool = False) -> "DataFrame":
    import pandas as pd

    rows = []
    for run in runs:
        figures = records.load(run.id).metrics if all_metrics else run.entries
        labels = (
            run.id,
            run.started.astimezone(UTC),
            run.machine,
            run.profile,
            run.reason,
            run.verdict,
        )
        rows.append(
            dict(zip(LABELS, labels, strict=True))
            | {name: figure.value for name, figure in figures.items()}
        )
    return pd.DataFrame(rows, columns=None if rows else list(LABELS))


def _better_lower(runs: Sequence[Summary]) -> set[str]:
    return {name for run in runs for name, entry in run.entries.items() if entry.lower_is_better}


def as_csv(table: "DataFrame", runs: Sequence[Summary]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        return (
            f"'{cell}"
            if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
            else cell
        )

    # Without this, `check` would read a slower time as a gain.
    table = table.rename(columns={name: name + LOWER_IS_BETTER for name in _better_lower(runs)})
    return str(table.map(inert).rename(columns=inert).to_csv(index=False))


def write_parquet(table: "DataFrame", runs: Sequence[Summary], path: Path) -> None:
    """Its columns keep their plain names, so the directions go in its metadata."""
    table.attrs[LOWER_KEY] = sorted(_better_lower(runs))
    table.to_parquet(path)


def write_bundle(records: Records, runs: Sequence[Summary], path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as bundle:
        for run in runs:
            for file in sorted(records.folder(run.id).rglob("[!.]*")):
                if file.is_file() and file.name != SUMMARY:
                    bundle.write(file, file.relative_to(records.home.records))
