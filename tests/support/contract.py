"""What every benchmark's result must be."""

from rlperf_core.benchmarks import names


def assert_contract(benchmark, result):
    sampled = [figure for figure in result.measurements.values() if figure.samples]
    assert sampled
    assert all(name.startswith(benchmark.name) for name in [*result.measurements, *result.curves])
    for figure in sampled:
        assert 0 < figure.low <= figure.value <= figure.high
        assert figure.unit == benchmark.unit
        assert figure.stopped in ("stable", "time")
    assert benchmark.summary()
    for name, figure in result.measurements.items():
        assert figure.family or benchmark.stage == "custom"
        # Records from before figures had families must be read as the benchmark now states it.
        if read := names.recognise(name):
            assert read[0] == figure.family
            assert read[1].items() <= figure.labels.items()
