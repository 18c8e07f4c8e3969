"""The phases of one or several trainings, as parts of a report."""

from collections.abc import Mapping

from rlperf_core.document import Shares, Table
from rlperf_core.records.explanation import PHASES, Split


def phase_chart(splits: Mapping[str, Split]) -> Shares:
    bars = {label: [split.phases[phase] for phase in PHASES] for label, split in splits.items()}
    return Shares(PHASES, bars)


def phase_table(splits: Mapping[str, Split]) -> Table:
    rows = [(label, *(f"{x.phases[phase]:.0%}" for phase in PHASES)) for label, x in splits.items()]
    return Table(("", *(phase.capitalize() for phase in PHASES)), rows, "lrrrrr")
