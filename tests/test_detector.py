import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlperf_core.analysis.changepoints import change_points
from rlperf_core.analysis.detector import assess, within_run_noise
from rlperf_core.analysis.thresholds import Override, Thresholds, overridden
from rlperf_core.benchmarks.families import identify


def noisy(size, runs=30, seed=0):
    rng = random.Random(seed)
    return [100 * (1 + rng.gauss(0, size)) for _ in range(runs)]


def verdict(history, value, **options):
    return assess(history, value, Thresholds(), **options).verdict


@pytest.mark.parametrize("runs", [1, 2, 5, 30, 3000])
@pytest.mark.parametrize(
    ("value", "expected"), [(99, "ok"), (96.5, "ok"), (90, "warn"), (45, "fail"), (112, "improved")]
)
def test_losses_are_graded_with_any_length_of_history(runs, value, expected):
    assert verdict(noisy(0.005, runs), value) == expected


def test_a_loss_within_a_metrics_own_noise_is_none():
    assert verdict(noisy(0.15), 75) == "ok"
    assert verdict([100, 101, 70, 99, 100, 71, 100, 69, 101, 100] * 3, 70) == "ok"


@pytest.mark.parametrize("outliers", [(10, 1000), (50, 55), (300, 300)])
def test_outliers_in_the_history_hide_no_loss(outliers):
    history = noisy(0.01)
    history[7], history[20] = outliers
    assert (verdict(history, 90), verdict(history, 100)) == ("warn", "ok")


def test_a_small_step_warns_once_it_has_lasted_three_runs():
    history = noisy(0.005)
    assert [verdict(history + [96] * n, 96) for n in range(3)] == ["ok", "ok", "warn"]


def test_a_drift_that_a_rolling_baseline_absorbs_is_found():
    history = [value * (1 - 0.0003 * n) for n, value in enumerate(noisy(0.005, 400))]
    found = assess(history[:-1], history[-1], Thresholds())
    assert (found.verdict, found.rule) == ("warn", "drift")


def test_a_lone_marginal_loss_among_many_metrics_is_excused_but_several_are_not():
    fine, marginal = (assess(noisy(0.02), value, Thresholds()) for value in (100, 92.5))
    crowd = {str(n): fine for n in range(100)}
    assert marginal.verdict == "warn"
    assert within_run_noise({"a": marginal}) == set()
    assert within_run_noise(crowd | {"a": marginal}) == {"a"}
    assert within_run_noise(crowd | dict.fromkeys("abcdef", marginal)) == set()


def thresholds_for(name, overrides):
    family, labels = identify(name, None, {}, "custom")
    return overridden(family.thresholds(labels), name, overrides)


def test_thresholds_follow_names_and_globs():
    assert [
        thresholds_for(n, {}).fail for n in ("gpu0.d2h.pinned", "Bandwidth", "gpu0.memory")
    ] == [0.2, 0.2, 0.5]
    overrides = {"gpu*": Override(fail=30), "gpu0.h2d": Override(warn=10)}
    limits = thresholds_for("gpu0.h2d.pinned", overrides)
    assert (limits.warn, limits.fail) == (0.1, 0.3)


def test_change_points_are_steps_and_not_outliers():
    values = noisy(0.01, 90)
    values[10] = 40
    assert change_points(values) == []
    values[50:] = [0.92 * value for value in values[50:]]
    [point] = change_points(values)
    assert (point.index, point.change) == (50, pytest.approx(-0.08, abs=0.01))


RATES = st.lists(st.floats(1e-3, 1e6), min_size=2, max_size=70)


@given(RATES, st.sampled_from([2.0**-10, 2.0**20]))
def test_the_unit_does_not_change_a_verdict(values, scale):
    scaled = [value * scale for value in values]
    assert verdict(values[:-1], values[-1]) == verdict(scaled[:-1], scaled[-1])


@given(RATES)
def test_the_best_value_so_far_is_never_a_loss(values):
    assert verdict(values, max(values)) in ("ok", "improved")
    assert verdict(values, min(values), lower_is_better=True) in ("ok", "improved")


@given(st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=40))
def test_zeros_and_negative_scores_get_a_verdict(values):
    assert verdict(values[:-1], values[-1]) in ("ok", "improved", "warn", "fail")
