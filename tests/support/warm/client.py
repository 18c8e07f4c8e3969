"""A Popen that asks a warm interpreter for a fork, where one suits the command."""

import json
import os
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from warm import FOLDER
from warm.kinds import kind_for

_PASSED_ON = {"stdin", "stdout", "stderr", "pass_fds", "cwd", "env", "start_new_session"}
_ONLY_FOR_THE_CALLER = {"bufsize", "text", "encoding", "errors"}


def hear_ctrl_c():
    """As `preexec_fn`. A shell ignores Ctrl-C in background jobs, and children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Popen(subprocess.Popen):
    _line = None  # The interpreter sends the fork's exit code over it.

    def __init__(self, args, *positional, **options):
        self._options = options
        given = {name for name in options if options[name] is not hear_ctrl_c}  # A fork hears it.
        self._may_fork = not positional and given <= _PASSED_ON | _ONLY_FOR_THE_CALLER
        super().__init__(args, *positional, **options)

    def _get_handles(self, *streams):
        self._ends = super()._get_handles(*streams)
        return self._ends

    def _execute_child(self, args, *rest):
        if self._may_fork and isinstance(args, list) and self._fork(list(map(os.fsdecode, args))):
            self._close_pipe_fds(*self._ends)
        else:
            super()._execute_child(args, *rest)

    def _fork(self, command):
        given = self._options.get("env")
        environment = dict(os.environ if given is None else given)
        if FOLDER not in environment or not (kind := kind_for(command, environment)):
            return False
        stdin, _, _, stdout, _, stderr = self._ends
        files = {at: at if end == -1 else end for at, end in enumerate((stdin, stdout, stderr))}
        files |= {number: number for number in self._options.get("pass_fds", ())}
        request = {
            "module": command[3],
            "arguments": command[4:],
            "environment": {name: os.fsdecode(value) for name, value in environment.items()},
            "folder": str(Path(self._options.get("cwd") or ".").resolve(strict=True)),
            "numbers": list(files),
        }
        line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        line.connect(f"{environment[FOLDER]}/{kind}")
        socket.send_fds(line, [json.dumps(request).encode()], list(files.values()))
        if not (pid := int(line.recv(100))):
            line.close()
            return False
        self.pid, self._line = pid, line
        return True

    def poll(self):
        if self._line is None:
            return super().poll()
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)
        return None

    def wait(self, timeout=None):
        if self._line is None:
            return super().wait(timeout)
        if self.returncode is None:
            self._line.settimeout(timeout and max(0, timeout))
            try:
                self.returncode = int(self._line.recv(100) or -signal.SIGKILL)
            except (TimeoutError, BlockingIOError):
                raise subprocess.TimeoutExpired(self.args, timeout) from None
            self._line.close()
        return self.returncode


def install():
    subprocess.Popen = Popen
