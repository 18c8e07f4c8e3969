"""How large a loss must be to warn or to fail, by metric name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Percent = Annotated[float, Field(gt=0, le=100)]

# The run-to-run noise that is assumed until a metric's own history shows it. GPUs repeat within a
# percent or two; anything that shares CPUs or a disk with other tenants does not.
_ASSUMED_NOISE = (
    (r"disk\..*|network\..*", 0.15),
    (r"gpu\d+\..*(pageable|during_rl.*)", 0.04),
    (r"gpu\d+\..*", 0.015),
    (r"(cpu|rl|mujoco|atari|custom)\..*", 0.06),
)


@dataclass(frozen=True)
class Thresholds:
    """Shares of the baseline's rate."""

    warn: float = 0.05
    lasting: float = 0.03
    fail: float = 0.5
    noise: float = 0.015


class Override(BaseModel):
    """A [thresholds."glob"] table, in percent."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    warn: Percent | None = None
    lasting: Percent | None = None
    fail: Percent | None = None
    noise: Percent | None = None

    @model_validator(mode="after")
    def _warns_before_it_fails(self) -> Self:
        if self.warn and self.fail and self.warn > self.fail:
            raise ValueError("`warn` must not be above `fail`")
        return self


def is_bandwidth(metric: str) -> bool:
    """Whether a metric is host-GPU bandwidth."""
    return any(word in metric.lower() for word in ("h2d", "d2h", "bandwidth"))


def is_compute(metric: str) -> bool:
    return bool(re.search(r"matmul|gemm|flop|[fb][pf]16|[ft][pf]32", metric.lower()))


def thresholds_for(metric: str, overrides: Mapping[str, Override]) -> Thresholds:
    """The defaults, then every glob that matches the metric or a prefix of it, in order."""
    limits = Thresholds(fail=0.2 if is_bandwidth(metric) else 0.5)
    for pattern, noise in _ASSUMED_NOISE:
        if re.fullmatch(pattern, metric):
            limits = replace(limits, noise=noise)
            break
    for glob, override in overrides.items():
        if glob == metric or fnmatchcase(metric, glob) or fnmatchcase(metric, f"{glob}.*"):
            given = {key: value / 100 for key, value in override if value is not None}
            if "warn" in given:  # Whoever relaxes `warn` does not want smaller losses flagged.
                given.setdefault("lasting", 0.6 * given["warn"])
            limits = replace(limits, **given)
    return limits
