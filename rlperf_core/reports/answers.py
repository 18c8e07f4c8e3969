"""The reports of records that answer a question on the user's own code, by the kind of answer."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rlperf_core.document import Block, Chart
from rlperf_core.records.ab import AbResult
from rlperf_core.records.explanation import Explanation
from rlperf_core.records.run import Answer
from rlperf_core.reports import ab, explanation


class Reports(NamedTuple):
    verdict: Callable[[Any], Iterable[Block]]
    whole: Callable[[Any], Iterable[Block]]
    tables: Callable[[Any], Iterable[Block]] = lambda _: ()  # Shown beside the verdict.
    charts: Callable[[Any], dict[str, Chart]] = lambda _: {}  # Kept as files of these names.


_BY_KIND: dict[type[Answer], Reports] = {
    AbResult: Reports(
        ab.answer_blocks,
        ab.ab_report,
        tables=lambda result: [ab.commands_table(result)],
        charts=lambda result: {"pairs.svg": ab.pairs_chart(result)},
    ),
    Explanation: Reports(explanation.answer_blocks, explanation.report),
}


def reports_of(answer: Answer) -> Reports:
    return _BY_KIND[type(answer)]
