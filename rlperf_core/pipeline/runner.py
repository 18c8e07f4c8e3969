"""How steps are carried out. flows/suite.py has the runner that uses Prefect."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

from rlperf_core.errors import RlperfError

Work = Callable[[], object]


class Setback(Exception):
    """A step's failure that is in the record already. The run goes on."""

    def __init__(self, message: str, retryable: bool) -> None:
        super().__init__(message)
        self.retryable = retryable


class Runner(Protocol):
    def task(self, name: str, work: Work, pauses: Sequence[float] = ()) -> None:
        """After a retryable Setback, try again once for each pause."""

    def stage(self, title: str, work: Work) -> None:
        """Work that is made of tasks."""

    def notify_block(self, slug: str, subject: str, body: str) -> None: ...


class Direct:
    def task(self, name: str, work: Work, pauses: Sequence[float] = ()) -> None:
        for pause in (*pauses, None):
            try:
                work()
            except Setback as setback:
                if setback.retryable and pause is not None:
                    time.sleep(pause)
                    continue
            return

    def stage(self, title: str, work: Work) -> None:
        work()

    def notify_block(self, slug: str, subject: str, body: str) -> None:
        raise RlperfError("a block needs Prefect")
