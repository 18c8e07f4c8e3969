"""Addresses in MLflow's UI."""

import json
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import psutil

from rlperf_core.files import write_atomically
from rlperf_core.home import Home
from rlperf_core.records.run import Record, Tracking
from rlperf_core.store.local import Records

UI_PORT = 5000
# Without this, the UI opens on its pages for language models.
WORKFLOW = "workflowType=machine_learning"
_UI_FILE = "ui.json"


def _who(home: Home, pid: int) -> list[object]:
    """Neither a copied home nor a reused process id has the same."""
    return [str(home.root), pid, psutil.Process(pid).cmdline()]


@contextmanager
def announcing_ui(home: Home, pid: int, port: int) -> Iterator[None]:
    file = home.root / _UI_FILE
    write_atomically(file, json.dumps({"port": port, "server": _who(home, pid)}))
    try:
        yield
    finally:
        if ui_port(home) in (None, port):  # Or a second UI has taken over.
            file.unlink(missing_ok=True)


def ui_port(home: Home) -> int | None:
    """Return the port of this home's running `rlperf ui`."""
    with suppress(OSError, ValueError, LookupError, TypeError, psutil.Error):
        found = json.loads((home.root / _UI_FILE).read_bytes())
        if found["server"] == _who(home, found["server"][1]):
            return int(found["port"])
    return None


def _base(tracking: Tracking, home: Home) -> str:
    if tracking.uri.startswith("http"):
        return tracking.uri.replace("***@", "").rstrip("/")
    return f"http://127.0.0.1:{ui_port(home) or UI_PORT}"


def hint(tracking: Tracking, home: Home) -> str:
    """What to put after a link, if nothing serves it yet."""
    if tracking.uri.startswith("http") or ui_port(home):
        return ""
    is_default = home.root == Path("mlruns").resolve() and "RLPERF_HOME" not in os.environ
    return f" (after `rlperf ui{'' if is_default else f' --home {shlex.quote(str(home.root))}'}`)"


def run_link(tracking: Tracking, home: Home) -> str:
    page = f"experiments/{tracking.experiment_id}/runs/{tracking.run_id}"
    return f"{_base(tracking, home)}/#/{page}?{WORKFLOW}"


def last_good(record: Record, records: Records) -> Tracking | None:
    """Where the run's last good one is, if that is in the same MLflow."""
    earlier = records.summary(record.last_good) if record.last_good else None
    good, ours = earlier.tracking if earlier else None, record.tracking
    return good if good and ours and good.uri == ours.uri and not good.deleted else None


def compare_link(runs: Sequence[Tracking], home: Home) -> str:
    return f"{_base(runs[0], home)}/{compare_page(runs)}"


def compare_page(runs: Sequence[Tracking]) -> str:
    def listed(ids: Sequence[str]) -> str:
        return quote('["' + '","'.join(dict.fromkeys(ids)) + '"]')

    return (
        f"#/compare-runs?runs={listed([run.run_id for run in runs])}"
        f"&experiments={listed([run.experiment_id for run in runs])}&{WORKFLOW}"
    )
