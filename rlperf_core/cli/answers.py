"""How the commands end that answer a question on the user's own code."""

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from rlperf_core.cli.inspecting import link_blocks
from rlperf_core.cli.output import emit
from rlperf_core.document import Paragraph
from rlperf_core.home import Home

if TYPE_CHECKING:
    from rlperf_core.records.run import Record


def conclude(
    record: "Record", problem: str | None, home: Home, json: Path | None, fail_on: str = "fail"
) -> None:
    """Print the answer and exit. `problem` is why it could not be published."""
    from rlperf_core.records.judgement import exit_code
    from rlperf_core.reports.files import short_report
    from rlperf_core.store.local import Records

    assert record.answer is not None
    problems = [Paragraph(problem, "ERROR", "error")] if problem else []
    emit(
        [*short_report(record), *problems, *link_blocks(Records(home), record)], json, record.answer
    )
    otherwise = 130 if record.was_interrupted else 3 if problem else 0
    raise typer.Exit(exit_code(record.verdict, fail_on) or otherwise)
