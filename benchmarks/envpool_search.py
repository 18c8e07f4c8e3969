"""Checks the gains and the settings that rlperf's search reports, with timing of its own.

    python benchmarks/envpool_search.py gains [--runs 5] [ENGINE ...]
    python benchmarks/envpool_search.py grid [--runs 3]

It imports nothing from rlperf. It runs `rlperf measure`, reads the settings from its JSON, and
steps the libraries itself in turns of a second. A rest after each turn lets a pool go idle.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import product
from statistics import median
from typing import Any, NamedTuple

import ale_py
import cv2
import envpool
import gymnasium as gym

TURN_SECONDS, REST_SECONDS, FINALISTS = 1.0, 0.1, 3
ASYNC = "atari.envpool_async"
ENGINES = (
    ASYNC,
    "atari.envpool_sync",
    "atari.ale_vector",
    "atari.subprocess",
    "mujoco.ant.envpool_async",
)


class Setting(NamedTuple):
    workers: int
    envs: int
    batch: int


class Reported(NamedTuple):
    usual: Setting
    best: Setting
    gain: float


def ask_rlperf(engines: list[str]) -> dict[str, Reported]:
    with tempfile.TemporaryDirectory() as home:
        only = [word for engine in engines for word in ("--only", engine)]
        command = [sys.executable, "-m", "rlperf_core", "measure", "--json", "-", *only]
        output = subprocess.check_output(
            command, env=os.environ | {"RLPERF_HOME": home}, stderr=subprocess.DEVNULL
        )
    found = {}
    for result in json.loads(output)["benchmarks"]:
        name, figures = result["name"], result["measurements"]
        usual, best = (Setting(**figures[each]["settings"]) for each in (name, f"{name}.best"))
        gain = figures.get(f"{name}.best.gain", {"value": 1.0})["value"]
        found[name] = Reported(usual, best, gain)
    return found


def pong() -> gym.Env[Any, Any]:
    cv2.setNumThreads(1)
    env = gym.make("ALE/Pong-v5", frameskip=1, repeat_action_probability=0.0)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


def make(engine: str, setting: Setting) -> Any:
    if engine == "atari.subprocess":
        return gym.vector.AsyncVectorEnv([pong] * setting.envs, context="fork")
    sizes = dict(zip(("num_threads", "num_envs", "batch_size"), setting, strict=True))
    if engine == "atari.ale_vector":
        options: dict[str, Any] = {"reward_clipping": False, "use_fire_reset": False, **sizes}
        return ale_py.AtariVectorEnv("pong", **options)
    if engine.startswith("mujoco"):
        return envpool.make_gymnasium("Ant-v5", **sizes)
    return envpool.make_gymnasium("Pong-v5", use_fire_reset=False, **sizes)


@contextmanager
def turns_of(engine: str, setting: Setting) -> Iterator[Callable[[float], float]]:
    """Gives a function that takes one turn of so many seconds, and returns its steps a second."""
    with closing(make(engine, setting)) as envs:
        one = envs.action_space if "envpool" in engine else envs.single_action_space
        space = gym.vector.utils.batch_space(one, setting.batch)
        actions = [space.sample() for _ in range(64)]
        is_async = engine.endswith("envpool_async")
        envs.async_reset() if is_async else envs.reset()

        def step_for(seconds: float) -> float:
            start, steps = time.perf_counter(), 0
            while (spent := time.perf_counter() - start) < seconds:
                if is_async:
                    envs.send(actions[steps % 64], envs.recv()[-1]["env_id"])
                else:
                    envs.step(actions[steps % 64])
                steps += 1
            return steps * setting.batch / spent

        def turn(seconds: float) -> float:
            step_for(REST_SECONDS)  # This uses up what the pool got ready during its rest.
            rate = step_for(seconds)
            time.sleep(REST_SECONDS)
            return rate

        turn(0.3)
        yield turn


def rates(engine: str, settings: set[Setting], rounds: int) -> dict[Setting, list[float]]:
    with ExitStack() as stack:
        turns = [(each, stack.enter_context(turns_of(engine, each))) for each in settings]
        found: dict[Setting, list[float]] = {setting: [] for setting in settings}
        for _ in range(rounds):
            for setting, turn in (turns := turns[::-1]):
                found[setting].append(turn(TURN_SECONDS))
    return found


def ratio(these: list[float], those: list[float]) -> float:
    return median(a / b for a, b in zip(these, those, strict=True))


def gains(engines: list[str], runs: int) -> None:
    reports = [ask_rlperf(engines) for _ in range(runs)]
    for engine in engines:
        each = [report[engine] for report in reports]
        settings = {setting for run in each for setting in (run.usual, run.best)}
        timed = rates(engine, settings, rounds=6 if len(settings) > 1 else 1)
        true = [ratio(timed[run.best], timed[run.usual]) for run in each]
        for run, gain in zip(each, true, strict=True):
            print(f"  {run.best}: rlperf says {run.gain:.2f}×, long turns {gain:.2f}×")
        agreement = median(run.gain / gain for run, gain in zip(each, true, strict=True))
        print(f"{engine}: rlperf's gain is {agreement:.0%} of that in long turns.", flush=True)


def grid(runs: int) -> None:
    """Each point takes one turn between two of the usual settings'. The best then take many."""
    reports = [ask_rlperf([ASYNC])[ASYNC] for _ in range(runs)]
    usual, scores = reports[0].usual, {}
    cpus = usual.workers
    workers = {max(1, cpus // 2), cpus, cpus + max(1, cpus // 2), 2 * cpus}
    with turns_of(ASYNC, usual) as yardstick:
        after = yardstick(TURN_SECONDS)
        for count, size, queued in product(sorted(workers), (1, 2, 4, 8), (2, 3, 4)):
            setting, before = Setting(count, cpus * size * queued, cpus * size), after
            with turns_of(ASYNC, setting) as turn:
                rate, after = turn(TURN_SECONDS), yardstick(TURN_SECONDS)
            scores[setting] = 2 * rate / (before + after)
    finalists = sorted(scores, key=scores.__getitem__)[-FINALISTS:]
    timed = rates(ASYNC, {usual, *finalists, *(run.best for run in reports)}, rounds=10)
    best = max(finalists, key=lambda setting: ratio(timed[setting], timed[usual]))
    print(f"The best of {len(scores)} is {best}, at {ratio(timed[best], timed[usual]):.2f}×.")
    for run in reports:
        print(f"The search chose {run.best}: {ratio(timed[run.best], timed[best]):.1%} of that.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=("gains", "grid"))
    parser.add_argument("engines", nargs="*", default=list(ENGINES))
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_intermixed_args()
    if options.check == "gains":
        gains(options.engines, options.runs)
    else:
        grid(options.runs)


if __name__ == "__main__":
    main()
