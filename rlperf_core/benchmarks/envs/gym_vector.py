"""Gymnasium's two vector environments, and ale-py's own."""

import resource
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from rlperf_core.benchmarks.envs import engine
from rlperf_core.benchmarks.envs.engine import Engine, Setting
from rlperf_core.benchmarks.envs.family import rom_name
from rlperf_core.harness.benchmark import BadParameter, Context
from rlperf_core.harness.sampling import Workload

if TYPE_CHECKING:
    import gymnasium


class ForLoop(Engine):
    """Gymnasium environments stepped one after another in one process."""

    uses_packages = ("ale-py", "opencv-python-headless")
    engine_name = "forloop"
    requires = preloads = ("gymnasium",)
    setup_seconds = 2.0
    sweep: bool = False

    def rule_of_thumb(self, workers: int) -> Setting:
        return Setting(workers=1, envs=4, batch=4)

    def make(self) -> "gymnasium.Env[Any, Any]":
        import gymnasium as gym

        from rlperf_core.benchmarks.envs.making import find, users_mistakes

        with users_mistakes(self.env):
            if not self.atari:
                return gym.make(find(self.env, self.directory, bool(self.kwargs)), **self.kwargs)
            plain: dict[str, Any] = {"frameskip": 1, "repeat_action_probability": 0.0}
            env = gym.make(find(f"ALE/{self.env}-v5", None), **plain | self.kwargs)
        import cv2

        cv2.setNumThreads(1)
        env = gym.wrappers.AtariPreprocessing(env, engine.NOOP_MAX, engine.FRAME_SKIP, engine.SIDE)
        return gym.wrappers.FrameStackObservation(env, engine.STACK)

    def vector(self, count: int) -> "gymnasium.vector.VectorEnv[Any, Any, Any]":
        from gymnasium.vector import SyncVectorEnv

        return SyncVectorEnv([self.make] * count)

    @contextmanager
    def open(self, setting: Setting, context: Context) -> Iterator[Workload]:
        with closing(self.vector(setting.envs)) as envs:
            envs.reset(seed=self.seed)
            mode = envs.metadata.get("autoreset_mode")
            takes_a_step = getattr(mode, "value", mode) in (None, "NextStep")
            yield self.workload(setting, envs.single_action_space, envs.step, takes_a_step)


class OwnVector(ForLoop):
    """The vector version that an environment registers for itself, as CartPole does."""

    engine_name = "own_vector"

    def rule_of_thumb(self, workers: int) -> Setting:
        return Setting(workers=1, envs=32, batch=32)

    def vector(self, count: int) -> "gymnasium.vector.VectorEnv[Any, Any, Any]":
        import gymnasium as gym

        with closing(self.make()) as one:
            spec = one.unwrapped.spec
        # ale-py's own preprocesses the frames, which makes it another environment.
        if not spec or not spec.vector_entry_point or spec.namespace == "ALE":
            raise self.cannot_run(f"{self.env} has no vector version of its own")
        try:
            return gym.make_vec(spec.id, count, "vector_entry_point", **self.kwargs)
        except TypeError as error:
            raise self.cannot_run(f"its vector version takes other kwargs ({error})") from error


def _more_processes(setting: Setting) -> Setting:
    return Setting(*[setting.workers * 2] * 3)


class Subprocess(ForLoop):
    """Gymnasium environments in one process each, stepped together."""

    engine_name = "subprocess"
    moves = (_more_processes,)
    sweep: bool = True

    def rule_of_thumb(self, workers: int) -> Setting:
        return Setting(workers, workers, workers)

    def can_hold(self, *settings: Setting) -> bool:
        """Gymnasium keeps three files open for each process."""
        needed = 3 * sum(setting.envs for setting in settings) + 64
        return needed <= resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def vector(self, count: int) -> "gymnasium.vector.VectorEnv[Any, Any, Any]":
        from gymnasium.vector import AsyncVectorEnv

        return AsyncVectorEnv([self.make] * count, context="fork")


class AleVector(Engine):
    """ale-py's AtariVectorEnv, a C++ thread pool, in its asynchronous mode."""

    engine_name = "ale_vector"
    requires = preloads = ("gymnasium", "ale_py")
    moves = engine.ASYNC_MOVES
    envs_per_worker = 3

    @contextmanager
    def open(self, setting: Setting, context: Context) -> Iterator[Workload]:
        from ale_py import AtariVectorEnv, roms

        if rom_name(self.env) not in roms.get_all_rom_ids():
            raise BadParameter(f"ale-py has no game '{self.env}'")
        if self.kwargs:
            raise self.cannot_run("ale-py's vector environment takes no kwargs here")
        envs = AtariVectorEnv(
            rom_name(self.env),
            num_envs=setting.envs,
            batch_size=setting.batch,
            num_threads=setting.workers,
            noop_max=engine.NOOP_MAX,
            reward_clipping=False,
            use_fire_reset=False,
        )
        with closing(envs):
            # A seed has every game loaded a second time, which only the judged figure is worth.
            is_judged = setting == self.rule_of_thumb(context.hardware.cpu.usable)
            envs.reset(seed=self.seed if is_judged else None)
            for _ in range(setting.envs // setting.batch):  # Until every game has started.
                envs.step(envs.action_space.sample())
            yield self.workload(setting, envs.single_action_space, envs.step)
