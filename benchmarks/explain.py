"""How right `rlperf explain` is on other people's scripts, and what its watching costs.

    python benchmarks/explain.py [--cleanrl FOLDER] [--for 30] {truth,pid,cost,planted} [NAME...]

FOLDER is a checkout of CleanRL, whose scripts also need tyro and tensorboard. The truth comes from
a stopwatch in a copy of each script, over just the time that rlperf watched.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from rlperf_core.processes import owned, python_module
from rlperf_core.records.explanation import PHASES

TRAININGS = Path(__file__).absolute().parent / "trainings"
ENVIRONMENT, ACTING, LEARNING, LOGGING, OTHER = range(5)
# In CleanRL's scripts, the start of each line at which a phase begins.
OFF_POLICY = {
    r"(epsilon =|if global_step < args.learning_starts)": ACTING,
    r"next_obs, rewards, .* = envs.step": ENVIRONMENT,
    r'if "final_info" in infos': LOGGING,
    r"real_next_obs = next_obs": ACTING,
    r"if global_step > args.learning_starts": LEARNING,
    r"if global_step % 100 == 0": LOGGING,
    r"optimizer.zero_grad": LEARNING,
}
CLEANRL = {
    "ppo": {
        r"if args.anneal_lr": OTHER,
        r"(global_step \+=|next_done = np)": ACTING,
        r"next_obs, reward, .* = envs.step": ENVIRONMENT,
        r"# bootstrap value": LEARNING,
        r'(if "final_info" in infos|y_pred, y_true =)': LOGGING,
    },
    "dqn": OFF_POLICY,
    "sac_continuous_action": OFF_POLICY,
}
COUNTS_STEPS = """import stopwatch, gymnasium
stopwatch.around(gymnasium.wrappers.TimeLimit, "step", None, lambda _: 1)
"""
OURS = {
    "sb3-ppo": "with_sb3.py PPO CartPole-v1",
    "sb3-ppo-workers": "with_sb3.py PPO CartPole-v1 4",
    "sb3-sac": "with_sb3.py SAC Pendulum-v1",
    "sb3-dqn": "with_sb3.py DQN CartPole-v1",
    "benchmarl-mappo": "with_benchmarl.py",
}
TURN_SECONDS, START_UP_SECONDS = 0.1, 12
LAST_TURNS = 3  # In these the watch ends, and py-spy writes its file.
QUIET: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def timed_copy(script: Path, marks: dict[str, int], folder: Path) -> Path:
    lines = [COUNTS_STEPS]
    # Gymnasium 1 has no such key, and the last observation is the one that was returned.
    for line in (
        script.read_text().replace('infos["final_observation"]', "next_obs").splitlines(True)
    ):
        indent = line[: len(line) - len(line.lstrip())]
        if "envs.step(action.cpu().numpy())" in line:  # The copy of the actions is acting.
            lines.append(f"{indent}chosen = action.cpu().numpy()\n")
            line = line.replace("action.cpu().numpy()", "chosen")
        phases = (phase for start, phase in marks.items() if re.match(start, line.lstrip()))
        lines += [*(f"{indent}stopwatch.mark({phase})\n" for phase in phases), line]
    (copy := folder / script.name).write_text("".join(lines))
    return copy


def commands(cleanrl: Path | None, folder: Path) -> Iterator[tuple[str, list[str]]]:
    for name, marks in CLEANRL.items():
        if cleanrl:
            copy = timed_copy(cleanrl / "cleanrl" / f"{name}.py", marks, folder)
            yield f"cleanrl-{name[:3]}", [sys.executable, str(copy), "--total-timesteps=10000000"]
    for name, words in OURS.items():
        script, *arguments = words.split()
        yield name, [sys.executable, str(TRAININGS / script), *arguments]


def explain(words: list[str], seconds: float) -> list[str]:
    options = ["--no-publish", f"--for={seconds}", "--json=found.json"]
    return python_module("rlperf_core", "explain", *options, *words)


def with_stopwatch(file: str) -> dict[str, str]:
    return {**os.environ, "STOPWATCH": str(Path(file).absolute())}


def events_in(file: str) -> NDArray[np.float64]:
    return np.fromfile(file).reshape(-1, 3).T


def answer(words: list[str], seconds: float) -> tuple[dict[str, Any], float]:
    """Return what rlperf found, and the time that the whole command took."""
    Path("found.json").unlink(missing_ok=True)
    start = time.monotonic()
    done = subprocess.run(
        explain(words, seconds), env=with_stopwatch("events"), capture_output=True
    )
    if not Path("found.json").exists():
        sys.exit((done.stdout + done.stderr).decode())
    return json.loads(Path("found.json").read_text()), time.monotonic() - start


def against_the_stopwatch(found: dict[str, Any]) -> tuple[str, float]:
    """Return each share beside the true one, and the true rate."""
    times, phases, steps = events_in("events")
    window = found["began"], found["began"] + found["seconds"]
    lengths = np.diff(np.clip(times, *window))
    true = [lengths[phases[:-1] == phase].sum() / lengths.sum() for phase in range(len(PHASES))]
    ours = [(found["phases"] or {}).get(phase, np.nan) for phase in PHASES]
    pairs = zip(PHASES, ours, true, strict=True)
    shares = "  ".join(f"{name[:3]} {100 * a:4.1f}/{100 * b:4.1f}" for name, a, b in pairs)
    worst = 100 * np.abs(np.subtract(ours, true)).max()
    rate = np.diff(np.interp(window, times, steps))[0] / found["seconds"]
    return f"{shares}  worst {worst:.1f} points", rate


def truth(words: list[str], seconds: float) -> str:
    found, took = answer(["--", *words], seconds)
    shares, rate = against_the_stopwatch(found)
    return (
        f"{shares}, rate {found['steps_per_second'] / rate - 1:+.1%} of {rate:.0f}, "
        f"own time {took - found['start_up_seconds'] - found['seconds']:.1f} s "
        f"({found['seconds']:.0f} s watched)"
    )


def by_pid(words: list[str], seconds: float) -> str:
    with owned(words, env=with_stopwatch("events"), **QUIET) as job:
        time.sleep(START_UP_SECONDS)
        found, _ = answer([f"--pid={job.pid}"], seconds)
        job.send_signal(signal.SIGINT)
        job.wait(60)
    return against_the_stopwatch(found)[0] if found["phases"] else str(found["why_no_phases"])


def tell(tree: list[psutil.Process], number: int) -> None:
    for process in tree:
        with suppress(psutil.Error):
            process.send_signal(number)


def tree_of(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def take_a_turn(tree: list[psutil.Process]) -> tuple[float, float]:
    tell(tree, signal.SIGCONT)
    began = time.time()
    time.sleep(TURN_SECONDS)
    ended = time.time()
    tell(tree, signal.SIGSTOP)
    return began, ended


def cost(words: list[str], seconds: float) -> str:
    """A watched and a plain run of one seed take turns from their start, with all their processes.

    py-spy alone is never stopped. It would make up for the samples that it missed, all at once.
    """
    with (
        owned(explain(["--", *words], seconds), env=with_stopwatch("0"), **QUIET) as watched,
        owned(words, env=with_stopwatch("1"), **QUIET) as plain,
    ):
        spies, turns = list[psutil.Process](), [list[float](), list[float]()]
        while not spies:
            trees = [tree_of(watched.pid), tree_of(plain.pid)]
            with suppress(psutil.NoSuchProcess):
                spies = [process for process in trees[0] if process.name() == "py-spy"]
            for tree in trees:
                take_a_turn(tree)
        tell(spies, signal.SIGCONT)
        trees[0].remove(spies[0])
        while spies[0].is_running():
            for tree, ends in zip(trees, turns, strict=True):
                ends += take_a_turn(tree)
        tell([*trees[0], *trees[1]], signal.SIGCONT)
        plain.send_signal(signal.SIGINT)
        for process in (watched, plain):
            process.wait(60)
    clocks = []  # Each run's own time at each of its events.
    for side, ends in enumerate(turns):
        del ends[-2 * LAST_TURNS :]
        own = np.cumsum([0, *(np.diff(ends) * (np.arange(len(ends) - 1) % 2 == 0))])
        clocks.append(np.interp(events_in(str(side))[0], ends, own, left=np.nan, right=np.nan))
    shared = min(map(len, clocks))
    both = np.flatnonzero(~np.isnan(clocks[0][:shared] + clocks[1][:shared]))
    slow, fast = (clock[both[-1]] - clock[both[0]] for clock in clocks)
    return f"the same work takes {slow / fast - 1:+.1%} longer when watched, over {fast:.0f} s"


def planted(seconds: float) -> None:
    """Each script's first line says what was planted in it, as a kind of bottleneck."""
    for script in sorted((TRAININGS / "planted").glob("*.py")):
        wanted = re.findall(r"Planted: (\w+)", script.read_text())[0]
        found, _ = answer(["--", sys.executable, str(script)], seconds)
        named = next((each["kind"] for each in found["bottlenecks"]), None)
        print(f"{script.stem:<28}{wanted:<13}{'named' if named == wanted else f'MISSED: {named}'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=("truth", "pid", "cost", "planted"))
    parser.add_argument("names", nargs="*")
    parser.add_argument("--cleanrl", type=lambda text: Path(text).absolute())
    parser.add_argument("--for", dest="seconds", type=float, default=30)
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
    path = filter(None, (TRAININGS, options.cleanrl, os.environ.get("PYTHONPATH")))
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, path))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if options.what == "planted":
            planted(options.seconds)
            return
        measure = {"truth": truth, "pid": by_pid, "cost": cost}[options.what]
        for name, words in commands(options.cleanrl, Path(folder)):
            if name in options.names or not options.names:
                print(f"{name:<16}{measure(words, options.seconds)}", flush=True)


if __name__ == "__main__":
    main()
