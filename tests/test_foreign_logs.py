"""Trainings' own logs, and tools' output that was lined up with spaces or given prefixes."""

import random

import pytest

from rlperf_core import api
from rlperf_core.errors import UsageError
from rlperf_core.exchange.importers import nccl_tests


def check(folder, header, rows, **options):
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    (folder / "t.csv").write_text("\n".join(lines) + "\n")
    return api.check(folder / "t.csv", **options)


def learning(last_speed=2400):
    """The counter, a speed, a loss that rises and a return that collapses at the end."""
    rng = random.Random(0)
    rows = [(500 * n, round(rng.gauss(2400, 10)), 0.1 + n / 50, 100 + n) for n in range(1, 40)]
    return [*rows, (20_000, last_speed, 3.5, 20)]


@pytest.mark.parametrize(
    "header",
    [
        "timesteps_total,sample_throughput,learner/total_loss,episode_reward_mean",
        "time/total_timesteps,time/fps,train/value_loss,rollout/ep_rew_mean",
        "global_step,charts/SPS,losses/policy_loss,charts/episodic_return",
        "step,tokens/s,loss,accuracy",
        "batch,step_rate,loss,Metrics/mean_speed",
        "it,episodes_per_sec,loss,return",
    ],
)
def test_a_trainings_log_is_judged_on_its_speed_alone(header, tmp_path):
    _, speed, loss, score = header.split(",")
    found = check(tmp_path, header, learning())
    assert (found.verdict, list(found.metrics)) == ("pass", [speed])
    assert found.reading.not_judged.keys() >= {loss, score}
    assert check(tmp_path, header, learning(last_speed=1000)).verdict == "fail"
    named = check(tmp_path, header, learning(), higher_is_better=score)
    assert named.metrics[score].verdict == "fail"


@pytest.mark.parametrize("header", ["run,fps,loss,return", "step,grad_norm,loss,return"])
def test_other_tables_still_judge_returns(header, tmp_path):
    assert check(tmp_path, header, learning()).metrics["return"].verdict == "fail"


def test_a_logs_time_for_a_step_is_judged_and_its_clock_is_not(tmp_path):
    seconds = [8 + 0.01 * (-1) ** n for n in range(30)] + [20]
    rows = [(n, each, sum(seconds[: n + 1])) for n, each in enumerate(seconds)]
    found = check(tmp_path, "training_iteration,time_this_iter_s,time_total_s", rows)
    assert {name: m.verdict for name, m in found.metrics.items()} == {"time_this_iter_s": "fail"}


@pytest.mark.parametrize("clock", ["Time", "time_total_s"])
@pytest.mark.parametrize(("last", "verdict"), [(7.8, "pass"), (16, "fail")])
def test_a_log_with_only_a_clock_is_judged_on_its_pace(clock, last, verdict, tmp_path):
    rows = [(n, 100 + n, round(7.8 * n, 2)) for n in range(1, 30)]
    found = check(tmp_path, f"Epoch,return,{clock}", [*rows, (30, 20, round(7.8 * 29 + last, 2))])
    assert (found.verdict, list(found.metrics)) == (verdict, [f"{clock} per Epoch"])


def test_a_mean_speed_since_the_start_is_no_loss(tmp_path):
    rows = [(n, round(2048 * n / (n + 1.5 * (n - 1)))) for n in range(1, 80)]
    assert check(tmp_path, "time/iterations,time/fps", rows).verdict == "pass"


@pytest.mark.parametrize(
    "text",
    [
        " Number of qps : 2\t\tTransport type : IB\n #bytes  #iterations  BW[Gb/sec]  MsgRate\n"
        " 65536      5000      186.40 \t\t 0.355530\n",
        "size rate\n128 512\n256 640\n",
        "run   GB/s\n1   186.400\n2   187.100\n",
    ],
)
def test_numbers_with_spaces_between_them_are_never_joined(text, tmp_path):
    (tmp_path / "t.txt").write_text(text)
    with pytest.raises(UsageError, match="commas between"):
        api.check(tmp_path / "t.txt")


def test_spaces_between_thousands_are_still_read(tmp_path):
    found = check(tmp_path, "run,sps", [(1, "12 100"), (2, "12 200"), (3, "1 012 300")])
    assert found.metrics["sps"].value == 1_012_300


ALL_REDUCE = """# nThread 1 nGpus 1 minBytes 1048576 maxBytes 2097152 step: 2(factor) iters: 20
#
#  Rank  0 Group  0 Pid   7 on     n1 device  0 [0x18] NVIDIA H100
#  Rank  1 Group  0 Pid   8 on     n1 device  1 [0x28] NVIDIA H100
#    size   count   type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong
  1048576  262144  float    sum    -1  10.5  100.0  100.0      0  10.5  100.0  100.0      0
  2097152  524288  float    sum    -1  14.0  150.0  150.0      0  14.0  150.0  150.0      0
# Avg bus bandwidth    : 125.0
"""


@pytest.mark.parametrize(
    "prefix",
    [
        "[1,0]<stdout>:",
        "[prterun-n1-77@1,0]<stdout>: ",
        " 0: ",
        "node-1: ",
        "[pod/launcher-x7/nccl] ",
        "2026-03-01T10:00:{n:02}.123456Z ",
        "2026-03-01T10:00:{n:02}.5Z stdout F [1,0]<stdout>:",
        "Mar  1 10:00:{n:02} n1 nccl[812]: ",
        "INFO[{n:04}] ",
        "{n:6}\t",
        "[+{n}0ms] [1,0]<stdout>:",
    ],
)
def test_a_prefix_on_each_line_of_nccl_tests_changes_nothing(prefix):
    lines = (prefix.format(n=n) + line for n, line in enumerate(ALL_REDUCE.splitlines(True)))
    [plain] = nccl_tests.parse(ALL_REDUCE)
    assert "links.all_reduce" in str(plain)
    assert nccl_tests.parse("".join(lines)) == [plain]
