"""Several processes that start together and share each timed window."""

import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing.connection import Connection

import psutil

from rlperf_core.harness.sampling import Windowed, Workload
from rlperf_core.harness.workers import Workers
from rlperf_core.records.results import Curve, Measurement, Sample

Member = Callable[[], AbstractContextManager[Workload]]


def doubling(limit: int) -> list[int]:
    """1, 2, 4, … and `limit` itself."""
    return sorted({*(2**power for power in range(limit.bit_length())), limit})


def _serve(member: Member, cpus: Collection[int] | None, pipe: Connection) -> None:
    if cpus:
        os.sched_setaffinity(0, cpus)
    with member() as workload:
        pipe.send(None)
        while window := pipe.recv():
            start, end = window
            time.sleep(max(0.0, start - time.monotonic()))
            steps = 0
            while not steps or time.monotonic() < end:
                workload.step()
                steps += 1
            pipe.send((steps * workload.work * workload.useful(), time.monotonic()))
        workload.check()
    pipe.send(None)


class _Group:
    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self._began = time.monotonic()
        self._cpu = self._seconds = self._memory = 0.0

    def _processes(self) -> list[psutil.Process]:
        return [psutil.Process(pid) for pid in self.workers.pids]

    def _cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._processes())

    def window(self, seconds: float) -> Sample:
        cpu = self._cpu_seconds()
        # The barrier: a start just far enough ahead for every worker to have heard of it.
        start = time.monotonic() + 0.002 + 0.0002 * len(self.workers.pids)
        work, ends = zip(*self.workers.ask((start, start + seconds)), strict=True)
        self._cpu += self._cpu_seconds() - cpu
        self._seconds += max(ends) - start
        return Sample(work=sum(work), seconds=max(ends) - start)

    def check(self) -> None:
        # Proportional set size counts the pages that forked workers share once.
        self._memory = sum(process.memory_full_info().pss for process in self._processes())
        self.workers.ask(None)

    def extras(self) -> dict[str, Measurement | Curve]:
        return {
            "total_seconds": Measurement(value=time.monotonic() - self._began, unit="s"),
            "cpu_percent": Measurement(value=100 * self._cpu / self._seconds, unit="%"),
            "memory_mb": Measurement(value=self._memory / 1e6, unit="MB"),
        }


@contextmanager
def process_group(
    members: Sequence[Member],
    bindings: Sequence[Collection[int]] | None = None,
    settings: dict[str, int] | None = None,
) -> Iterator[Windowed]:
    """One process for each member. A window's rate is all their work over its whole length."""
    with Workers() as workers:
        group = _Group(workers)
        for index, member in enumerate(members):
            workers.start(partial(_serve, member, bindings[index] if bindings else None))
        workers.replies()
        yield Windowed(
            window=group.window, check=group.check, extras=group.extras, settings=settings or {}
        )
