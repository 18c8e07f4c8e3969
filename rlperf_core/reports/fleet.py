"""A fleet as one table, with the machines that need attention first."""

from collections import Counter
from collections.abc import Sequence

from rlperf_core.analysis.fleet import Member
from rlperf_core.analysis.wording import count, listing
from rlperf_core.document import Block, Paragraph, Table

_ORDER = ("fail", "error", "no answer", "skipped", "warn", "pass")


def fleet_report(members: Sequence[Member]) -> list[Block]:
    ordered = sorted(members, key=lambda m: (_ORDER.index(m.verdict), not m.outliers, m.machine))
    rows = []
    for member in ordered:
        worst = sorted(member.outliers.items(), key=lambda pair: -pair[1])
        outliers = listing([f"{name} −{loss:.0%}" for name, loss in worst], 3)
        rows.append(
            (
                member.machine,
                member.verdict,
                member.hardware,
                outliers,
                "" if member.verdict == "pass" else member.summary,
            )
        )
    tally = Counter(member.verdict for member in ordered)
    slower = sum(bool(member.outliers) for member in members)
    return [
        Table(("Machine", "Verdict", "Hardware", "Slower than its peers in", "Details"), rows),
        Paragraph(
            f"{', '.join(f'{n} {verdict}' for verdict, n in tally.items())}; "
            f"{count(slower, 'outlier')}.",
            f"{count(len(members), 'machine')}:",
        ),
    ]
