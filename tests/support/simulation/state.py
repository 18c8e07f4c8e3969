"""A simulated machine on disk, which every process reads afresh, so that a test can change it."""

import json
import os
import time
from pathlib import Path

FOLDER, BACKEND = "SIMULATED_MACHINE", "SIMULATED_CUDA"
_COOLS_AFTER = 0.3


def folder():
    return Path(os.environ[FOLDER])


def has_cuda(environment):
    return BACKEND in environment and environment.get("CUDA_VISIBLE_DEVICES") != ""


def read():
    return json.loads((folder() / "machine.json").read_text())


def devices(machine):
    """Cards and their MIG slices."""
    return [each for card in machine["cards"] for each in (card, *card.get("slices", []))]


def mark_busy(device):
    (folder() / f"busy.{device['index']}").touch()


def is_busy(device):
    mark = folder() / f"busy.{device['index']}"
    return mark.exists() and time.time() - mark.stat().st_mtime < _COOLS_AFTER


def now(device):
    """What a device says at this moment: its `loaded` values win while it works."""
    return device | device.get("loaded", {}) if is_busy(device) else device


def open_context(device):
    (folder() / f"context.{device['key']}.{os.getpid()}").touch()


def contexts(device):
    pids = (int(mark.suffix[1:]) for mark in folder().glob(f"context.{device['key']}.*"))
    return [pid for pid in pids if os.path.exists(f"/proc/{pid}/cwd")]  # noqa: PTH110
