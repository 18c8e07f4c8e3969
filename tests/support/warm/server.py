"""One warm interpreter: `python -m warm.server KIND SOCKET`. It ends when its input does."""

import atexit
import fcntl
import gc
import io
import json
import os
import runpy
import select
import signal
import site
import socket
import sys
import tempfile
import threading
import time
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from simulation import hooks, state
from warm import client
from warm.kinds import KINDS, read_at_start

_SUPPORT = str(Path(__file__).parent.parent)
_STARTED_WITH = read_at_start(os.environ)
_DECLINED = b"0"


def _load(kind):
    gc.disable()
    os.environ["PREFECT_HOME"] = str(Path.cwd())
    if kind == "simulated_cuda":
        os.environ[state.BACKEND] = str(import_module("simulation.host").backend())
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        hooks.watch_imports()
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # A fork cannot use CUDA once it has started.
    for module in KINDS[kind].modules:
        import_module(module)
    gc.freeze()
    gc.enable()
    client.install()


def _search_path(environment):
    return list(filter(None, environment.get("PYTHONPATH", "").split(":")))


def _would_start_alike(environment):
    """Whether a new interpreter with these variables would have loaded the same modules."""
    folders = (Path(folder) for folder in _search_path(environment) if folder != _SUPPORT)
    offered = {file.stem for folder in folders for file in folder.glob("*")} - {"sitecustomize"}
    return read_at_start(environment) == _STARTED_WITH and offered.isdisjoint(sys.modules)


def _report_exits(lines):
    for pid in list(lines):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with lines.pop(pid) as line, suppress(ConnectionError):
                line.send(b"%d" % os.waitstatus_to_exitcode(status))


def _serve(listener):
    """Returns only in a fork, with the request and its open files."""
    lines, (bell, ringer) = {}, socket.socketpair()
    ringer.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(ringer.fileno())
    while sys.stdin not in (ready := select.select([sys.stdin, listener, bell], [], [])[0]):
        if bell in ready:
            bell.recv(4096)
            _report_exits(lines)
            continue
        line, _ = listener.accept()
        message, files, *_ = socket.recv_fds(line, 1 << 20, 64)
        request = json.loads(message) if message else None
        if not request or not _would_start_alike(request["environment"]):
            with line, suppress(ConnectionError):
                line.send(_DECLINED)
        elif pid := os.fork():
            lines[pid] = line
        else:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            os.setsid()
            line.send(b"%d" % os.getpid())
            for each in (line, listener, bell, ringer, *lines.values()):
                each.close()
            return request, files
        for file in files:
            os.close(file)
    sys.exit()


def _take_files(files, numbers):
    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        buffering = 0 if number and old.write_through else -1
        new = io.TextIOWrapper(
            os.fdopen(number, old.mode + "b", buffering, closefd=False),
            old.encoding,
            old.errors,
            line_buffering=old.line_buffering or os.isatty(number),
            write_through=old.write_through,
        )
        vars(sys).update({name: new, f"__{name}__": new})


def _take_environment(environment):
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    tempfile.tempdir = None
    installed = [folder for folder in sys.path if folder != _SUPPORT]
    sys.path[:] = [*map(os.path.abspath, _search_path(environment)), *installed]
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()
    if prefect := sys.modules.get("prefect"):  # It read its settings as it was imported.
        prefect.context.refresh_global_settings_context()
        prefect.logging.configuration.setup_logging(incremental=False)


def _run_and_exit(module):
    """As Python would, except for taking the modules apart, which copies most of a fork's pages."""
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        code = 0
    except SystemExit as ending:
        if not isinstance(code := ending.code or 0, int):
            raise
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def main():
    kind, listener = sys.argv[1], socket.socket(fileno=int(sys.argv[2]))
    if sys.stdin in select.select([sys.stdin, listener], [], [])[0]:
        return  # No test needed this kind, so it has imported nothing.
    _load(kind)
    request, files = _serve(listener)
    _take_files(files, request["numbers"])
    os.chdir(request["folder"])
    _take_environment(request["environment"])
    sys.argv[1:] = request["arguments"]
    warnings.filterwarnings("ignore", module="runpy")  # It warns that the module is loaded.
    _run_and_exit(request["module"])


if __name__ == "__main__":
    main()
