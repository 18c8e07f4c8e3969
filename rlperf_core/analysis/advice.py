"""Answers to the questions that people buy or rent a machine with, from what was measured."""

from collections.abc import Iterator

from rlperf_core.analysis import scaling
from rlperf_core.analysis.wording import count, duration, listing, number
from rlperf_core.records.run import Advice, Record

_ENVPOOL = """import envpool

envs = envpool.make_gymnasium(
    "{game}-v5", num_envs={envs}, batch_size={batch}, num_threads={workers}
)
"""
_ASYNC_LOOP = """envs.async_reset()
while True:
    obs, reward, terminated, truncated, info = envs.recv()
    envs.send(policy(obs), info["env_id"])"""
_GYM = """import ale_py, gymnasium as gym

def make():
    env = gym.make("ALE/{game}-v5", frameskip=1, repeat_action_probability=0.0)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)

"""
ENGINES = {
    "forloop": ("Gymnasium for-loop", _GYM + "envs = gym.vector.SyncVectorEnv([make] * {envs})"),
    "subprocess": (
        "Gymnasium subprocess",
        _GYM + "envs = gym.vector.AsyncVectorEnv([make] * {envs})",
    ),
    "sample_factory": ("Sample Factory", "--num_workers={workers} --num_envs_per_worker=4"),
    "envpool_sync": ("EnvPool sync", _ENVPOOL + "obs, info = envs.reset()"),
    "envpool_async": ("EnvPool async", _ENVPOOL + _ASYNC_LOOP),
    "envpool_numa": (
        "EnvPool NUMA + async",
        "# One process for each node, each under: numactl --cpunodebind=N --membind=N\n"
        + _ENVPOOL
        + _ASYNC_LOOP,
    ),
    "ale_vector": (
        "ale-py vector",
        'import ale_py\n\nenvs = ale_py.AtariVectorEnv(\n    "{rom}", num_envs={envs}, '
        "batch_size={batch}, num_threads={workers}\n)\nobs, info = envs.reset()  # Each "
        'step serves info["env_id"].',
    ),
}


def advise(record: Record, individuals: int, steps: int, price: float | None) -> list[Advice]:
    return [
        *_device(record),
        *_workers(record, individuals * steps, individuals),
        *_engine(record),
        *_cost(record, price),
    ]


def _sound(record: Record, name: str) -> float | None:
    metric = record.metrics.get(name)
    result = record.result_of(name)
    return (
        metric.value if metric and not metric.suspect and result and result.status == "ok" else None
    )


def _device(record: Record) -> Iterator[Advice]:
    said = []
    for workload, label in (
        ("ppo.reference", "PPO as usually written"),
        ("ppo.tuned", "PPO with tensor environments"),
        ("mappo.reference", "MAPPO with its defaults"),
        ("mappo.tuned", "MAPPO with large batches"),
    ):
        cpu, gpu = (_sound(record, f"rl.{workload}.{device}") for device in ("cpu", "cuda"))
        if cpu and gpu:
            ratio = max(cpu, gpu) / min(cpu, gpu)
            winner = "the GPU" if gpu > cpu else "the CPU"
            said.append(
                f"{label}: " + ("either." if ratio < 1.15 else f"{winner}, by {number(ratio)}×.")
            )
    device = "cuda" if record.hardware.visible_gpus else "cpu"
    for algorithm, how in (
        ("ppo", "Tensor environments make PPO"),
        ("mappo", "Larger batches make MAPPO"),
    ):
        plain, tuned = (
            _sound(record, f"rl.{algorithm}.{kind}.{device}") for kind in ("reference", "tuned")
        )
        if plain and tuned and tuned >= 1.15 * plain:
            said.append(f"{how} {tuned / plain:.1f}× as fast.")
    if said:
        lead = [] if device == "cuda" else ["The CPU: no GPU is usable."]
        yield Advice(question="Train on the CPU or the GPU?", answer=" ".join(lead + said))


