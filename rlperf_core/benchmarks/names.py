"""The only place where a metric's meaning is read from its name.

That is needed for records from before figures had families, for other tools' tables, and for
benchmarks that state no family.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache

from rlperf_core.analysis import causes
from rlperf_core.analysis.family import Case, Family, Limit, LowLevel, Suspicion
from rlperf_core.analysis.figures import Figure, Figures
from rlperf_core.benchmarks.envs.family import ENGINES, AtariEngines, MujocoEngines
from rlperf_core.benchmarks.lowlevel.disk import DiskSpeed
from rlperf_core.benchmarks.lowlevel.host_copy import HostCopy
from rlperf_core.benchmarks.lowlevel.matmul import CpuProducts, GpuProducts
from rlperf_core.benchmarks.lowlevel.memory import GpuBandwidth, HostBandwidth
from rlperf_core.benchmarks.lowlevel.network import NetworkSpeed
from rlperf_core.benchmarks.own import OwnWorkloads
from rlperf_core.benchmarks.physics.family import ProcessScaling
from rlperf_core.benchmarks.rl.family import Training
from rlperf_core.records.results import Labels, Stage
from rlperf_core.records.summary import Card

_GPU = r"gpu(?P<gpu>\d{1,4})\."
_BEST = r"(\.(?P<setting>best))?"
# The first release's names. A named group is a label.
_OURS: tuple[tuple[str, type[Family]], ...] = (
    (_GPU + r"matmul\.(?P<precision>\w+)", GpuProducts),
    (
        _GPU + r"((?P<when>after_rl|during_rl)\.|node(?P<node>\d{1,4})\.)?"
        r"(?P<direction>h2d|d2h)\.(?P<memory>pinned|pageable)",
        HostCopy,
    ),
    (_GPU + "memory", GpuBandwidth),
    (r"cpu\.matmul\.(?P<precision>\w+)", CpuProducts),
    (r"cpu\.memory", HostBandwidth),
    (r"disk\.(?P<direction>read|write)", DiskSpeed),
    (r"network\.download", NetworkSpeed),
    (r"rl\.(?P<algorithm>\w+)(\.(?P<variant>\w+))?\.(?P<device>cpu|cuda)", Training),
    (r"mujoco\.(control\.)?(?P<curve>\w+)\.p(?P<processes>\d{1,6})", ProcessScaling),
    (rf"mujoco\.ant\.(?P<engine>\w+){_BEST}", MujocoEngines),
    (rf"atari\.(?P<engine>{'|'.join(ENGINES)}){_BEST}", AtariEngines),
)
_OWN = re.compile(rf"(?P<curve>custom\.\w+)\.p(?P<processes>\d{{1,6}})|custom\.\w+{_BEST}")
_LOOSE = re.compile(r".*\.(?P<memory>pinned|pageable)|.*\.matmul\.(.*\.)?(?P<precision>\w+)")
_UNITS = {
    r"(gpu\d+|cpu)\.matmul\.\w+": "TFLOP/s",
    r"gpu\d+(\.\w+)?\.(h2d|d2h)\.\w+|(gpu\d+|cpu)\.memory|disk\.(read|write)": "GB/s",
    r"rl\.\w+(\.\w+)?\.(cpu|cuda)|mujoco\.\w+\.p\d+": "steps/s",
    r"atari\.\w+": "frames/s",
}
# What people head a column with.
_ALIASES = {
    r"(fp32|tf32|bf16|fp16)(_math|_matmul|_tflops)?": r"gpu0.matmul.\1",
    r"(h2d|d2h)(_pinned|_bandwidth)?": r"gpu0.\1.pinned",
    r"(host_to_gpu_)?bandwidth": "gpu0.h2d.pinned",
    r"disk_(read|write)": r"disk.\1",
}
_NOISE = (
    (r"disk\..*|network\..*", 0.15),
    (r"gpu\d+\..*(pageable|during_rl.*)", 0.04),
    (r"(cpu|rl|mujoco|atari|custom)\..*", 0.06),
)
_TOPICS = {
    "mujoco": "mujoco|custom",
    "envpool": "envpool|custom",
    "gymnasium": "^rl|atari|custom",
    "benchmarl": "mappo|custom",
    "gpu": "^gpu|cuda|custom",
    "disk": "^disk|custom",
    "torch": "^gpu|matmul|^rl|reference|custom",
}
_STAGES = {"links": "links", "rl": "rl", "mujoco": "mujoco", "atari": "atari"}
_STAGES |= dict.fromkeys(("gpu", "cpu", "disk", "network"), "lowlevel")
_SECTIONS: dict[Stage, type[Family]] = {
    "lowlevel": LowLevel,
    "rl": Training,
    "mujoco": ProcessScaling,
    "atari": AtariEngines,
    "custom": OwnWorkloads,
}


def _labels(match: re.Match[str] | None) -> Labels:
    found = match.groupdict() if match else {}
    labels: Labels = {k: int(v) if v.isdecimal() else v for k, v in found.items() if v}
    return (
        labels | {"setting": "usual"} if "engine" in labels and "setting" not in labels else labels
    )


def recognise(metric: str) -> tuple[str, Labels] | None:
    """The family and labels of one of rlperf's own metrics."""
    for pattern, family in _OURS:
        if match := re.fullmatch(pattern, metric):
            return family.name, _labels(match)
    return None


