"""Dropping old flow runs from the home's own Prefect database. A user's server is never touched.

Prefect's API would need a running server, and leaves a run's subflows and events behind.
"""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime

from rlperf_core.errors import RlperfError
from rlperf_core.home import Home

# The flow runs that go: those named, those that never measured, and the subflows of either.
_CHOOSE = """
INSERT OR IGNORE INTO going SELECT id FROM flow_run WHERE created < :before
AND state_name IN ('Merged', 'Skipped', 'Changed', 'Unchanged')
AND flow_id IN (SELECT id FROM flow WHERE name LIKE 'rlperf%')
"""
_TASKS = "SELECT id FROM task_run WHERE flow_run_id IN going"
_SUBFLOWS = (
    f"INSERT OR IGNORE INTO going SELECT id FROM flow_run WHERE parent_task_run_id IN ({_TASKS})"
)
_EVENTS = """
CREATE TEMP TABLE gone_events AS SELECT DISTINCT event_id FROM event_resources
WHERE resource_id IN (SELECT 'prefect.flow-run.' || id FROM going)
"""
_ROWS = {
    "events": "id IN gone_events",
    "event_resources": "event_id IN gone_events",
    "log": "flow_run_id IN going",
    "artifact": "flow_run_id IN going",
    "artifact_collection": "flow_run_id IN going",
    "task_run_state": f"task_run_id IN ({_TASKS})",
    "task_run": "flow_run_id IN going",
    "flow_run_state": "flow_run_id IN going",
    "flow_run": "id IN going",
}


@contextmanager
def _chosen(home: Home, ids: Collection[str], before: datetime) -> Iterator[sqlite3.Connection]:
    file = home.prefect / "prefect.db"
    try:
        with closing(sqlite3.connect(file, timeout=30)) as db:
            db.execute("CREATE TEMP TABLE going (id TEXT PRIMARY KEY)")
            db.executemany("INSERT OR IGNORE INTO going VALUES (?)", [(each,) for each in ids])
            db.execute(_CHOOSE, {"before": f"{before:%Y-%m-%d %H:%M:%S}"})
            db.execute(_SUBFLOWS)
            db.commit()  # Or a write by the server meanwhile would refuse ours.
            yield db
    except sqlite3.Error as error:
        raise RlperfError(f"Cannot prune {file}: {error}.") from error


def size_of(home: Home, ids: Collection[str], before: datetime) -> int:
    """An estimate in bytes: these flow runs' share of the file."""
    if not (file := home.prefect / "prefect.db").exists():
        return 0
    with _chosen(home, ids, before) as db:
        [(share,)] = db.execute("SELECT avg(id IN going) FROM flow_run")
        [(tables,)] = db.execute("SELECT count(*) FROM sqlite_master WHERE rootpage")
        [(page,)] = db.execute("PRAGMA page_size")
    return int((share or 0) * max(0, file.stat().st_size - tables * page))


def drop(home: Home, ids: Collection[str], before: datetime, shrink: bool) -> None:
    """Without `shrink`, the file keeps its size and later runs use the room."""
    if not (home.prefect / "prefect.db").exists():
        return
    with _chosen(home, ids, before) as db:
        db.execute(_EVENTS)
        with db:
            for table, condition in _ROWS.items():
                db.execute(f"DELETE FROM {table} WHERE {condition}")
        if shrink:
            with suppress(sqlite3.OperationalError):  # A busy server, or no room for the copy.
                db.execute("VACUUM")
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
