"""The pipeline. `rlperf run`, the deployments and `rlperf measure` all carry out this list."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rlperf_core.benchmarks.selection import stage_of
from rlperf_core.pipeline import measuring, probing, steps
from rlperf_core.pipeline.notify import notify
from rlperf_core.pipeline.run import Run
from rlperf_core.pipeline.runner import Runner


@dataclass(frozen=True)
class Step:
    """Each can be done again: after an interruption, or when Prefect has died under it."""

    name: str
    do: Callable[[Run, Runner], object]
    needs_mlflow: bool = False
    needs_custom: bool = False

    def carry_out(self, run: Run, runner: Runner) -> None:
        if self.needs_custom and all(stage_of(b) != "custom" for b in run.plan.benchmarks):
            return
        if run.services.publishes or not self.needs_mlflow:
            runner.task(self.name, partial(self.do, run, runner), run.plan.settings.backoff())


@dataclass(frozen=True)
class Stage:
    name: str
    title: str
    gated: bool = False

    def carry_out(self, run: Run, runner: Runner) -> None:
        if any(stage_of(benchmark) == self.name for benchmark in run.plan.benchmarks):
            runner.stage(self.title, partial(measuring.measure_stage, run, runner, self.name))
            if self.gated:
                runner.task("bandwidth gate", partial(measuring.gate, run, runner))


STEPS: tuple[Step | Stage, ...] = (
    Step("discover", steps.discover),
    Step("fetch history", steps.fetch_history, needs_mlflow=True),
    Step("health", steps.read_health),
    Stage("lowlevel", "Low level", gated=True),
    Stage("links", "Links", gated=True),
    Stage("burn", "Burn-in"),
    Stage("rl", "RL", gated=True),
    Stage("mujoco", "MuJoCo"),
    Stage("atari", "Atari"),
    Stage("custom", "Custom"),
    Step("confirm", measuring.confirm),
    Step("explain", probing.explain, needs_custom=True),
    Step("health again", steps.read_health),
    Step("judge", steps.judge),
    Step("diagnose", steps.conclude),
    Step("report", steps.report),
    Step("publish", steps.publish, needs_mlflow=True),
    Step("notify", notify),
)


def carry_out(run: Run, runner: Runner) -> None:
    for step in STEPS:
        step.carry_out(run, runner)
