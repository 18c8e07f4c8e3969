"""Which row is newest, what splits the rows, what is a metric, and which way it points."""

from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlperf_core import api
from rlperf_core.errors import UsageError


def check(folder, text, **options):
    (folder / "t.csv").write_text(text.replace(" // ", "\n") + "\n")
    return api.check(folder / "t.csv", **options)


def rows(header, template, values):
    lines = (template.format(n=n, back=len(values) - n, v=v) for n, v in enumerate(values, 1))
    return " // ".join([header, *lines])


LOSS, NEWEST_FIRST = [200, 201, 199, 200, 70], [70, 200, 199, 201, 200]
CARDS = " // ".join(
    f"{n},{gpu},{50 if (n, gpu) == (4, 0) else 200}" for n in range(5) for gpu in (0, 1)
)
READ = {
    "MLflow's export": (
        rows("Start Time,Name,sps", "2026-05-1{back} 09:00:00,x{v},{v}", NEWEST_FIRST),
        {"sps": "fail"},
    ),
    "American dates": (rows("date,fps", "5/2{back}/2026,{v}", NEWEST_FIRST), {"fps": "fail"}),
    "dates that read either way": (
        rows("date,fps", "1{back}/01/2026,{v}", NEWEST_FIRST[:3]),
        {"fps": "fail"},
    ),
    "German dates": (rows("Datum;fps", "1{back}. März 2026;{v}", NEWEST_FIRST), {"fps": "fail"}),
    "Unix times": (rows("timestamp,fps", "177800000{back},{v}", NEWEST_FIRST), {"fps": "fail"}),
    "a date and a time": (
        rows("date,time,fps", "2026-05-01,1{back}:00,{v}", NEWEST_FIRST),
        {"fps": "fail"},
    ),
    "build numbers": (rows("build,fps", "41{back},{v}", NEWEST_FIRST), {"fps": "fail"}),
    "no order": ("date,fps // 2026-05-01,200 // 2026-05-09,70 // 2026-05-02,201", {"fps": "fail"}),
    "a training log": (
        rows(
            "time/fps,time/time_elapsed,time/total_timesteps,train/loss",
            "{v},{n}0,{n}024,0.5",
            LOSS,
        ),
        {"time/fps": "fail"},
    ),
    "a time that only grows a little": (
        "run,elapsed // a,10 // b,10.1 // c,10.2 // d,30",
        {"elapsed": "fail"},
    ),
    "times under a counter's name": (
        "run,ms/step,epoch (s) // a,3,3 // b,3,3 // c,12,9",
        {"ms/step": "fail", "epoch (s)": "fail"},
    ),
    "a duration that looks like a date": (
        "runtime (ms),fps // 45000,200 // 45400,200 // 45100,70",
        {"runtime (ms)": "ok", "fps": "fail"},
    ),
    "a log that was resumed": ("step,fps // 1,200 // 2,200 // 3,200 // 2,70", {"fps": "fail"}),
    "a device that changed": ("device,fps // cuda,200 // cuda,200 // cpu,70", {"fps": "fail"}),
    "a title of two cells": ("Machine:,n1 // run,latency // a,1 // b,3", {"latency": "fail"}),
    "an average by its numbers": ("run,fps // a,200 // b,70 // Average fps,135", {"fps": "fail"}),
    "hyperfine": (
        rows(
            "command,mean,stddev,median,user,system,min,max",
            "x,{v},1,{v},1,1,{v},{v}",
            [3, 3, 3, 9],
        ),
        dict.fromkeys(("mean", "median", "min", "max"), "fail") | {"user": "ok", "system": "ok"},
    ),
    "a card that heats up": (
        "temperature.gpu,ecc.errors.uncorrected.volatile.total // 55,0 // 55,0 // 55,0 // 91,2",
        {"temperature.gpu": "warn", "ecc.errors.uncorrected.volatile.total": "fail"},
    ),
    "cards by index": (
        f"step,index,clocks.sm [MHz] // {CARDS}",
        {"clocks.sm [MHz] [index 0]": "fail", "clocks.sm [MHz] [index 1]": "ok"},
    ),
    "cards by name": (f"run,GPU,fps // {CARDS}", {"fps [GPU 0]": "fail", "fps [GPU 1]": "ok"}),
    "a long table": (
        "run,metric,value // 1,fps,90 // 1,latency,5 // 2,fps,91 // 2,latency,20",
        {"fps": "ok", "latency": "fail"},
    ),
    "a column of units": ("run,took,unit // a,900,ms // b,905,ms // c,3.1,s", {"took": "fail"}),
    "a rate of nothing": ("run,steps/s // a,0 // b,0", {"steps/s": "warn"}),
    "Markdown": ("| run | fps | // |:--|--:| // | a | 200 | // | b | **70** |", {"fps": "fail"}),
    "a spread in the cell": (rows("run,fps", "r{n},{v} ± 3", LOSS), {"fps": "fail"}),
    "a rise of unknown worth": ("run,widgets // a,70 // b,70 // c,200", {"widgets": "warn"}),
    "a rise in a reward": ("run,reward // a,70 // b,70 // c,200", {"reward": "improved"}),
    "a true maximum": ("run,fps // a,200 // b,70 // Max,200 // min,70", {"fps": "fail"}),
    "a run named max": ("run,fps // ann,200 // bob,201 // max,70", {"fps": "fail"}),
    "a total with no name": ("run,fps // a,200 // b,200 // c,70 // ,470", {"fps": "fail"}),
    "a driver that changed": ("driver,fps // old,200 // old,201 // new,70", {"fps": "fail"}),
    "thousands of empty columns": ("run,fps" + "," * 7500 + " // a,1" * 3000, {"fps": "ok"}),
}


