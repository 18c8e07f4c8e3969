"""The ab command."""

from contextlib import closing
from typing import Annotated

import typer
from typer import Argument, Option

from rlperf_core.cli import options as o
from rlperf_core.cli.output import emit, write
from rlperf_core.document import Paragraph
from rlperf_core.home import Home


def ab(
    a: Annotated[str, Argument(metavar="CMD_A", help="The command as it was. It goes to sh -c.")],
    b: Annotated[str, Argument(metavar="CMD_B", help="The command with the change.")],
    pattern: Annotated[
        str | None,
        Option(metavar="REGEX", help="Compare the rate in this pattern's group, not wall time."),
    ] = None,
    lower_is_better: Annotated[
        bool | None,
        Option(
            "--lower-is-better/--higher-is-better",
            help="The pattern finds a time, or a rate whatever its label says.",
            show_default=False,
        ),
    ] = None,
    take: Annotated[str, Option(metavar="WHICH", help="The last or the median match.")] = "last",
    seconds: Annotated[
        str | None,
        Option("--for", metavar="TIME", help="Count each run's steps for so long, then stop it."),
    ] = None,
    budget: Annotated[str, Option(metavar="TIME", help="The longest that it may run.")] = "2m",
    margin: Annotated[
        str, Option(metavar="PERCENT", help="A smaller difference counts as the same.")
    ] = "3%",
    publish: Annotated[bool, Option(help="Send the record to MLflow.")] = True,
    summary: o.Summary = None,
    fail_on: o.FailOn = None,
    machine: o.Machine = None,
    reason: o.Reason = None,
    config: o.Config = None,
    assignments: o.Set = None,
    home: o.HomeOption = None,
    json: o.Json = None,
) -> None:
    """Is B faster than A? Run two commands by turns until that is clear. `slower` exits 1."""
    from rlperf_core.cli.inspecting import link_blocks
    from rlperf_core.config.loading import load_settings
    from rlperf_core.config.validation import validated
    from rlperf_core.pipeline.ab import Question, compare_commands
    from rlperf_core.records.judgement import exit_code
    from rlperf_core.reports.files import job_summary, short_report
    from rlperf_core.reports.terminal import TerminalProgress
    from rlperf_core.store.local import Records

    how = {"pattern": pattern, "take": take, "lower_is_better": lower_is_better, "for": seconds}
    question = validated(Question, {"a": a, "b": b, "budget": budget, "margin": margin, **how})
    settings = load_settings(
        config, assignments or (), machine=machine, reason=reason, fail_on=fail_on
    )
    place = Home.locate(home)
    with closing(TerminalProgress()) as progress:
        record, problem = compare_commands(question, settings, place, progress, publish)
        progress.note("")
    if summary:
        write(summary, job_summary(record))
    problems = [Paragraph(problem, "ERROR", "error")] if problem else []
    links = link_blocks(Records(place), record)
    emit([*short_report(record), *problems, *links], json, record.ab)
    was_interrupted = record.ab and record.ab.stopped == "interrupted"
    # The configuration's `fail_on` is for runs, where a warning is a loss.
    is_asked = fail_on or any(each.startswith("fail_on") for each in assignments or ())
    raise typer.Exit(
        exit_code(record.verdict, settings.fail_on if is_asked else "fail")
        or (130 if was_interrupted else 3 if problem else 0)
    )
