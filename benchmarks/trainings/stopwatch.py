"""The true phases and steps of a training, for benchmarks/explain.py.

A phase is only a number here, so that nothing in a script's source or stacks tells it to rlperf.
"""

import atexit
import os
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Triples of a time, the phase that begins then, and the steps so far.
_events, _phase, _steps = array("d"), 4, 0


def mark(phase: int) -> int:
    global _phase
    earlier, _phase = _phase, phase
    _events.extend((time.time(), phase, _steps))
    return earlier


def around(
    owner: Any, name: str, phase: int | None, steps: Callable[[Any], int] | None = None
) -> None:
    """Time a method as a phase, and count the steps that each call makes."""
    method = getattr(owner, name)

    def inner(self: Any, *arguments: Any, **options: Any) -> Any:
        global _steps
        earlier = None if phase is None else mark(phase)
        try:
            return method(self, *arguments, **options)
        finally:
            _steps += steps(self) if steps else 0
            if earlier is not None:
                mark(earlier)

    setattr(owner, name, inner)


def _save(pid: int = os.getpid()) -> None:
    if os.getpid() == pid and _events:
        Path(os.environ["STOPWATCH"]).write_bytes(_events.tobytes())


atexit.register(_save)
