"""Addresses in MLflow's UI."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from urllib.parse import quote

import psutil

from rlperf_core.files import write_atomically
from rlperf_core.home import Home
from rlperf_core.records.run import Tracking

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


def run_link(tracking: Tracking, home: Home) -> str:
    page = f"experiments/{tracking.experiment_id}/runs/{tracking.run_id}"
    return f"{_base(tracking, home)}/#/{page}?{WORKFLOW}"


def compare_link(runs: Sequence[Tracking], home: Home) -> str:
    def listed(ids: Sequence[str]) -> str:
        return quote('["' + '","'.join(dict.fromkeys(ids)) + '"]')

    return (
        f"{_base(runs[0], home)}/#/compare-runs?runs={listed([run.run_id for run in runs])}"
        f"&experiments={listed([run.experiment_id for run in runs])}&{WORKFLOW}"
    )
