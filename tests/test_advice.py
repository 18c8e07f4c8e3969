import pytest

from builders import POLICY, results, run
from rlperf_core.analysis import scaling
from rlperf_core.analysis.advice import advise
from rlperf_core.benchmarks.physics import efficiency
from rlperf_core.benchmarks.physics.family import sweeps
from rlperf_core.records.results import BenchmarkResult, Curve, Point


def with_curves(**efficiencies):
    """Curves at 1, 2, 4 and 8 processes that are perfect until the given efficiency at 8."""
    record = run({}, gpus=[])
    for name, last in efficiencies.items():
        name = f"mujoco.{name.replace('_', '.')}"
        rates = {1: 1000, 2: 2000, 4: 4000, 8: 8000 * last}
        parts = results({f"{name}.p{n}": rate for n, rate in rates.items()})
        curve = Curve(x="processes", unit="", points=[Point(x=n, y=r) for n, r in rates.items()])
        figures = {key: figure for part in parts for key, figure in part.measurements.items()}
        record.add(
            BenchmarkResult(
                name=name, status="ok", measurements=figures, curves={f"{name}.scaling": curve}
            )
        )
    return record


@pytest.mark.parametrize(
    ("reference", "physics", "compute", "memory", "limit"),
    [
        (0.95, 1, 1, 0.4, "none"),
        (0.6, 0.6, 0.58, 0.5, "machine"),
        (0.6, 0.97, 0.99, 0.5, "policy"),
        (0.6, 0.62, 0.99, 0.5, "memory"),
        (0.6, 0.62, 0.99, 0.97, "mujoco"),
        (0.6, 0.62, 0.99, 1.4, "noise"),
    ],
)
def test_the_controls_name_the_limit(reference, physics, compute, memory, limit):
    record = with_curves(
        reference=reference, physics=physics, control_compute=compute, control_memory=memory
    )
    curves = sweeps(POLICY.figures(record))
    assert efficiency.limit(curves["reference"], curves)[0] == limit


def test_thresholds_and_the_fit_recover_a_known_curve():
    law = scaling.Fit(contention=0.03, coherency=0.002)
    rates = {n: 500 * law.speedup(n) for n in (1, 2, 4, 8, 16)}
    found = scaling.fit(rates)
    assert (found.contention, found.coherency) == pytest.approx((0.03, 0.002))
    assert (scaling.first_below(rates, 0.9), scaling.first_below(rates, 0.75)) == (4, 16)
    assert scaling.fit({1: 1, 2: 2, 4: 3}) is None


def test_advice_takes_the_fewest_workers_that_reach_the_plateau():
    [advice] = advise(POLICY.figures(with_curves(batched=0.51)), 1000, 6000, None)
    assert advice.answer.startswith("4, for 4,000 steps/s")
    assert "25.0 min batched" in advice.answer


def test_advice_picks_the_device_and_the_engine_and_prices_a_million_steps():
    rates = {"rl.ppo.reference.cpu": 2744, "rl.ppo.reference.cuda": 1447}
    record = run(rates | {"atari.envpool_async": 8000, "atari.forloop": 2000})
    record.measurement("atari.envpool_async").settings = {"workers": 1, "envs": 3, "batch": 1}
    device, engine, cost = advise(POLICY.figures(record), 1000, 6000, price=3.6)
    assert "the CPU, by 1.90×" in device.answer
    assert "reference PPO 0.364" in cost.answer
    assert "step) 0.500" in cost.answer
    names = {}
    exec(engine.code.partition("while True")[0], names)
    assert names["envs"].recv()[0].shape == (1, 4, 84, 84)
