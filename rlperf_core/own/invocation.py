"""One run of a command of the user's. It is over when it exits, and what it left is ended."""

import codecs
import fcntl
import io
import math
import os
import select
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from rlperf_core.harness.lock import lock_within
from rlperf_core.harness.supervisor import death
from rlperf_core.own.line_forms import plain
from rlperf_core.processes import owned
from rlperf_core.records.results import Failure

_IN_MEMORY = 8_000_000  # Only more output than this needs room in TMPDIR.
_CHUNK, _END = 1 << 18, 200_000
# A `tee` or a filter may outlive the command. It is heard until it pauses, but not for ever.
_PAUSE_SECONDS, _LINGER_SECONDS = 0.25, 2.0
_SHELL_SIGNALS = {128 + number: -number for number in (signal.SIGBUS, signal.SIGKILL)}


class OutputLost(Exception):
    """What a command printed could not be kept. Its text follows "the command"."""


@dataclass(frozen=True)
class Finished:
    code: int
    seconds: float
    output: IO[bytes]
    was_cut_off: bool

    def text(self, start: int = 0) -> Iterator[str]:
        """Yield the output in chunks of any length. Each state of a progress bar is a line."""
        decoder = io.IncrementalNewlineDecoder(
            codecs.getincrementaldecoder("utf8")("replace"), True
        )
        self.output.seek(start)
        while chunk := self.output.read(_CHUNK):
            yield decoder.decode(chunk)
        yield decoder.decode(b"", final=True)

    def last_lines(self, most: int) -> list[str]:
        start = max(0, self.output.seek(0, os.SEEK_END) - _END)
        lines = [line for line in "".join(self.text(start)).split("\n") if line.strip()]
        if start:  # The first has lost its beginning, and half a secret could not be masked.
            del lines[:1]
        return [plain(line).rstrip()[:300] for line in lines[-most:]]

    def failure(self) -> Failure:
        if (code := _SHELL_SIGNALS.get(self.code, self.code)) < 0:
            return death(code)
        return Failure(kind="crash", message=f"exited with code {code}")


class _Waiter(threading.Thread):
    """Notes the moment at which a process exits, and kills it if that takes too long."""

    def __init__(self, process: "subprocess.Popen[bytes]", seconds: float) -> None:
        super().__init__(daemon=True)
        self._process, self.exited, self.has_cut_off = process, math.inf, False
        # Waiting with a timeout would poll, and add up to 50 ms to the time.
        self._deadline = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._cut_off)
        self._deadline.daemon = True

    def run(self) -> None:
        self._deadline.start()
        self._process.wait()
        self.exited = time.perf_counter()
        self._deadline.cancel()

    def _cut_off(self) -> None:
        self.has_cut_off = True
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def _printed(pipe: IO[bytes], waiter: _Waiter) -> Iterator[bytes]:
    """Yield all that the command wrote, however long the caller takes over each chunk."""
    ready, size = select.poll(), 1 << 16
    ready.register(pipe, select.POLLIN)
    give_up = math.inf
    while time.monotonic() < give_up:
        is_over = not waiter.is_alive()
        if is_over:  # One read of this size empties the pipe of what the command left in it.
            size = fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)
        if ready.poll(1000 * _PAUSE_SECONDS):
            if not (chunk := os.read(pipe.fileno(), size)):
                return
            yield chunk
        elif is_over:
            return
        if is_over:
            give_up = min(give_up, time.monotonic() + _LINGER_SECONDS)


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputLost(
            f"has no room for its output in {tempfile.tempdir or 'any temporary folder'}: "
            f"{error.strerror}. Set TMPDIR to a folder with room, or have it print less"
        ) from error


@contextmanager
def _store() -> Iterator[IO[bytes]]:
    output = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
    try:
        yield output
    finally:
        with suppress(OSError):  # Closing tries a write that has failed once more.
            output.close()


@contextmanager
def invoked(
    words: Sequence[str],
    environment: Mapping[str, str],
    directory: Path | None = None,
    seconds: float = threading.TIMEOUT_MAX,
    echo: Callable[[bytes], object] = len,
) -> Iterator[Finished]:
    """Run a command, and cut it off after `seconds`. Its output can be read within the block.

    Nothing is parsed while it runs, so that a talkative command never waits for that.
    """
    with _store() as output:
        with ExitStack() as running:
            with _needing_room():
                folder = tempfile.TemporaryDirectory(prefix="rlperf-", ignore_cleanup_errors=True)
            environment = {**environment, **lock_within(Path(running.enter_context(folder)))}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            start = time.perf_counter()
            process = running.enter_context(owned(words, env=environment, cwd=directory, **pipes))
            assert process.stdout is not None
            waiter = _Waiter(process, seconds)
            waiter.start()
            for chunk in _printed(running.enter_context(process.stdout), waiter):
                echo(chunk)
                with _needing_room():
                    output.write(chunk)
                    output.flush()
            waiter.join()
        yield Finished(process.returncode, waiter.exited - start, output, waiter.has_cut_off)
