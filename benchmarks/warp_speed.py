"""`mujoco.warp`'s physics against MuJoCo Warp's own speed test, on the same scene, by turns.

    python benchmarks/warp_speed.py [--gpu] [--worlds 16]

It needs `rlperf setup mujoco-warp`, and for the speed test `pip install "etils[epath]"`. The speed
test starts all its worlds from one keyframe, so each of its turns takes another of the states that
ours start from, for as many steps.
"""

import argparse
import io
import json
import sys
import tempfile
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from statistics import median

import mujoco

from rlperf_core.benchmarks.physics import scene
from rlperf_core.benchmarks.physics.warp import ENVIRONMENT
from rlperf_core.harness.sampling import interval
from rlperf_core.home import Home

ROUNDS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--worlds", type=int, default=16)
    options = parser.parse_args()
    sys.path.append(str(ENVIRONMENT.packages(Home.locate().environments)))
    from rlperf_core.benchmarks.physics.warp import scenes, worlds

    testspeed = import_module("mujoco_warp.testspeed")
    worlds.open_device(options.gpu)
    robots = scenes.Robots(seed=0)
    ours = worlds.Simulator(robots, 48, None).workload(options.worlds, steered=False)
    spec, states = mujoco.MjSpec.from_string(scene.XML), robots.states(steered=False)
    for qpos, ctrl in zip(states.qpos, states.ctrl, strict=True):
        spec.add_key(qpos=qpos, ctrl=ctrl)
    flags = [
        f"--nworld={options.worlds}",
        f"--nstep={worlds.SPAN}",
        "--nconmax=48",
        "--format=json",
    ]
    pairs = []
    with tempfile.NamedTemporaryFile(suffix=".xml") as file:
        Path(file.name).write_text(spec.to_xml())
        for number in range(ROUNDS):
            key = f"--keyframe={number % len(states.qpos)}"
            with redirect_stdout(io.StringIO()) as printed:
                testspeed._main(testspeed.flags.FLAGS(["testspeed", file.name, *flags, key]))
            theirs = json.loads(printed.getvalue().splitlines()[-1])["steps_per_second"]
            pairs.append((ours.work * worlds.SPAN / ours.timer(ours.step, worlds.SPAN), theirs))
    ours.check()
    ratios = [own / other for own, other in pairs]
    low, high = interval(ratios)
    own, other = map(median, zip(*pairs, strict=True))
    print(f"rlperf: {own:,.0f} steps/s. mjwarp-testspeed: {other:,.0f}.")
    print(f"rlperf is {median(ratios):.0%} of it ({low:.0%} to {high:.0%}).")


if __name__ == "__main__":
    main()
