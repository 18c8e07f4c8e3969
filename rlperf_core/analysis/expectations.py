"""A rental listing's claims, beside what was measured."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from rlperf_core.analysis.wording import number
from rlperf_core.records.run import Finding, Record

_FILLER = {"nvidia", "geforce", "tesla", "gpu", "x", "gb"}
# Words that make another, differently priced card out of the same number.
_VARIANTS = {"ti", "super", "laptop", "d", "s", "ada", "mig"}


class Expect(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    gpu: str | None = Field(None, min_length=1, coerce_numbers_to_str=True)
    gpus: PositiveInt | None = None
    vram_gb: PositiveFloat | None = None
    tflops: PositiveFloat | None = None
    pcie_gb_s: PositiveFloat | None = None
    cores: PositiveFloat | None = None
    ram_gb: PositiveFloat | None = None
    disk_mb_s: PositiveFloat | None = None
    network_mbps: PositiveFloat | None = None
    network_url: str | None = Field(None, pattern=r"^https?://")


@dataclass(frozen=True)
class Claim:
    what: str
    claimed: str
    measured: str
    verdict: Literal["ok", "short", "not measured"]
    rule: str
    metrics: tuple[str, ...] = ()


def _words(name: str) -> set[str]:
    name = re.sub(r"^\s*\d+\s*[x×]\s*", "", name.lower()).replace("hbm3", "hbm3 sxm sxm5")
    return set(re.findall(r"[a-z]+|\d+", name)) - _FILLER


def same_model(claimed: str, actual: str) -> bool:
    """ "RTX 4090" is "NVIDIA GeForce RTX 4090", but not "RTX 4090 Laptop GPU"."""
    wanted, found = _words(claimed), _words(actual)
    # Drivers name the form factor only for some cards, so its absence proves nothing.
    forms = {"sxm", "pcie", "nvl"}
    if not found & forms:
        wanted -= forms
    return wanted <= found and not (found - wanted) & _VARIANTS


def claims(record: Record, expect: Expect) -> Iterator[Claim]:
    hardware = record.hardware
    gpus = hardware.visible_gpus
    if expect.gpu:
        names = sorted({gpu.model or "unknown" for gpu in gpus})
        agree = bool(names) and all(same_model(expect.gpu, name) for name in names)
        found = ", ".join(names) or "no GPU"
        yield Claim("GPU model", expect.gpu, found, "ok" if agree else "short", "the same model")
    vram = min((gpu.vram_gb for gpu in gpus if gpu.vram_gb), default=None if gpus else 0)
    facts = (
        ("GPUs", expect.gpus, len(gpus), "", 1.0),
        ("VRAM", expect.vram_gb, vram, " GB", 0.9),
        ("CPU cores", expect.cores, hardware.cpu.quota or hardware.cpu.usable, "", 0.9),
        ("RAM", expect.ram_gb, hardware.memory.usable_gb, " GB", 0.9),
    )
    for what, claimed, measured, unit, share in facts:
        if claimed:
            yield _claim(what, claimed, measured, unit, share)
    # Listings quote data-sheet peaks and best cases, which no healthy machine fully reaches.
    rates = (
        ("FP32", expect.tflops, r"gpu\d+\.matmul\.fp32", 1, " TFLOP/s", 0.4),
        ("PCIe", expect.pcie_gb_s, r"gpu\d+\.h2d\.pinned", 1, " GB/s", 0.7),
        ("Disk", expect.disk_mb_s, r"disk\.read", 1000, " MB/s", 0.4),
        ("Network", expect.network_mbps, r"network\.download", 1, " Mb/s", 0.3),
    )
    for what, claimed, pattern, scale, unit, share in rates:
        if claimed:
            best = {
                name: max(metric.value, metric.recheck or 0) * scale
                for name, metric in record.metrics.items()
                if re.fullmatch(pattern, name)
            }
            short = tuple(name for name, value in best.items() if value < share * claimed)
            yield _claim(what, claimed, min(best.values(), default=None), unit, share, short)


def _claim(
    what: str,
    claimed: float,
    measured: float | None,
    unit: str,
    share: float,
    metrics: tuple[str, ...] = (),
) -> Claim:
    rule, promised = f"at least {share:.0%} of the claim", f"{claimed:g}{unit}"
    if measured is None:
        return Claim(what, promised, "–", "not measured", rule)
    short = measured < share * claimed
    return Claim(what, promised, number(measured) + unit, "short" if short else "ok", rule, metrics)


def shortfalls(record: Record, expect: Expect) -> Iterator[Finding]:
    for claim in claims(record, expect):
        if claim.verdict == "short":
            yield Finding(
                kind="claim",
                severity="fail",
                message=f"{claim.what}: the listing says {claim.claimed}, this machine has "
                f"{claim.measured}.",
                metrics=list(claim.metrics),
            )
