"""What a run leaves in Prefect, and sends through it."""

from typing import Any

from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.blocks.core import Block

from rlperf_core.records.run import Record
from rlperf_core.reports import markdown
from rlperf_core.reports.verdict import verdict_blocks
from rlperf_core.store.tracking import run_link


def leave_artifacts(record: Record) -> None:
    create_markdown_artifact(markdown.render(verdict_blocks(record)), key="rlperf-summary")
    if record.tracking:
        create_link_artifact(run_link(record.tracking), "This run in MLflow", key="rlperf-mlflow")


def notify_block(slug: str, subject: str, body: str) -> None:
    block: Any = Block.load(slug)
    with block.raise_on_failure():
        block.notify(body, subject)