@pytest.mark.parametrize("name", READ)
def test_a_table_is_read_rightly(name, tmp_path):
    text, expected = READ[name]
    assert {n: metric.verdict for n, metric in check(tmp_path, text).metrics.items()} == expected


MIXED = rows("run,size,fps", "r{n},{v}", ["small,200", "big,70"] * 3)


@pytest.mark.parametrize(
    ("text", "said", "option", "verdict"),
    [
        (
            "metric,old,new // fps,200,70 // took (s),3,3",
            "--transposed",
            {"transposed": True},
            "fail",
        ),
        (MIXED, "--by size", {"by": "size"}, "pass"),
        (
            "date,fps // 01/05/2026,9 // 03/02/2026,3 // 02/03/2026,9",
            "--dates",
            {"day_first": False},
            "fail",
        ),
        (
            "day,fps // May 1,70 // Apr 9,200 // Apr 8,200",
            "--newest first",
            {"newest": "first"},
            "fail",
        ),
        (
            rows("date,fps", "{v}", [f"2025-12-{n},200" for n in (17, 24, 31)] + ["2025-01-07,70"]),
            "row 5, column 'date': the year of '2025-01-07' looks mistyped",
            {"newest": "date"},
            "pass",
        ),
        (
            "date,fps // 2026-03-04,70 // 2062-03-03,200 // 2026-03-02,200 // 2026-03-01,200",
            "row 3, column 'date': the year of '2062-03-03'",
            {"newest": "first"},
            "fail",
        ),
        (
            rows(
                "timestamp, clocks.sm [MHz]",
                "2026/03/01 10:00:{v}, 1980 MHz",
                [f"0{second}.10{card}" for second in range(4) for card in range(3)],
            ),
            "its rows come 3 at a time",
            {"by": "none"},
            "pass",
        ),
        ("run,ms // a,3 // b,-1", "row 3, column 'ms': a time cannot be -1", None, None),
        ("run,fps // a,200 // b,200 // c", "row 4: the last row has no numbers", None, None),
        ("a," * 5001 + "b // 1", "the limit is 5,000", None, None),
        ("a," * 2000 + "b" + " // 1" * 9000, "over the limit of", None, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_unclear_is_refused_with_what_settles_it(text, said, option, verdict, tmp_path):
    with pytest.raises(UsageError) as raised:
        check(tmp_path, text)
    assert said in str(raised.value)
    assert not option or check(tmp_path, text, **option).verdict == verdict


@pytest.mark.parametrize(
    ("losses", "verdict"),
    [("1 1 1 NaN", "warn"), ("1 nan 1 nan", "pass"), ("1 1 1 n/a", "pass")],
)
def test_a_first_nan_in_the_newest_row_warns(losses, verdict, tmp_path):
    assert check(tmp_path, rows("run,fps,loss", "{n},200,{v}", losses.split())).verdict == verdict


def test_the_reading_names_the_rows_that_it_took_for_totals(tmp_path):
    assert check(tmp_path, "run,fps // a,200 // b,200 // sum,70").reading.totals == [4]


def test_an_old_run_that_was_added_late_is_no_mistyped_year(tmp_path):
    days = ["2026-01-02,200", "2026-01-09,200", "2026-01-16,70", "2025-12-26,200"]
    assert check(tmp_path, rows("date,fps", "{v}", days)).verdict == "fail"


SPELLINGS = [
    "%Y-%m-%d",
    "%Y/%m/%d %H:%M",
    "%d.%m.%Y",
    "%m/%d/%Y",
    "%d/%m/%y",
    "%d %b %Y",
    '"%B %d, %Y"',
    "%Y%m%d",
    "%s",
    "%s000",
    "%Y-%m-%dT%H:%M:%S+09:00",
    "%d-%b-%y",
]


@given(
    st.permutations(range(5)),
    st.sampled_from(SPELLINGS),
    st.sampled_from(["Date", "timestamp", "Start Time"]),
    st.integers(0, 700),
)
def test_a_dated_table_in_any_order_and_spelling_gives_one_verdict(
    tmp_path_factory, order, spelling, heading, start
):
    days = [datetime(2025, 1, 1) + timedelta(days=start + 8 * n) for n in range(5)]
    lines = [f"{days[n].strftime(spelling)},{LOSS[n]}" for n in order]
    found = check(tmp_path_factory.getbasetemp(), " // ".join([f"{heading},fps", *lines]))
    assert (found.verdict, found.metrics["fps"].value) == ("fail", 70)


WORDS = [
    "date",
    "gpu",
    "metric",
    "value",
    "unit",
    "step",
    "elapsed",
    "time",
    "max",
    "fps",
    "",
    "index",
]
CELLS = [
    "1",
    "0",
    "-1",
    "1,5",
    "1.000",
    "1e99",
    "2026-01-02",
    "1/2/2026",
    "1:30",
    "a",
    "max",
    "",
    "5 ± 1",
    '"',
    "ms",
    "٣",
    ".",
    "9" * 30,
]


@given(
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=3),
    st.lists(st.lists(st.sampled_from(CELLS), max_size=3), max_size=6),
)
def test_no_table_raises_anything_but_a_usage_error(tmp_path_factory, header, body):
    try:
        said = check(
            tmp_path_factory.getbasetemp(), "\n".join(map(";".join, [header, *body]))
        ).verdict
    except UsageError as error:
        said = "refused" * ("t.csv" in str(error))
    assert said in ("pass", "warn", "fail", "refused")
