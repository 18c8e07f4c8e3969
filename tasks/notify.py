"""Telling people when a machine starts or stops failing."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from prefect import task
from prefect.blocks.core import Block
from prefect.blocks.notifications import CustomWebhookNotificationBlock, SlackWebhook
from prefect.cache_policies import NO_CACHE
from pydantic import SecretStr

from rlperf_core.config.settings import Notify
from rlperf_core.pipeline.alerts import Alerts
from rlperf_core.pipeline.run import Run


def _webhook(url: str) -> Any:
    return CustomWebhookNotificationBlock(
        name="rlperf", url=url, json_data={"subject": "{{subject}}", "text": "{{body}}"}
    )


def _targets(notify: Notify) -> Iterator[tuple[str, "partial[Any]"]]:
    if notify.slack:
        yield "slack", partial(SlackWebhook, url=SecretStr(notify.slack))
    if notify.webhook:
        yield "webhook", partial(_webhook, notify.webhook)
    for slug in notify.blocks:
        yield slug, partial(Block.load, slug)


@task(task_run_name="notify", cache_policy=NO_CACHE, persist_result=False)
def notify(run: Run) -> None:
    alerts = Alerts(run.home, run.record)
    for target, make in _targets(run.settings.notify):
        if alerts.is_news_to(target):
            try:
                block = make()
                with block.raise_on_failure():
                    block.notify(alerts.body, alerts.subject)
            except Exception as error:  # noqa: BLE001 - each block raises its own kinds
                # Its message would hold the address, which is a secret.
                run.problems.append(
                    f"Could not notify {target} ({type(error).__name__}); the next run tries again."
                )
            else:
                alerts.mark_told(target)
