"""The steps before and after measuring."""

from contextlib import suppress

from rlperf_core.analysis.advice import advise
from rlperf_core.analysis.diagnose import diagnose
from rlperf_core.errors import RlperfError, UsageError
from rlperf_core.hardware import discovery
from rlperf_core.pipeline.plan import Plan
from rlperf_core.pipeline.run import Run
from rlperf_core.pipeline.runner import Runner, Setback
from rlperf_core.records.run import now
from rlperf_core.reports.files import write_reports
from rlperf_core.store import tracking


def discover(run: Run, runner: Runner) -> None:
    """A run that has results already keeps the hardware that they were measured on."""
    record, settings, services = run.record, run.plan.settings, run.services
    if record.benchmarks:
        return
    record.hardware, record.software = discovery.discover(services.home.root), discovery.software()
    record.machine = settings.machine or discovery.machine_name(
        record.hardware, services.records.summaries()
    )
    run.plan = Plan.make(settings, record.hardware, services.home, run.plan.began)
    record.settings.pop("budget_cuts", None)
    if run.plan.cuts:
        record.settings["budget_cuts"] = run.plan.cuts
    run.save()
    # A driver may still be loading, as it is just after a boot.
    if problem := next(filter(None, map(run.plan.broken_gpu, run.plan.benchmarks)), None):
        raise Setback(problem, retryable=not record.hardware.gpus)


def fetch_history(run: Run, runner: Runner) -> None:
    gpus = sorted({gpu.name for gpu in run.record.hardware.gpus if gpu.name})
    experiment = run.plan.settings.experiment
    try:
        run.services.mlflow.sync(
            tracking.Request(experiment=experiment, machine=run.record.machine, gpus=gpus)
        )
    except RlperfError as error:
        run.services.progress.note(f"{error} It is judged by the home's history.")


def judge(run: Run, runner: Runner) -> None:
    run.judge()


def conclude(run: Run, runner: Runner) -> None:
    """Causes and advice. From here on the record holds the judgement."""
    record, settings = run.record, run.plan.settings
    figures, good = run.plan.policy.figures(record), None
    if summary := run.history.last_good(run.judgement.troubled):
        with suppress(UsageError):
            good = run.services.records.load(summary.id)
    run.judgement = diagnose(run.judgement, figures, good)
    run.judgement.store_in(record)
    population = settings.population
    record.advice = advise(figures, population.individuals, population.steps, settings.price)
    record.finished = now()
    run.save()


def report(run: Run, runner: Runner) -> None:
    write_reports(run.services.records, run.record, run.history.runs)


def publish(run: Run, runner: Runner) -> None:
    """A dead MLflow loses nothing: the record waits in the home for the next sync."""
    try:
        run.services.mlflow.sync(tracking.Request(experiment=run.plan.settings.experiment))
    except RlperfError as error:
        run.services.problems.append(str(error))
    run.record.tracking = run.services.records.load(run.record.id).tracking
