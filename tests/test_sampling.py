import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import count, cycle

import psutil
import pytest
from scipy.stats import binom

from rlperf_core.benchmarks.envs.engine import Setting
from rlperf_core.benchmarks.envs.pool import Async
from rlperf_core.config.settings import Settings
from rlperf_core.harness import parallel, sampling
from rlperf_core.harness.meter import Meter
from rlperf_core.harness.parallel import doubling
from rlperf_core.harness.sampling import Sampler, Sampling, Windowed, Workload, interval
from rlperf_core.harness.search import climbing, duel, long_duel, rates_by_turns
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


def measured_by_turns(context, *workloads):
    cases = {str(at): nullcontext(each) for at, each in enumerate(workloads)}
    Meter(Async(name="x"), context).measure_by_turns(cases)


@pytest.mark.parametrize(
    "take_turns",
    [
        lambda context, *workloads: duel(*workloads),
        lambda context, *workloads: rates_by_turns(workloads),
        measured_by_turns,
    ],
    ids=["duel", "curve", "figures"],
)
def test_an_asynchronous_pool_does_no_work_in_its_rivals_turn(context, take_turns):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def look():
        states.extend(psutil.Process(thread).status() for thread in pools_threads)
        time.sleep(0.01)

    engine = Async(name="x", env="HalfCheetah-v4", atari=False, kwargs={"frame_skip": 100})
    engine.make(Setting(1, 1, 1)).close()  # Importing may start threads too.
    states, others = [], threads()
    with engine.open(Setting(workers=2, envs=6, batch=2), context) as pool:
        pools_threads = threads() - others
        take_turns(context, pool, Workload(step=look, work=1, check=lambda: None))
    assert set(states) == {psutil.STATUS_SLEEPING}


def test_a_pool_is_charged_for_the_work_that_it_leaves_running(monkeypatch):
    """It hands over three ready steps at once, and needs 10 ms for each."""
    monkeypatch.setattr(sampling, "wait_for_threads", lambda: 3 * 0.01)
    steady = Workload(step=None, work=1, check=None, timer=lambda _, steps: 0.01 * steps)
    pool = replace(steady, timer=lambda _, steps: 0.01 * (steps - 3), ahead=3)
    assert duel(steady, pool) == pytest.approx(1)


def test_long_turns_show_the_rate_that_a_workload_settles_at(monkeypatch):
    """It keeps a second CPU only for two blocks after its rival has run."""
    monkeypatch.setattr(time, "sleep", lambda _: None)
    since_rival = [0]

    def small_batches(_, steps):
        since_rival[0] += 1
        return steps * (0.001 if since_rival[0] <= 2 else 0.002)

    def large_batches(_, steps):
        since_rival[0] = 0
        return steps * 0.001

    usual, best = (
        Workload(step=None, work=1, check=None, timer=each)
        for each in (small_batches, large_batches)
    )
    assert (duel(usual, best), long_duel(usual, best)) == pytest.approx((1, 2))


def test_a_groups_window_includes_the_work_that_a_pool_leaves_running(monkeypatch):
    monkeypatch.setattr(parallel, "wait_for_threads", lambda: 60)
    pool = Workload(step=lambda: None, work=1, check=lambda: None, ahead=3)
    with parallel.process_group([lambda: nullcontext(pool)]) as group:
        assert group.window(0).seconds >= 60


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
