"""The MuJoCo benchmarks."""

import hashlib
import os
import sys
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field, FilePath

from rlperf_core.benchmarks import makeup
from rlperf_core.benchmarks.physics.scaling import Scaling
from rlperf_core.harness.benchmark import BadParameter, Context, Preparation
from rlperf_core.harness.meter import Meter
from rlperf_core.harness.sampling import Workload

if TYPE_CHECKING:
    from rlperf_core.benchmarks.physics.loops import Loop


class Simulation(Scaling):
    requires: ClassVar[tuple[str, ...]] = ("mujoco",)

    @abstractmethod
    def loop(self, seed: int) -> "Loop": ...

    @contextmanager
    def member(self, seed: int, context: Context) -> Iterator[Workload]:
        loop = self.loop(seed)
        yield Workload(step=loop.step, work=loop.work, check=loop.check)


class Reference(Simulation):
    """Five robots in MuJoCo, driven by a torch network at every step."""

    curve = "reference"
    requires = ("mujoco", "torch")
    setup_seconds = 4.0

    def loop(self, seed: int) -> "Loop":
        import numpy as np

        from rlperf_core.benchmarks.physics import loops, scene

        population = scene.Population(1, np.random.default_rng(seed))
        return loops.TorchLoop(scene.build(), seed, loops.torch_network(population, 0))


class Physics(Simulation):
    """The five-robot scene with no policy: the most that MuJoCo can give."""

    curve = "physics"

    def loop(self, seed: int) -> "Loop":
        from rlperf_core.benchmarks.physics import loops, scene

        return loops.PhysicsAlone(scene.build(), seed)


class Batched(Simulation):
    """A population of five-robot scenes in mujoco.batch, each with its own network."""

    curve = "batched"
    setup_seconds = 4.0
    individuals: int = Field(256, ge=1)

    def prepare(self, case: str, context: Context) -> Preparation:
        self.loop(self.seed)  # Staggering takes seconds, so the workers fork from one population.
        return super().prepare(case, context)

    def loop(self, seed: int) -> "Loop":
        return _staggered_population(self.seed, self.individuals)


@cache
def _staggered_population(seed: int, individuals: int) -> "Loop":
    from rlperf_core.benchmarks.physics import loops, scene

    population = loops.BatchedLoop(scene.build(), seed, individuals)
    population.stagger()
    return population


class Mjcf(Simulation):
    """Any MJCF model under random controls, from its first keyframe if it has one."""

    incidental = Simulation.incidental | {"file"}
    file: FilePath

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "model": hashlib.sha256(self.file.read_bytes()).hexdigest()}

    def measure(self, meter: Meter) -> None:
        import mujoco

        mujoco.set_mju_user_warning(print)  # Or it leaves a log in the user's folder.
        self.model()
        files, folder = map(Path, mujoco.mju_getXMLDependencies(str(self.file))), self.file.parent
        made_of = makeup.examine([], folder, [sys.executable], os.environ)
        made_of.files = makeup.digests(files, folder)
        contents = hashlib.sha256(repr(sorted(made_of.files.values())).encode()).hexdigest()[:12]
        meter.state(made_of=made_of, contents=contents)
        super().measure(meter)

    def model(self) -> Any:
        import mujoco

        try:
            return mujoco.MjModel.from_xml_path(str(self.file))
        except ValueError as error:
            detail = " ".join(str(error).split())
            raise BadParameter(f"MuJoCo cannot load {self.file}: {detail}") from error

    def loop(self, seed: int) -> "Loop":
        from rlperf_core.benchmarks.physics import loops

        return loops.PhysicsAlone(self.model(), seed, is_arena=False)
