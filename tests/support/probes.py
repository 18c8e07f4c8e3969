"""Benchmarks that tests load as a plug-in: a dial to set a rate, and one fault of each kind."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from rlperf_core.harness.benchmark import BadParameter, Benchmark, require
from rlperf_core.harness.sampling import Sampling, Windowed
from rlperf_core.records.results import Sample


def _next_word(name):
    """Each process takes the next word of its script, and the last word stays."""
    script = Path(os.environ["PROBE_SCRIPTS"], name)
    first, *rest = script.read_text().split() if script.exists() else ["10"]
    if rest:
        script.write_text(" ".join(rest))
    return first


def _misbehave(word):
    folder = Path(os.environ["PROBE_SCRIPTS"])
    if word in ("hang", "litter"):
        child = subprocess.Popen(["sleep", "300"])
        orphan = subprocess.getoutput("setsid sleep 300 >/dev/null 2>&1 & echo $!")
        (folder / "pids.part").write_text(f"{os.getpid()} {child.pid} {orphan}")
        (folder / "pids.part").replace(folder / "pids")
    match word:
        case "hang":
            time.sleep(300)
        case "wait":
            (folder / "waiting").touch()
            while not (folder / "go").exists():
                time.sleep(0.05)
        case "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        case "oom":
            os.kill(os.getpid(), signal.SIGKILL)
        case "sigbus":
            os.kill(os.getpid(), signal.SIGBUS)
        case "raise":
            raise RuntimeError(f"boom at https://ann:hunter2@example.com {os.getenv('MY_TOKEN')}")
        case "quit":
            os._exit(0)
        case "parameter":
            raise BadParameter("no such size")
        case "library":
            import no_such_library  # noqa: F401
        case "flood":
            sys.stdout.write("x" * 20_000_000)


class Dial(Benchmark):
    """Reports whatever rate its script says."""

    setup_seconds = 0.5
    preloads = ("json",)
    unit: str = "GB/s"

    def sampling(self, default):
        return Sampling(warmup_seconds=0, min_samples=6, min_seconds=0, max_seconds=0.1)

    @contextmanager
    def prepare(self, case, context):
        word = _next_word(self.name)
        _misbehave(word)
        rate = float(word) if word[0].isdigit() or word == "nan" else 10.0
        yield Windowed(
            window=lambda _: Sample(work=rate, seconds=1),
            check=lambda: require(word != "wrong", "the bytes differ"),
        )


def benchmarks(hardware, profile):
    return [
        Dial(name="probe.bandwidth", stage="lowlevel"),
        Dial(name="probe.work", stage="rl", unit="steps/s"),
    ]
