"""What the driver has reported of a card, and what it asks for."""

from collections.abc import Iterator

from rlperf_core.analysis.card_health.subject import NOT_SHOWN, Note, Remark, Subject, Unchecked
from rlperf_core.analysis.wording import listing
from rlperf_core.records.health import Xid
from rlperf_core.records.run import Cause, Finding, Severity

_ACTIONS: dict[int, tuple[Severity, str]] = {
    1: ("fail", "a reset"),
    2: ("fail", "a reboot"),
    3: ("warn", "peer-to-peer traffic to be drained"),
    4: ("fail", "its jobs to be drained, and a reset"),
    5: ("warn", "its IMEX domain to be recovered"),
    6: ("fail", "a reset of its bus"),
    7: ("fail", "a reboot"),
}
_REBOOTS = (2, 7)
_GRAVE = {
    46: "it stopped processing",
    48: "a double-bit memory error",
    62: "its microcontroller halted",
    64: "a bad row or page could not be taken out of use",
    74: "an NVLink error",
    79: "it fell off the bus",
    95: "an uncontained memory error",
    109: "a context switch timed out",
    110: "a security fault",
    119: "its firmware did not answer",
    120: "a firmware error",
    136: "link training failed",
    140: "an unrecovered memory error",
    143: "it failed to initialise",
    155: "an NVLink error",
    156: "a resource was retired",
    158: "a fatal timeout",
}
_CONTAINED = 94
_OF_PROGRAMS = (13, 31, 43, 45)
_HARMLESS = (63, 92, 154)  # Other checks read what these announce.


def reachable(card: Subject) -> Iterator[Remark]:
    if card.now.problem:
        what, _, action = card.now.problem.partition(". ")
        yield Finding(
            kind="lost",
            severity="fail",
            message=f"{what}.",
            gpus=[card.gpu.index],
            acceptable=False,
            causes=[Cause(kind="lost", title="a card out of reach", evidence=what, action=action)],
        )


def recovery_action(card: Subject) -> Iterator[Remark]:
    if (code := card.now.recovery_action) is None:
        yield NOT_SHOWN
    elif code:
        severity, wish = _ACTIONS.get(code, ("warn", f"recovery action {code}"))
        action = card.reset() if severity == "fail" else "Let its jobs end, and then check again."
        action = "Reboot the machine." if code in _REBOOTS else action
        title = "a fault that it has not recovered from"
        yield card.finding(severity, "recovery", title, f"the driver asks for {wish}", action)


def _when(xid: Xid) -> str:
    return "during the run" if xid.minutes_ago is None else f"{xid.minutes_ago:.0f} min ago"


def xid_events(card: Subject) -> Iterator[Remark]:
    if card.now.xids is None:
        yield Unchecked("this process may not read the kernel's log")
    events = [*(card.now.xids or ()), *(Xid(code=code) for code in card.now.announced)]
    latest = {xid.code: xid for xid in events}
    if grave := [f"Xid {n}, {_GRAVE[n]}, {_when(xid)}" for n, xid in latest.items() if n in _GRAVE]:
        yield card.finding("fail", "xid", "a hardware error", "; ".join(grave[:3]), card.reset())
    elif xid := latest.get(_CONTAINED):
        evidence = f"Xid {_CONTAINED}, {_when(xid)}"
        action = "Restart the job that it hit, and reset the card when it is next free."
        yield card.finding("warn", "xid", "a contained memory error", evidence, action)
    others = latest.keys() - {*_GRAVE, _CONTAINED, *_HARMLESS}
    for codes, meaning in (
        (others & {*_OF_PROGRAMS}, "which is usually a program's own fault"),
        (others - {*_OF_PROGRAMS}, "which is not known to mean a faulty card"),
    ):
        if codes:
            listed = listing([str(code) for code in sorted(codes)])
            yield Note(f"gpu{card.gpu.index} reported Xid {listed}, {meaning}.")