def unit_of(metric: str) -> str | None:
    """For a column of a table that is named as one of ours."""
    return next((unit for pattern, unit in _UNITS.items() if re.fullmatch(pattern, metric)), None)


def for_heading(slug: str) -> str | None:
    """The metric that a column's heading stands for."""
    matches = ((re.fullmatch(alias, slug), name) for alias, name in _ALIASES.items())
    return next((match.expand(name) for match, name in matches if match), None)


def place_of(metric: str) -> tuple[Stage, int | None]:
    """The stage and the GPU of a figure from another tool."""
    start = re.match(r"([a-z]+)(\d{0,4})(?!\d)", metric)
    word, number = start.groups() if start else ("", "")
    return _STAGES.get(word, "custom"), int(number) if word == "gpu" and number else None


def guess(metric: str, stage: Stage) -> tuple[Family, Labels]:
    lower = metric.lower()
    is_bandwidth = any(word in lower for word in ("h2d", "d2h", "bandwidth"))
    is_compute = bool(re.search(r"matmul|gemm|flop|[fb][pf]16|[ft][pf]32", lower))
    noise = next((x for pattern, x in _NOISE if re.fullmatch(pattern, metric)), Family.noise)
    family = _guessed(is_bandwidth, is_compute, metric.partition(".")[0], noise, stage)
    labels = _labels(_OWN.fullmatch(metric) or _LOOSE.fullmatch(metric))
    return family, labels | ({"when": "during_rl"} if "during_rl" in metric else {})


class _Guessed(Family):
    """As far as its name's words go, it is treated like the family that they suggest."""

    def __init__(
        self, is_bandwidth: bool, is_compute: bool, first_word: str, noise: float, stage: Stage
    ) -> None:
        self.noise, self.gates, self.fail = noise, is_bandwidth, 0.2 if is_bandwidth else 0.5
        if first_word == "rl":
            self.role = "training"
        elif first_word != "cpu":
            self.role = "transfer" if is_bandwidth else "compute" if is_compute else None
        self.needs_cpu = not first_word.startswith(("gpu", "disk"))
        section = LowLevel if first_word.startswith("gpu") else _SECTIONS.get(stage, Family)
        self.title, self.leads = section.title, section.leads
        self._own = OwnWorkloads() if section is OwnWorkloads else None

    def reporter(self) -> Family:
        return self._own or self

    def limit(self, figure: Figure) -> Limit | None:
        return HostCopy().limit(figure) or GpuProducts().limit(figure)

    def borrows(self, figure: Figure, theirs: Card) -> bool:
        is_copy = "memory" in figure.labels or "when" in figure.labels
        return HostCopy().borrows(figure, theirs) if is_copy else figure.name.startswith("gpu")

    def topics(self, figure: Figure) -> Collection[str]:
        return {topic for topic, words in _TOPICS.items() if re.search(words, figure.name)}

    def causes(self, case: Case) -> Iterable[Suspicion]:
        return HostCopy().causes(case) if self.gates else causes.common(case)

    def is_compared(self, figure: Figure) -> bool:
        return OwnWorkloads().is_compared(figure)

    def step_rates(self, run: Figures) -> Mapping[str, float]:
        return self._own.step_rates(run) if self._own else {}


_guessed = cache(_Guessed)
