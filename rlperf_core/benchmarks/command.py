"""The user's own training command, measured by a figure that it prints."""

import re
import shlex
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Literal

from pydantic import DirectoryPath, Field, field_validator

from rlperf_core.harness.benchmark import BadParameter, Benchmark, Context, require
from rlperf_core.harness.sampling import Sampling, Windowed
from rlperf_core.records.results import Sample

_THOUSANDS = re.compile(r"[,_](?=\d{3}(?!\d))")


class Command(Benchmark):
    """A command of your own, and a pattern for the figure that it prints."""

    incidental = frozenset({"runs", "directory"})
    sees_every_gpu = True
    setup_seconds = 30.0
    threads: int = Field(0, ge=0)
    command: tuple[str, ...] = Field(min_length=1)
    pattern: str
    take: Literal["last", "median"] = "last"
    runs: int = Field(1, ge=1)
    directory: DirectoryPath = Path()

    @field_validator("command", mode="before")
    @classmethod
    def _split(cls, command: object) -> object:
        return shlex.split(command) if isinstance(command, str) else command

    @field_validator("pattern")
    @classmethod
    def _has_one_group(cls, pattern: str) -> str:
        try:
            groups = re.compile(pattern).groups
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from error
        if groups != 1:
            raise ValueError(r"it needs one group around the number, as in 'SPS: ([\d.]+)'")
        return pattern

    def sampling(self, default: Sampling) -> Sampling:
        return Sampling(min_samples=self.runs, min_seconds=0, max_seconds=1e-9)

    @contextmanager
    def prepare(self, case: str, context: Context) -> Iterator[Windowed]:
        figures: list[float] = []

        def window(_seconds: float) -> Sample:
            start = time.perf_counter()
            figures.append(self._run())
            seconds = time.perf_counter() - start
            return Sample(work=figures[-1] * seconds, seconds=seconds)

        yield Windowed(
            window=window,
            check=lambda: require(min(figures) > 0, "the command printed a figure of 0 or less"),
            needs_warmup=False,
        )

    def _run(self) -> float:
        try:
            process = subprocess.Popen(
                self.command,
                cwd=self.directory,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
        except OSError as error:
            raise BadParameter(f"cannot start {self.command[0]}: {error.strerror}") from error
        found: list[str] = []
        with process:
            for line in process.stdout or ():
                print(line, end="")
                found += re.findall(self.pattern, line)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, self.command[0])
        if not found:
            raise BadParameter(f"the command printed nothing that matches '{self.pattern}'")
        try:
            values = [float(_THOUSANDS.sub("", text)) for text in found]
        except ValueError as error:
            raise BadParameter(f"the pattern's group is not a number ({error})") from error
        return values[-1] if self.take == "last" else median(values)
