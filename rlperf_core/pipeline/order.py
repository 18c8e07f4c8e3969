"""The pipeline. `rlperf run`, the deployments and `rlperf measure` all carry out this list."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rlperf_core.pipeline import measuring, nodes, probing, steps
from rlperf_core.pipeline.notify import notify
from rlperf_core.pipeline.run import Run
from rlperf_core.pipeline.runner import Runner
from rlperf_core.records.nodes import NODES
from rlperf_core.records.stages import CUSTOM, STAGES, StageRules


def _publishes(run: Run) -> bool:
    return run.services.publishes


def _is_between_nodes(run: Run) -> bool:
    return run.record.profile == NODES


def _is_on_one_machine(run: Run) -> bool:
    return run.record.profile != NODES


@dataclass(frozen=True)
class Step:
    """Each can be done again: after an interruption, or when Prefect has died under it."""

    name: str
    do: Callable[[Run, Runner], object]
    applies: Callable[[Run], object] = lambda run: True

    def carry_out(self, run: Run, runner: Runner) -> None:
        if self.applies(run):
            runner.task(self.name, partial(self.do, run, runner), run.plan.settings.backoff())


@dataclass(frozen=True)
class Stage:
    rules: StageRules

    def carry_out(self, run: Run, runner: Runner) -> None:
        if run.plan.in_stage(self.rules):
            runner.stage(
                self.rules.title, partial(measuring.measure_stage, run, runner, self.rules)
            )
            if self.rules.gated:
                runner.task("bandwidth gate", partial(measuring.gate, run, runner))


STEPS: tuple[Step | Stage, ...] = (
    Step("discover", steps.discover),
    Step(
        "fetch history",
        steps.fetch_history,
        lambda run: _publishes(run) and _is_on_one_machine(run),
    ),
    Step("health", steps.read_health, _is_on_one_machine),
    Step("check this node", nodes.check_this_node, _is_between_nodes),
    *map(Stage, STAGES.values()),
    Step("name the group", nodes.name_the_group, _is_between_nodes),
    Step("confirm", measuring.confirm),
    Step("explain", probing.explain, lambda run: run.plan.in_stage(CUSTOM)),
    Step("health again", steps.read_health, _is_on_one_machine),
    Step("judge", steps.judge),
    Step("diagnose", steps.conclude),
    Step("report", steps.report),
    Step("prune", steps.prune, lambda run: run.plan.settings.retention),
    Step("publish", steps.publish, _publishes),
    Step("notify", notify),
)


def carry_out(run: Run, runner: Runner) -> None:
    for step in STEPS:
        step.carry_out(run, runner)
