"""The warm interpreters of one run of the tests."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rlperf_core.processes import owned, python_module
from warm import FOLDER
from warm.kinds import KINDS


@contextmanager
def _interpreter(kind, folder):
    environment = os.environ | KINDS[kind].variables
    environment["PYTHONPATH"] = str(Path(__file__).parent.parent)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder}/{kind}")
        listener.listen()
        command = python_module("warm.server", kind, listener.fileno())
        files = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()]}
        with owned(command, env=environment, cwd=folder, **files) as process:
            listener.close()  # Or, were it to die, a request would wait for ever.
            yield
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=30)  # It saves its line coverage as it exits.


@contextmanager
def interpreters():
    """One of each kind, for this process and those that it starts. Each loads when first asked."""
    with tempfile.TemporaryDirectory(prefix="rlperf-warm-") as folder, ExitStack() as stack:
        for kind in KINDS:
            stack.enter_context(_interpreter(kind, folder))
        os.environ[FOLDER] = folder
        stack.callback(os.environ.pop, FOLDER)
        yield
