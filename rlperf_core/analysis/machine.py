"""Findings on the machine and its cards, rather than on a figure."""

from collections.abc import Iterator

from rlperf_core.analysis.baseline import History
from rlperf_core.analysis.figures import Figures
from rlperf_core.analysis.wording import count, listing
from rlperf_core.records.run import Cause, Finding, Record


def machine_findings(run: Figures, history: History) -> Iterator[Finding]:
    """A card's finding makes every figure on that card suspect, unless it says which."""
    for finding in [*_faults(run.record), *_missing(run.record, history)]:
        if finding.gpus and not finding.spoils:
            on_card = (f.name for f in run.judged if set(f.numbers) & set(finding.gpus))
            finding.spoils = dict.fromkeys(on_card, finding.causes[0].title)
        yield finding


def machine_notes(run: Figures, history: History) -> Iterator[str]:
    yield from ()


def _faults(record: Record) -> Iterator[Finding]:
    """Never measured again: hardware that is wrong only now and then is the worst kind."""
    for result in [*record.benchmarks, *record.rechecks]:
        if fault := result.fault:
            yield Finding(
                kind=fault.cause.kind,
                severity="fail",
                message=f"{fault.message} ({result.name}).",
                benchmark=result.name,
                gpus=fault.gpus,
                acceptable=False,
                causes=[fault.cause.model_copy()],
            )


def _missing(record: Record, history: History) -> Iterator[Finding]:
    fullest, now = history.fullest(), len(record.hardware.gpus)
    if not fullest or now >= len(fullest.cards) or (record.hardware.gpu_error and not now):
        return
    gone = [f"{card.name or 'GPU'} ({card.uuid})" for card in history.gone_since(fullest)]
    # Only a warning: a container or a job may simply have been given fewer.
    yield Finding(
        kind="gpus",
        severity="warn",
        message=f"A GPU is missing: this machine shows {count(now, 'GPU')}, but run {fullest.id} "
        f"had {len(fullest.cards)}.",
        causes=[
            Cause(
                kind="missing_gpu",
                title="a card was lost or taken away",
                evidence=f"the driver no longer lists {listing(gone)}",
                action="Look for Xid errors in dmesg, and reboot. If it is meant to be gone, "
                "`rlperf baseline accept` makes that normal.",
            )
        ],
    )
