"""The command that shows every machine on one screen."""

import time
from collections import defaultdict

from rlperf_core.cli import options as o
from rlperf_core.cli.output import emit, write_report
from rlperf_core.document import Block, Heading, Paragraph
from rlperf_core.home import Home


def machines(
    report: o.Report = None, config: o.Config = None, home: o.HomeOption = None, json: o.Json = None
) -> None:
    """Show each machine's verdict, what is wrong with it and since when, and the silent ones."""
    from rlperf_core.analysis.fleet import mark_outliers
    from rlperf_core.analysis.group_standing import with_groups
    from rlperf_core.analysis.standing import standing
    from rlperf_core.config.loading import load_settings
    from rlperf_core.pipeline.plan import policy_of
    from rlperf_core.records.listing import Row
    from rlperf_core.records.nodes import NODES
    from rlperf_core.records.run import now
    from rlperf_core.reports.fleet import machines_report
    from rlperf_core.store.local import Records
    from rlperf_core.store.mlflow import tracking

    settings, records, problem = load_settings(config), Records(Home.locate(home)), None
    if tracking.uri_label(records.home) != tracking.HOME_URI:
        records.home.prepare()
        try:
            request = tracking.SyncRequest(experiment=settings.experiment, seconds=0, survey=True)
            tracking.sync(records.home, request)
        except tracking.NotSynced as error:
            problem = f"{error.why}. This is what the home last heard."
    by_machine = defaultdict[str, list[Row]](list)
    between_nodes: list[Row] = []
    for row in records.rows():
        (between_nodes if row.profile == NODES else by_machine[row.machine]).append(row)
    each = (standing(rows, records.summary, time.time()) for rows in by_machine.values())
    found = with_groups(list(filter(None, each)), between_nodes, records.summary, time.time())
    found.sort(key=lambda one: one.machine)
    mark_outliers(found, policy_of(settings))
    blocks: list[Block] = [Paragraph(problem, "Not current:", "error")] if problem else []
    blocks += machines_report(found) if found else [Paragraph(f"No runs in {records.home.root}.")]
    for path in report or ():
        title = Heading(f"rlperf: machines at {now():%Y-%m-%d %H:%M} UTC", 1)
        write_report(path, [title, *blocks])
    data = [one.model_dump(exclude={"metrics", "noise"}) for one in found]
    emit(blocks, json, {"machines": data, "problem": problem})
