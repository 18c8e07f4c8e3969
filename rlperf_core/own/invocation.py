"""One run of a command of the user's. It is over when it exits, and what it left is ended."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from rlperf_core.harness.lock import lock_within
from rlperf_core.harness.supervisor import death
from rlperf_core.own.printed import plain
from rlperf_core.processes import owned
from rlperf_core.records.results import Failure

_LONGEST_LINE = 100_000
_FLUSH_SECONDS = 0.25  # For a `tee` that outlives the command.
_SHELL_SIGNALS = {128 + number: -number for number in (signal.SIGBUS, signal.SIGKILL)}


@dataclass(frozen=True)
class Finished:
    code: int
    seconds: float
    output: Path
    was_cut_off: bool

    def lines(self) -> Iterator[str]:
        """Each state of a progress bar is one."""
        with self.output.open(encoding="utf-8", errors="replace") as text:
            yield from iter(lambda: text.readline(_LONGEST_LINE), "")

    def last_lines(self, most: int) -> list[str]:
        return [plain(line).rstrip()[:300] for line in deque(filter(str.strip, self.lines()), most)]

    def failure(self) -> Failure:
        if (code := _SHELL_SIGNALS.get(self.code, self.code)) < 0:
            return death(code)
        return Failure(kind="crash", message=f"exited with code {code}")


def _copy(pipe: IO[bytes], file: Path, echo: Callable[[bytes], object]) -> None:
    """Nothing is parsed meanwhile, so that a talkative command never waits for us."""
    with pipe, file.open("wb", buffering=0) as kept:
        while chunk := os.read(pipe.fileno(), 1 << 16):
            kept.write(chunk)
            echo(chunk)


@contextmanager
def invoked(
    words: Sequence[str],
    environment: Mapping[str, str],
    directory: Path | None = None,
    seconds: float = threading.TIMEOUT_MAX,
    echo: Callable[[bytes], object] = len,
) -> Iterator[Finished]:
    """Its output can be read within the block. After `seconds`, it is cut off."""
    with tempfile.TemporaryDirectory(prefix="rlperf-", ignore_cleanup_errors=True) as folder:
        output, cut_off = Path(folder, "output"), threading.Event()
        environment = {**environment, **lock_within(Path(folder))}
        start = time.perf_counter()
        with owned(
            words, env=environment, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:

            def cut() -> None:
                cut_off.set()
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

            reader = threading.Thread(None, _copy, args=(process.stdout, output, echo), daemon=True)
            # Waiting with a timeout would poll, and add up to 50 ms to the time.
            deadline = threading.Timer(min(seconds, threading.TIMEOUT_MAX), cut)
            reader.start()
            deadline.start()
            try:
                code, took = process.wait(), time.perf_counter() - start
            finally:
                deadline.cancel()
            reader.join(_FLUSH_SECONDS)
        reader.join(1)
        yield Finished(code, took, output, cut_off.is_set())