def _workers(record: Record, total_steps: int, individuals: int) -> Iterator[Advice]:
    curves = {
        label: rates
        for name, label in (("batched", "batched"), ("reference", "in a plain loop"))
        if (rates := scaling.rates_of(record, f"mujoco.{name}"))
        and all(_sound(record, f"mujoco.{name}.p{n}") for n in rates)
    }
    if not curves:
        return
    rates = next(iter(curves.values()))
    workers = min(n for n, rate in rates.items() if rate >= 0.95 * max(rates.values()))
    times = [
        f"{duration(total_steps / curve[workers])} {how}"
        for how, curve in curves.items()
        if workers in curve
    ]
    yield Advice(
        question="How many MuJoCo workers?",
        answer=f"{workers}, for {number(rates[workers])} steps/s at "
        f"{scaling.efficiency(rates, workers):.0%} efficiency. One generation of "
        f"{count(individuals, 'individual')} × {total_steps // individuals:,} steps takes "
        f"{listing(times)}.",
    )


def highest(record: Record, benchmark: str) -> str | None:
    """The metric that holds an engine's highest rate."""
    names = [name for name in (f"{benchmark}.best", benchmark) if name in record.metrics]
    return max(names, key=lambda name: record.metrics[name].value, default=None)


def _engine_rates(record: Record) -> list[tuple[float, str, str]]:
    found = ((engine, highest(record, f"atari.{engine}")) for engine in ENGINES)
    usable = ((e, name) for e, name in found if name and _sound(record, f"atari.{e}"))
    return sorted(((record.metrics[name].value, e, name) for e, name in usable), reverse=True)


def _engine(record: Record) -> Iterator[Advice]:
    if not (ranked := _engine_rates(record)):
        return
    rate, engine, name = ranked[0]
    result, figure = record.result_of(name), record.measurement(name)
    if not result or not figure:
        return
    answer = f"{ENGINES[engine][0]}, at {number(rate)} frames/s."
    if len(ranked) > 1:
        second, other, other_name = ranked[1]
        level = (figure.low or rate) <= (record.metrics[other_name].high or second)
        answer += f" {ENGINES[other][0]} " + (
            "is level with it within the noise."
            if level
            else f"reaches {second / rate:.0%} of that."
        )
    game = str(result.parameters.get("env", "Pong"))
    rom = "".join(f"_{c.lower()}" if c.isupper() else c for c in game).lstrip("_")
    settings = {
        key: figure.settings[key] // figure.settings.get("processes", 1)
        for key in ("workers", "envs", "batch")
    }
    code = ENGINES[engine][1].format(game=game, rom=rom, **settings)
    yield Advice(question="Which Atari engine?", answer=answer, code=code)


def _cost(record: Record, price: float | None) -> Iterator[Advice]:
    rates: dict[str, float] = {}
    for label, prefix in (
        ("reference PPO", "ppo.reference"),
        ("tuned PPO", "ppo.tuned"),
        ("reference MAPPO", "mappo.reference"),
        ("tuned MAPPO", "mappo.tuned"),
    ):
        rates[label] = max(
            _sound(record, f"rl.{prefix}.{device}") or 0 for device in ("cpu", "cuda")
        )
    batched = (
        _sound(record, f"mujoco.batched.p{n}") or 0
        for n in scaling.rates_of(record, "mujoco.batched")
    )
    rates["batched MuJoCo"] = max(batched, default=0)
    rates["Atari (4 frames a step)"] = max(
        (rate / 4 for rate, _, _ in _engine_rates(record)), default=0
    )
    for result in record.benchmarks:
        if (
            result.stage == "custom"
            and (metric := record.metrics.get(result.name))
            and metric.unit == "steps/s"
        ):
            rates[result.name] = _sound(record, result.name) or 0
    costs = [
        f"{label} {number(price / 3600 * 1e6 / rate)}"
        for label, rate in rates.items()
        if price and rate
    ]
    if costs:
        yield Advice(
            question="What does a million steps cost?",
            answer=f"At {price:g} an hour: {'; '.join(costs)}.",
        )
