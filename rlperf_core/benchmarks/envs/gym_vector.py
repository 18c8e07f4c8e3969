"""Gymnasium's two vector environments, and ale-py's own."""

import re
import resource
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from rlperf_core.benchmarks.envs import engine
from rlperf_core.benchmarks.envs.engine import Engine, Setting
from rlperf_core.harness.benchmark import BadParameter, Context
from rlperf_core.harness.sampling import Workload

if TYPE_CHECKING:
    import gymnasium


class ForLoop(Engine):
    """Gymnasium environments stepped one after another in one process."""

    engine_name = "forloop"
    requires = ("gymnasium",)
    setup_seconds = 2.0
    sweep: bool = False

    def rule_of_thumb(self, workers: int) -> Setting:
        return Setting(workers=1, envs=4, batch=4)

    def make(self) -> "gymnasium.Env[Any, Any]":
        import gymnasium as gym

        try:
            if self.atari or self.env.startswith("ALE/"):
                import ale_py  # noqa: F401 - registers the games
            if not self.atari:
                return gym.make(self.env)
            import cv2

            cv2.setNumThreads(1)
            env = gym.make(f"ALE/{self.env}-v5", frameskip=1, repeat_action_probability=0.0)
        except gym.error.DependencyNotInstalled as error:
            raise ImportError(str(error)) from error
        except gym.error.Error as error:
            raise BadParameter(str(error)) from error
        env = gym.wrappers.AtariPreprocessing(env, engine.NOOP_MAX, engine.FRAME_SKIP, engine.SIDE)
        return gym.wrappers.FrameStackObservation(env, engine.STACK)

    def vector(self, count: int) -> "gymnasium.vector.VectorEnv[Any, Any, Any]":
        from gymnasium.vector import SyncVectorEnv

        return SyncVectorEnv([self.make] * count)

    @contextmanager
    def open(self, setting: Setting, context: Context) -> Iterator[Workload]:
        with closing(self.vector(setting.envs)) as envs:
            envs.reset(seed=self.seed)
            yield self.workload(setting, envs.single_action_space, envs.step)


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


def rom_name(game: str) -> str:
    """MsPacman is ms_pacman."""
    return re.sub(r"(?<=.)([A-Z])", r"_\1", game).lower()


class AleVector(Engine):
    """ale-py's AtariVectorEnv, a C++ thread pool, in its asynchronous mode."""

    engine_name = "ale_vector"
    requires = ("gymnasium", "ale_py")
    moves = engine.ASYNC_MOVES
    envs_per_worker = 3

    @contextmanager
    def open(self, setting: Setting, context: Context) -> Iterator[Workload]:
        from ale_py import AtariVectorEnv, roms

        if rom_name(self.env) not in roms.get_all_rom_ids():
            raise BadParameter(f"ale-py has no game '{self.env}'")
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
            envs.reset(seed=self.seed)
            for _ in range(setting.envs // setting.batch):  # Until every game has started.
                envs.step(envs.action_space.sample())
            yield self.workload(setting, envs.single_action_space, envs.step)
