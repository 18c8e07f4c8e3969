"""Training throughput: its advice, and its part of the report."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from rlperf_core.analysis.family import Family
from rlperf_core.analysis.figures import Figure, Figures
from rlperf_core.analysis.wording import interval, number
from rlperf_core.document import Block, Chart, Line, Table
from rlperf_core.records.results import Labels
from rlperf_core.records.run import Advice, Record

_WORKLOADS = {
    ("ppo", "reference"): "PPO as usually written",
    ("ppo", "tuned"): "PPO with tensor environments",
    ("mappo", "reference"): "MAPPO with its defaults",
    ("mappo", "tuned"): "MAPPO with large batches",
}
_TUNING = {"ppo": "Tensor environments make PPO", "mappo": "Larger batches make MAPPO"}


def training_labels(algorithm: str, variant: str, gpu: int | None) -> Labels:
    return {"algorithm": algorithm, "variant": variant, "device": "cpu" if gpu is None else "cuda"}


class Training(Family):
    name = "training"
    title = "RL throughput"
    leads = True
    role = "training"
    noise = 0.06
    shares_the_host = True

    def topics(self, figure: Figure) -> Collection[str]:
        on_gpu = {"gpu"} if figure.labels.get("device") == "cuda" else set()
        marl = {"benchmarl"} if figure.labels.get("algorithm") == "mappo" else set()
        return {"torch", "gymnasium", *on_gpu, *marl}

    def advice(self, run: Figures, generation: tuple[int, int]) -> Iterator[Advice]:
        said = []
        for workload, label in _WORKLOADS.items():
            cpu, gpu = (_rate(run, *workload, device) for device in ("cpu", "cuda"))
            if cpu and gpu:
                ratio = max(cpu, gpu) / min(cpu, gpu)
                winner = f"{'the GPU' if gpu > cpu else 'the CPU'}, by {number(ratio)}×"
                said.append(f"{label}: {'either' if ratio < 1.15 else winner}.")
        device = "cuda" if run.record.hardware.visible_gpus else "cpu"
        for algorithm, how in _TUNING.items():
            plain, tuned = (_rate(run, algorithm, each, device) for each in ("reference", "tuned"))
            if plain and tuned >= 1.15 * plain:
                said.append(f"{how} {tuned / plain:.1f}× as fast.")
        if said:
            lead = [] if device == "cuda" else ["The CPU: no GPU is usable."]
            yield Advice(question="Train on the CPU or the GPU?", answer=" ".join(lead + said))

    def step_rates(self, run: Figures) -> Mapping[str, float]:
        return {
            f"{variant} {algorithm.upper()}": max(
                _rate(run, algorithm, variant, device) for device in ("cpu", "cuda")
            )
            for algorithm, variant in _WORKLOADS
        }

    def report(self, figures: Sequence[Figure], record: Record) -> Iterator[Block]:
        rows = []
        for figure in figures:
            metric = record.metrics[figure.name]
            details = [learning_details(figure), metric.suspect and f"suspect: {metric.suspect}"]
            spread = interval(metric.low, metric.high)
            rows.append(
                (figure.name, number(figure.value), spread, "; ".join(filter(None, details)))
            )
        yield Table(("Workload", "Steps/s", "Interval", "Details"), rows, "lrr")
        for figure in figures:
            if (curve := figure.curve("learning")) and len(curve.points) > 2:
                line = Line("return", [p.x for p in curve.points], [p.y for p in curve.points])
                yield Chart(f"{figure.name}: learning", curve.x, "return", [line])


def _rate(run: Figures, algorithm: str, variant: str, device: str) -> float:
    figure = run.find(Training, algorithm=algorithm, variant=variant, device=device)
    return figure.value if figure and figure.is_sound else 0


def learning_details(figure: Figure) -> str:
    def get(suffix: str) -> str:
        return number(extra.value) if (extra := figure.extra(suffix)) else ""

    if get("iteration_seconds"):
        return (
            f"{get('iteration_seconds')} s for {figure.result.parameters.get('frames', 0):,} "
            f"frames: {get('collection_seconds')} collecting, {get('training_seconds')} training"
        )
    if get("solve_seconds"):
        return (
            f"solves in {get('solve_seconds')} s; all {get('solved_seeds')} seeds reach a "
            f"return of {get('eval_return')} or more"
        )
    if get("eval_return") and get("trained_steps"):
        return f"evaluation return {get('eval_return')} after {get('trained_steps')} steps"
    return ""
