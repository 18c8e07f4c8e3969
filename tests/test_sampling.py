from contextlib import contextmanager
from itertools import count, cycle

import pytest
from scipy.stats import binom

from rlperf_core.config.settings import Settings
from rlperf_core.harness.parallel import doubling
from rlperf_core.harness.sampling import Sampler, Sampling, Windowed, Workload, interval
from rlperf_core.harness.search import climbing, duel
from rlperf_core.records.results import Sample


class Clock:
    """Time passes only when a step takes it."""

    def __init__(self, durations):
        self.now, self._durations = 0.0, iter(durations)

    def __call__(self):
        return self.now

    def timer(self, step, repeats):
        seconds = next(self._durations) * repeats
        self.now += seconds
        return seconds


def sample(durations, **options):
    clock = Clock(durations)
    workload = Workload(step=lambda: None, work=2, check=lambda: None, timer=clock.timer, **options)
    sampler = Sampler(workload, Sampling(), clock)
    return sampler.warm_up(), *sampler.sample()


def test_a_steady_workload_stops_as_stable_and_its_cold_start_is_kept_apart():
    warmups, samples, reason = sample([5.0] + [0.001] * 1000)
    assert reason == "stable"
    assert warmups[0].seconds == 5.0
    assert [s.rate for s in samples] == pytest.approx([2000] * len(samples))
    assert samples[0].seconds == pytest.approx(0.1)


def test_a_noisy_workload_stops_when_its_time_is_spent():
    _, samples, reason = sample(cycle([0.08, 0.12]))
    assert reason == "time"
    assert 2 <= sum(s.seconds for s in samples) < 2.2


def test_a_fixed_block_keeps_its_size():
    _, samples, _ = sample(cycle([0.001]), repeats=16)
    assert {s.work for s in samples} == {32}


@pytest.mark.parametrize(
    ("size", "expected"), [(1, (1, 1)), (8, (1, 8)), (9, (2, 8)), (20, (6, 15)), (100, (40, 61))]
)
def test_the_interval_takes_the_tabulated_ranks(size, expected):
    assert interval(range(1, size + 1)) == expected


def test_a_sweep_grows_with_the_logarithm_of_the_cpus():
    assert [doubling(n) for n in (1, 2, 6)] == [[1], [1, 2], [1, 2, 4, 6]]
    assert len(doubling(256)) == 9


@pytest.mark.parametrize(("seconds", "expected"), [(100, 6), (4, 4)])
def test_the_search_climbs_while_the_machine_slows_and_respects_its_time(seconds, expected):
    clock, ticks, open_now = Clock(cycle([1])), count(), set()

    @contextmanager
    def prepare(x):
        clock.timer(None, 1)
        open_now.add(x)
        rate = 100 - 10 * abs(x - 6)
        yield Windowed(
            window=lambda _: Sample(work=rate * 0.995 ** next(ticks), seconds=1), check=None
        )
        open_now.remove(x)

    with climbing(2, [lambda x: x - 1, lambda x: x + 1], prepare, seconds, clock) as (best, *_):
        assert best == expected
    assert open_now == set()


def test_a_duel_does_not_count_what_a_pool_got_ready_during_its_pause():
    ready = 0

    def time_rival(step, repeats):
        nonlocal ready
        ready = 3
        return 0.01 * repeats

    def time_pool(step, repeats):
        nonlocal ready
        waited, ready = max(0, repeats - ready), max(0, ready - repeats)
        return 0.01 * waited + 1e-9

    def workload(timer, ahead=0):
        return Workload(step=None, work=1, check=None, timer=timer, ahead=ahead)

    assert duel(workload(time_rival), workload(time_pool, ahead=3)) == pytest.approx(1)


def test_an_hour_of_sampling_lasts_an_hour():
    clock = Clock(cycle([0.099, 0.1, 0.101]))
    workload = Workload(step=lambda: None, work=1, check=lambda: None, timer=clock.timer, repeats=1)
    policy = Settings(sampling={"min_seconds": 3600}).sampling_policy()
    samples, reason = Sampler(workload, policy, clock).sample()
    assert (reason, len(samples)) == ("stable", pytest.approx(36_000, abs=1))


@pytest.mark.parametrize("size", [1000, 1001, 1024, 36_000])
def test_the_interval_of_many_values_covers_the_median_with_95_percent(size):
    low, high = interval(range(size))
    assert low + high == size - 1
    assert binom.cdf(low, size, 0.5) <= 0.025 < binom.cdf(low + 2, size, 0.5)


def test_the_search_hands_over_its_winner_open_and_closes_everything_afterwards():
    opened, closed = [], []

    @contextmanager
    def prepare(setting):
        opened.append(setting)
        rate = 10 - abs(setting - 3)
        yield Windowed(window=lambda _: Sample(work=rate, seconds=1), check=lambda: None)
        closed.append(setting)

    with climbing(1, [lambda x: x + 1], prepare, 600) as (best, _, won), won as winner:
        assert (best, winner.window(1).rate) == (3, 10)
        assert (opened, closed) == ([1, 2, 3, 4], [1, 2, 4])
    assert closed == [1, 2, 4, 3]
