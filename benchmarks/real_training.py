"""rlperf's Atari, locomotion and SAC workloads against the scripts that people run, by turns.

    python benchmarks/real_training.py --cleanrl FOLDER [--leanrl FOLDER] KIND…

A KIND is atari, locomotion, sac or score.
The folders are checkouts, whose scripts also need tyro and tensorboard. Copies of the scripts are
run, mended for today's Gymnasium and EnvPool. A turn is an iteration, or about a second. `score`
gives CleanRL ten times as long as rlperf took to reach a return of 1,000, for each seed.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from rlperf_core.processes import owned

BY_TURNS = Path(__file__).absolute().parent / "trainings/by_turns.py"
SCORE, PATIENCE = 1000, 10
PRINTS_SPS, TAKES_A_TURN = r'print\("SPS:".*', "by_turns.turn(global_step)"
FOR_TODAY = {
    r"\A": "import by_turns\n",
    r"(?m)^import gym$": "import gymnasium as gym",
    r"(?m)^import wandb$": "from unittest.mock import Mock; wandb = Mock()",
    r"\benvs\.single_": "envs.unwrapped.single_",
    r"envpool\.make\(": "by_turns.OldPool(",
    r"(np\.clip\(obs, -10, 10\))": r"\1, env.observation_space",
    r'infos\["final_observation"\]': "next_obs",
}
ENVIRONMENTS = {"atari": "Pong-v5", "locomotion": "HalfCheetah-v5", "sac": "HalfCheetah-v5"}
CLEANRL = {
    "atari": ("ppo_atari_envpool.py", TAKES_A_TURN),
    "locomotion": (
        "ppo_continuous_action.py",
        'by_turns.turn(global_step, max(envs.envs[0].get_wrapper_attr("return_queue")))',
    ),
    "sac": ("sac_continuous_action.py", TAKES_A_TURN),
}
LEANRL = {"atari": "ppo_atari_envpool_torchcompile.py"}


class Turn(NamedTuple):
    steps: float
    seconds: float
    best_return: float


@contextmanager
def running(command: list[str]) -> Iterator[Iterator[Turn]]:
    """Start a training, and give its turns after the first, which holds its start-up."""
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as log,
        owned([sys.executable, *command], stdin=pipe, stdout=pipe, stderr=log, bufsize=0) as job,
    ):

        def turns() -> Iterator[Turn]:
            assert job.stdin
            assert job.stdout
            for line in job.stdout:
                if line.startswith(b"turn "):
                    yield Turn(*map(float, line.split()[1:]))
                    time.sleep(0.1)  # The threads of the last side spin for a moment.
                    job.stdin.write(b"\n")
            log.seek(0)
            sys.exit(log.read())

        next(each := turns())
        yield each


def mended(script: Path, changes: Mapping[str, str], name: str) -> str:
    text = script.read_text()
    for old, new in {**FOR_TODAY, **changes}.items():
        text = re.sub(old, new, text)
    Path(name).write_text(text)
    return name


def cleanrl(kind: str, folder: Path) -> list[str]:
    script, turn = CLEANRL[kind]
    copy = mended(folder / "cleanrl" / script, {PRINTS_SPS: turn}, f"cleanrl_{kind}.py")
    return [copy, f"--env-id={ENVIRONMENTS[kind]}", *["--learning-starts=1000"] * (kind == "sac")]


def sides_of(kind: str, options: argparse.Namespace) -> dict[str, list[str]]:
    sides = {"CleanRL": cleanrl(kind, options.cleanrl)}
    if options.leanrl and kind in LEANRL:
        turn = {r"( +)(if global_step_burnin is not None)": rf"\1{TAKES_A_TURN}\n\1\2"}
        copy = mended(options.leanrl / "leanrl" / LEANRL[kind], turn, f"leanrl_{kind}.py")
        sides["LeanRL"] = [copy, f"--env-id={ENVIRONMENTS[kind]}"]
        sides["LeanRL, compiled"] = [*sides["LeanRL"], "--compile", *options.leanrl_option]
    if kind == "sac":
        sides["SB3"] = [str(BY_TURNS), "sb3"]
    return sides | {each: [str(BY_TURNS), f"rl.{kind}.{each}"] for each in ("reference", "tuned")}


def speeds(kind: str, sides: Mapping[str, list[str]], rounds: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in sides}
    with ExitStack() as stack:
        turns = {name: stack.enter_context(running(each)) for name, each in sides.items()}
        for number in range(rounds):
            for name in list(sides)[:: -1 if number % 2 else 1]:
                turn = next(turns[name])
                rates[name].append(turn.steps / turn.seconds)
    print(f"{kind}: " + ", ".join(f"{name} {median(x):,.0f} steps/s" for name, x in rates.items()))
    for ours, theirs in [("reference", "CleanRL"), *(("tuned", x) for x in list(sides)[:-1])]:
        ratios = sorted(a / b for a, b in zip(rates[ours], rates[theirs], strict=True))
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"  {ours} is {median(ratios):.2f}× {theirs} ({spread})", flush=True)


def score(folder: Path) -> None:
    sys.path.append(str(BY_TURNS.parent))
    import by_turns

    benchmark, device, cpus = by_turns.ours("rl.locomotion.tuned")
    for seed in range(5):
        solved = benchmark.solve(device, cpus, seed)
        seconds, best = 0.0, -float("inf")
        with running([*cleanrl("locomotion", folder), f"--seed={seed}"]) as turns:
            while best < SCORE and seconds < PATIENCE * solved.seconds:
                turn = next(turns)
                seconds, best = seconds + turn.seconds, max(best, turn.best_return)
        print(
            f"Seed {seed}: rlperf reached {solved.real_return:,.0f} in {solved.seconds:.1f} s. "
            f"CleanRL's best episode in {seconds:.0f} s had {best:,.0f}.",
            flush=True,
        )


def main() -> None:
    def folder(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="+", choices=[*CLEANRL, "score"])
    parser.add_argument("--cleanrl", type=folder, required=True)
    parser.add_argument("--leanrl", type=folder)
    parser.add_argument("--leanrl-option", action="append", default=[], help="e.g. --cudagraphs")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    path = filter(None, (BY_TURNS.parent, options.cleanrl, os.environ.get("PYTHONPATH")))
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, path))
    with tempfile.TemporaryDirectory() as place:
        os.chdir(place)
        for kind in options.kinds:
            if kind == "score":
                score(options.cleanrl)
            else:
                speeds(kind, sides_of(kind, options), options.rounds)


if __name__ == "__main__":
    main()
