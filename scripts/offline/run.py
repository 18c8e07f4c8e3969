"""Check and measure this node with no network, run the GPU tests, and leave a bundle to import."""

import argparse
import fcntl
import json
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
import traceback
import venv
from contextlib import suppress
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent
VENV = HERE / "installed"
PACKAGES = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(VENV)}))
PYTHON = (str(VENV / "bin/python"), "-P")
RLPERF = (*PYTHON, "-m", "rlperf_core")
BUNDLE = HERE / "results.zip"
# Found out here, because Python's own exit code, 1, would read as a failed node.
STARTS = "import rlperf_core.cli.app, rlperf_core.records.run, torch; torch.zeros(1).numpy()"
# As the GPU tests decide it. Without a card they would turn to a simulated one.
HAS_GPU = """
import pathlib
from rlperf_core.hardware.discovery import discover
found = discover(pathlib.Path())
print(bool(found.gpus or found.gpu_error))
"""


class InstallError(Exception):
    """Nothing can be measured."""


def step(log: Path, *command: str | Path, show: bool = True) -> int:
    if show:
        print(f"\n== {log.stem}", flush=True)
    with (
        log.open("ab", buffering=0) as file,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process,
    ):
        assert process.stdout
        try:
            while chunk := os.read(process.stdout.fileno(), 65536):
                file.write(chunk)
                if show:
                    sys.stdout.buffer.write(chunk)
                    sys.stdout.flush()
        except BaseException:
            process.terminate()  # rlperf then stops its workloads.
            file.write(process.communicate()[0])
            raise
    return process.returncode


def isolate() -> None:
    """Keep the node's settings and plug-ins away from pip and pytest."""
    for name in list(os.environ):
        if name.startswith(("PIP_", "PYTEST_")):
            del os.environ[name]
    os.environ.update(
        PIP_CONFIG_FILE=os.devnull, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTHONUNBUFFERED="1"
    )
    # Clusters give packages through PYTHONPATH, which would come before the packed ones.
    if given := os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = f"{PACKAGES}:{given}"


def install(log: Path) -> None:
    """Make an environment that looks in the packed wheels first, and then in the node's."""
    manifest = json.loads((HERE / "rlperf-pack.json").read_text())
    node = sorted(f"{found.name} {found.version}" for found in metadata.distributions())
    want = json.dumps([manifest, str(HERE), sys.executable, sys.path, node])
    stamp = VENV / "complete.json"  # Written last.
    if stamp.exists() and stamp.read_text() == want and Path(PYTHON[0]).exists():
        return
    print(f"Installing into {VENV}. This takes a minute or two, once.", flush=True)
    stamp.unlink(missing_ok=True)
    venv.create(VENV, clear=True, symlinks=True)  # Without pip it needs no ensurepip.
    # Unlike --system-site-packages, this also finds a torch in another virtual environment.
    (PACKAGES / "node.pth").write_text(
        "".join(f"import site; site.addsitedir({path!a})\n" for path in sys.path)
    )

    def pip(*arguments: str | Path) -> bool:
        program = HERE / "installer" / manifest["installer"][0] / "pip"
        options = ("--no-index", "--no-deps", "--no-cache-dir", "--disable-pip-version-check")
        return step(log, *PYTHON, program, "install", *options, *arguments, show=False) == 0

    # pip leaves alone what the node has, and takes a spare only where that is too old.
    spares = f"--find-links={(HERE / 'spare').as_uri()}"
    if not pip(spares, *manifest["borrowed"]):
        for requirement in manifest["borrowed"]:
            if not pip(spares, requirement):
                print(f"Warning: {requirement} is neither packed nor on this node.", flush=True)
    wheels = [HERE / "wheels" / name for name in manifest["wheels"]]
    if not pip("--ignore-installed", *wheels) or step(log, *PYTHON, "-c", STARTS, show=False):
        ending = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise InstallError(f"The install does not work: {ending}\nIts log is {log}.")
    stamp.write_text(want)


def gpu_tests(logs: Path) -> tuple[int, str]:
    """pytest's exit code, and what to say of it."""
    asked = subprocess.run([*PYTHON, "-c", HAS_GPU], capture_output=True, text=True)
    if asked.stdout.strip() == "False":
        return 0, "not run, because this node has no GPU"
    log = logs / "gpu-tests.log"
    options = ("-v", "--color=no", "-p", "no:cacheprovider", f"--junitxml={logs}/gpu-tests.xml")
    code = step(log, *PYTHON, "-m", "pytest", *options, HERE / "tests/test_gpu_benchmarks.py")
    counts = log.read_text(errors="replace").strip().rpartition("\n")[2].strip("= ")
    return code, counts


def exit_code(health: int, measure: int, *others: int) -> int:
    return 1 if 1 in (health, measure) else 3 if any((health, measure, *others)) else 0


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="./run",
        usage="[PYTHON=INTERPRETER] ./run [options of rlperf measure]",
        description=__doc__,
        epilog="Other options, such as --profile, --only and --budget, go to rlperf measure.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--home",
        metavar="DIR",
        default=os.environ.get("RLPERF_HOME") or str(HERE / "home"),
        help="where state lives (default: RLPERF_HOME, else home/ in this folder)",
    )
    own, options = parser.parse_known_args()
    home = f"--home={own.home}"
    logs = HERE / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.uname().nodename}"
    logs.mkdir(parents=True, exist_ok=True)
    isolate()
    with (HERE / "installed.lock").open("w") as lock:
        with suppress(OSError):  # Nodes may share this folder, on a file system without locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        install(logs / "install.log")

    health = step(logs / "health.log", *RLPERF, "health", home)
    measure = step(logs / "measure.log", *RLPERF, "measure", home, *options)
    if measure == 2:
        return 2
    # Before the tests, so that a job that runs out of time in them still has its bundle.
    export = step(logs / "export.log", *RLPERF, "export", home, BUNDLE)
    tests, outcome = gpu_tests(logs)

    words = {0: "passed", 1: "failed"}
    lines = [
        f"{name}: {words.get(code, f'could not do its work (exit code {code})')}"
        for name, code in (("Health", health), ("Measure", measure))
    ]
    lines.append(f"GPU tests: {outcome}")
    if "SIMULATED_MACHINE" in os.environ:
        lines.append("This machine is simulated: nothing ran on a real GPU.")
    lines.append(f"Logs: {logs}")
    if export:
        lines.append("Bundle: none was written; see export.log.")
    else:
        lines.append(f"Bundle: {shlex.quote(str(BUNDLE))}")
        lines.append(f"Copy it to a machine with rlperf, and there: rlperf import {BUNDLE.name}")
    (logs / "summary.log").write_text("\n".join(lines) + "\n")
    print("\n== summary", *lines, sep="\n")
    return exit_code(health, measure, export, tests)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except (InstallError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
    except Exception:  # noqa: BLE001 - Python's own exit code, 1, would read as a failed node
        traceback.print_exc()
    sys.exit(3)
