"""What every benchmark's result must be."""

from rlperf_core.benchmarks.families import identify
from rlperf_core.records import names


def assert_contract(benchmark, result):
    sampled = [figure for figure in result.measurements.values() if figure.samples]
    assert sampled
    assert all(name.startswith(benchmark.name) for name in [*result.measurements, *result.curves])
    for figure in sampled:
        assert 0 < figure.low <= figure.value <= figure.high
        assert figure.unit == benchmark.unit
        assert figure.stopped in ("stable", "time")
    assert benchmark.summary()
    if benchmark.name.startswith(("rl.atari", "rl.locomotion", "rl.sac")):
        shares = [result.split.phases[phase] for phase in ("environment", "acting", "learning")]
        assert min(shares) > 0
        assert abs(sum(shares) - 1) < 1e-6
        has_copies = benchmark.gpu is not None and "warp" not in benchmark.name
        assert (f"{benchmark.name}.copies" in result.measurements) == has_copies
    for name, figure in result.measurements.items():
        assert figure.family or benchmark.stage == "custom"
        # Records from before figures had families must be read as the benchmark now states it.
        family, labels = names.identity(name, None, {})
        if family:
            assert family == figure.family
            assert labels.items() <= figure.labels.items()
        if figure.judged:  # A column of that name in a table is judged as the run's figure is.
            stated, read = (
                identify(name, figure.family, figure.labels, ""),
                identify(name, None, {}, ""),
            )
            assert stated[0].thresholds(stated[1]) == read[0].thresholds(read[1])
