"""Sample Factory, which needs older gymnasium and numpy and so runs in a side environment."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlperf_core.benchmarks.envs import engine
from rlperf_core.benchmarks.envs.engine import Engine, Setting
from rlperf_core.benchmarks.envs.gym_vector import rom_name
from rlperf_core.benchmarks.side_environments import interpreter
from rlperf_core.harness.benchmark import Context, require
from rlperf_core.harness.sampling import Windowed
from rlperf_core.processes import owned
from rlperf_core.records.results import Sample


class SampleFactory(Engine):
    """Sample Factory's sampler, with the smallest policy that it will run."""

    engine_name = "sample_factory"
    requires = ()
    setup_seconds = 16.0
    envs_per_worker = 4
    sweep: bool = False  # Every point starts a process for each worker, and each imports torch.

    def rule_of_thumb(self, workers: int) -> Setting:
        # Each worker steps one half of its environments while the policy serves the other.
        return Setting(workers, workers * self.envs_per_worker, self.envs_per_worker // 2)

    def skip_reason(self, context: Context) -> str | None:
        if interpreter(context.environments, "sample-factory") is None:
            return "run `rlperf setup sample-factory` first"
        return None

    @contextmanager
    def open(self, setting: Setting, context: Context) -> Iterator[Windowed]:
        ours, theirs = os.pipe()
        script = Path(__file__).with_name("sample_factory_script.py")
        command = [interpreter(context.environments, "sample-factory"), "-P", script, theirs]
        command += [rom_name(self.env), setting.workers, self.envs_per_worker, self.seed]
        moved = False
        with (
            owned(list(map(str, command)), pass_fds=[theirs], cwd=context.scratch) as sampler,
            os.fdopen(ours) as reports,
        ):
            os.close(theirs)

            def window(_seconds: float) -> Sample:
                nonlocal moved
                if not (line := reports.readline()):
                    raise subprocess.CalledProcessError(sampler.wait(), "Sample Factory")
                report = json.loads(line)
                moved = moved or report["moved"]
                return Sample(work=report["steps"] * engine.FRAME_SKIP, seconds=report["seconds"])

            yield Windowed(
                window=window,
                check=lambda: require(moved, "the observations never changed"),
                settings=setting._asdict(),
            )
