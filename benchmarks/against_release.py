"""This checkout against the first release, by turns, on the same libraries.

    python benchmarks/against_release.py quick standard ppo install [--rounds N] [--commit REF]

`quick` and `standard` time `rlperf run` in a used home. `install` times a clone of HEAD up to its
first verdict, with empty caches; with --both, also one of the release, which takes minutes.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
RLPERF = [sys.executable, "-P", "-m", "rlperf_core"]
Environments = Mapping[str, Mapping[str, str]]

# Answers "rate" with one iteration's seconds, and a seed with the training seconds to solve it.
LEARNER = """
import sys, time, torch
from rlperf_core.benchmarks.rl.learners.tuned_ppo import TunedPpo
from rlperf_core.benchmarks.rl.ppo import Tuned
torch.set_num_threads(1)
b = Tuned(name="ppo")
learner = TunedPpo(torch.device("cpu"), b.envs, b.steps, b.epochs, b.minibatches, b.learning_rate)
for line in sys.stdin:
    if line == "rate\\n":
        start = time.perf_counter()
        learner.iterate()
        print(time.perf_counter() - start, flush=True)
    else:
        print(b._solve(learner, int(line)).seconds, flush=True)
"""


def clone(commit: str, folder: Path) -> Path:
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, folder], check=True)
    subprocess.run(["git", "-C", folder, "checkout", "--quiet", commit], check=True)
    return folder


def in_turn(names: Sequence[str], number: int) -> Sequence[str]:
    return names[::-1] if number % 2 else names


def timed(command: Sequence[str], environment: Mapping[str, str], cwd: Path) -> tuple[float, float]:
    """Its seconds, and the peak memory of that process alone, in MB."""
    start, peak = time.perf_counter(), 0.0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=environment, cwd=cwd, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(OSError, subprocess.TimeoutExpired):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max([peak, *(int(kb) / 1e3 for kb in re.findall(r"VmHWM:\s*(\d+)", status))])
                process.wait(0.2)
        log.seek(0)
        if process.returncode not in (0, 1):
            sys.exit(log.read())
    return time.perf_counter() - start, peak


def runs(profile: str, rounds: int, sides: Environments, folder: Path) -> None:
    for environment in sides.values():  # The home is used, and the code compiled.
        timed([*RLPERF, "run", "--profile", "quick"], environment, folder)
    ratios = []
    for number in range(rounds):
        took = {
            name: timed([*RLPERF, "run", "--profile", profile], sides[name], folder)
            for name in in_turn(list(sides), number)
        }
        ratios.append(took["now"][0] / took["release"][0])
        said = (f"{name} {took[name][0]:.1f} s and {took[name][1]:.0f} MB" for name in sides)
        print(f"{profile}: {', '.join(said)}", flush=True)
    print(f"{profile} takes {median(ratios):.0%} of the release's time.")


def ppo(rounds: int, sides: Environments) -> None:
    with ExitStack() as stack:
        command, pipe = [sys.executable, "-P", "-c", LEARNER], subprocess.PIPE
        learners = {
            name: stack.enter_context(
                subprocess.Popen(command, env=each, stdin=pipe, stdout=pipe, text=True, bufsize=1)
            )
            for name, each in sides.items()
        }

        def ask(questions: Sequence[str]) -> dict[str, list[float]]:
            answers: dict[str, list[float]] = {name: [] for name in sides}
            for number, question in enumerate(questions):
                for name in in_turn(list(sides), number):
                    asked, answered = learners[name].stdin, learners[name].stdout
                    assert asked is not None
                    assert answered is not None
                    asked.write(f"{question}\n")
                    answers[name].append(float(answered.readline()))
            return answers

        ask(["rate"] * 3)
        seconds = ask(["rate"] * 30 * rounds)
        gain = median(
            old / new for old, new in zip(seconds["release"], seconds["now"], strict=True)
        )
        print(f"Tuned PPO is {gain:.2f}× the release.")
        for name, solved in ask([str(seed) for seed in range(5)]).items():
            print(f"{name}: solved 5 of 5 seeds, in a median of {median(solved):.2f} s")


def install(commit: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as place:
        caches = {name: f"{place}/{name}" for name in ("PIP_CACHE_DIR", "UV_CACHE_DIR")}
        ours = ("RLPERF_", "PYTHON")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)} | caches
        start = time.perf_counter()
        checkout = clone(commit, Path(place, "rlperf"))
        timed(["scripts/run", "--profile", "quick"], environment, checkout)
        print(f"{commit}: {time.perf_counter() - start:.0f} s from the clone to the first verdict.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=["quick", "standard", "ppo", "install"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--commit", default="ef5eafd")
    parser.add_argument("--both", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        sources = {"release": clone(options.commit, folder / "source"), "now": ROOT}
        compiling = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
        sides = {
            name: compiling | {"PYTHONPATH": str(source), "RLPERF_HOME": str(folder / name)}
            for name, source in sources.items()
        }
        for part in options.parts:
            if part == "ppo":
                ppo(options.rounds, sides)
            elif part == "install":
                for commit in ["HEAD", *[options.commit] * options.both]:
                    install(commit, folder)
            else:
                runs(part, options.rounds, sides, folder)


if __name__ == "__main__":
    main()
