"""The pipeline. `rlperf run`, the deployments and `rlperf measure` all carry out this list."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rlperf_core.benchmarks.selection import stage_of
from rlperf_core.pipeline import measuring, probing, steps
from rlperf_core.pipeline.notify import notify
from rlperf_core.pipeline.run import Run
from rlperf_core.pipeline.runner import Runner


def _has(stage: str, run: Run) -> bool:
    return any(stage_of(benchmark) == stage for benchmark in run.plan.benchmarks)


def _publishes(run: Run) -> bool:
    return run.services.publishes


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
    name: str
    title: str
    gated: bool = False

    def carry_out(self, run: Run, runner: Runner) -> None:
        if _has(self.name, run):
            runner.stage(self.title, partial(measuring.measure_stage, run, runner, self.name))
            if self.gated:
                runner.task("bandwidth gate", partial(measuring.gate, run, runner))


STEPS: tuple[Step | Stage, ...] = (
    Step("discover", steps.discover),
    Step("fetch history", steps.fetch_history, _publishes),
    Step("health", steps.read_health),
    Stage("lowlevel", "Low level", gated=True),
    Stage("links", "Links", gated=True),
    Stage("burn", "Burn-in"),
    Stage("rl", "RL", gated=True),
    Stage("mujoco", "MuJoCo"),
    Stage("atari", "Atari"),
    Stage("custom", "Custom"),
    Step("confirm", measuring.confirm),
    Step("explain", probing.explain, partial(_has, "custom")),
    Step("health again", steps.read_health),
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
