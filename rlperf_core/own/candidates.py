"""The settings that `rlperf tune` varies, and the command that each choice of them gives."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from rlperf_core.errors import UsageError
from rlperf_core.harness.supervisor import THREAD_VARIABLES
from rlperf_core.own.figures import Launch
from rlperf_core.records.hardware import Hardware

Values = dict[str, str]

AS_IT_IS = "as it is"
MOST_CANDIDATES = 1000
_NAME = r"[A-Za-z_]\w*"


def _with_values(word: str, values: Values) -> str:
    return re.sub(rf"\{{({_NAME})\}}", lambda found: values.get(found[1], found[0]), word)


@dataclass(frozen=True)
class Space:
    """Each name has its values, of which the first are the starting point."""

    choices: dict[str, list[str]]
    words: Sequence[str]
    machine: Hardware | None = None  # If the names are rlperf's own.

    @classmethod
    def given(cls, varied: Sequence[str], words: Sequence[str]) -> "Space":
        choices: dict[str, list[str]] = {}
        for each in varied:
            name, _, values = each.partition("=")
            if not re.fullmatch(_NAME, name) or "=" not in each:
                raise UsageError(f"--vary takes NAME=a,b, as in --vary envs=4,16, not '{each}'.")
            if name in choices:
                raise UsageError(f"--vary has {name} twice. Give all its values at once.")
            split = (value.replace(r"\,", ",") for value in re.split(r"(?<!\\),", values))
            choices[name] = list(dict.fromkeys(split))
        if (size := math.prod(map(len, choices.values()))) > MOST_CANDIDATES:
            raise UsageError(f"--vary gives {size:,} candidates; the limit is {MOST_CANDIDATES:,}.")
        return cls(choices, words)

    @classmethod
    def of_the_machine(cls, hardware: Hardware, words: Sequence[str]) -> "Space":
        """What leaves the algorithm alone."""
        cpus = hardware.cpu.usable
        threads = sorted({1, *(n for n in (2, 4) if n < cpus), max(1, cpus // 2), cpus})
        choices = {"threads": [AS_IT_IS, *map(str, threads)]}
        if gpus := hardware.visible_gpus:
            choices["device"] = [AS_IT_IS, "cpu"]
            nodes = hardware.cpu.allowed_by_node()
            if len(nodes) > 1 and gpus[0].numa_node in nodes:
                choices["numa"] = [AS_IT_IS, str(gpus[0].numa_node)]
        return cls(choices, words, hardware)

    @property
    def all(self) -> list[Values]:
        """The starting point comes first."""
        return [dict(zip(self.choices, x, strict=True)) for x in product(*self.choices.values())]

    def _filled(self, values: Values) -> tuple[list[str], Values]:
        """Return the command's words, and the variables to set."""
        if self.machine:
            return self._of_the_machine(values, self.machine)
        placed = {name for name in values if any(f"{{{name}}}" in word for word in self.words)}
        words = []
        for before, word in zip(["", *self.words], self.words, strict=False):
            # In a shell's own code, a value would else be split or run.
            is_shell = re.fullmatch(r"-\w*c", before) and self.words[0].endswith("sh")
            texts = {name: shlex.quote(x) if is_shell else x for name, x in values.items()}
            words.append(_with_values(word, texts))
        return words, {name: value for name, value in values.items() if name not in placed}

    def _of_the_machine(self, values: Values, hardware: Hardware) -> tuple[list[str], Values]:
        chosen = {name: value for name, value in values.items() if value != AS_IT_IS}
        words, variables = list(self.words), Values()
        if "threads" in chosen:
            variables |= dict.fromkeys(THREAD_VARIABLES, chosen["threads"])
        if "device" in chosen:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        if "numa" in chosen:
            cpus = hardware.cpu.allowed_by_node()[int(chosen["numa"])]
            words = ["taskset", "-c", ",".join(map(str, cpus)), *words]
        return words, variables

    def launch(self, values: Values, environment: Mapping[str, str]) -> Launch:
        words, variables = self._filled(values)
        return Launch("It", words, {**environment, **variables})

    def to_paste(self, values: Values) -> list[str]:
        """Return the words of the command line, each quoted for a shell."""
        words, variables = self._filled(values)
        return [*(f"{k}={shlex.quote(v)}" for k, v in variables.items()), *map(shlex.quote, words)]
