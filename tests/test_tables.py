import pytest
from hypothesis import given
from hypothesis import strategies as st

from builders import POLICY
from rlperf_core.errors import UsageError
from rlperf_core.exchange.tables.check import check
from rlperf_core.exchange.tables.reader import read_table

CLEAN = "run,date,step (s),rate\n1,2026-01-01,0.0665,1280.5\n2,2026-01-02,0.0728,1332\n"


def read(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return read_table(tmp_path / "t.csv", **options).columns


def test_check_judges_the_last_row_as_a_run_would_be(machine):
    (machine.folder / "t.csv").write_text(
        "Run,FP32 Math,BF16 Math,Bandwidth\nbefore,0.0665 s,0.0228 s,12.80 "
        "GB/s\nnow,0.0728 s,0.0288 s,3.32 GB/s\n"
    )
    found = machine.json("check", "t.csv", code=1)
    assert {name: m["verdict"] for name, m in found["metrics"].items()} == {
        "FP32 Math": "warn",
        "BF16 Math": "warn",
        "Bandwidth": "fail",
    }
    assert found["metrics"]["FP32 Math"]["change"] == pytest.approx(0.0728 / 0.0665 - 1)
    assert "a transfer problem, not a compute problem" in found["analysis"][0]
    assert not machine.home.root.exists()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace(",", ";").replace(".", ","), "cp1252"),
        ("sep=;\n" + CLEAN.replace(",", ";"), "utf-8"),
        (
            "Nightly results,,,\nExported 2026-01-03\n,,,\n" + CLEAN + "\n,,,\nSource: the lab\n",
            "utf-8",
        ),
        (CLEAN.replace("1280.5", '"1,280.5"').replace("1332", '"1,332"'), "utf-8"),
        (
            CLEAN.replace(",", ";")
            .replace("1280.5", "1.280,5")
            .replace("1332", "1.332")
            .replace("0.0", "0,0"),
            "utf-8",
        ),
        (CLEAN.replace("1280.5", "1\u202f280.5").replace("0.0728", "72.8 ms"), "utf-8"),
        (CLEAN + "Total,,0.1393,2612.5\n", "utf-8"),
    ],
)
def test_tables_as_people_save_them_read_like_the_clean_one(text, encoding, tmp_path):
    columns = read(tmp_path, text, encoding)
    assert list(columns) == ["step (s)", "rate"]
    assert columns["step (s)"].values == pytest.approx([0.0665, 0.0728])
    assert columns["rate"].values == [1280.5, 1332]


@pytest.mark.parametrize(
    ("header", "lower"),
    [
        ("fp32_seconds", True),
        ("latency [ms]", True),
        ("wall time", True),
        ("steps/s", False),
        ("h2d (GB/s)", False),
        ("frames per second", False),
        ("bandwidth_gb_s", False),
        ("min reward", False),
        ("h2d", False),
        ("value", False),
        ("latency (p99)", True),
        ("elapsedTime", True),
        ("custom.t (lower is better)", True),
        ("tokens_s", False),
        ("real_time_factor", False),
        ("1080p fps", False),
        ("4090 fps", False),
    ],
)
def test_a_time_unit_means_that_lower_is_better(header, lower, tmp_path):
    text = f"index,{header}\n0,5\n1,6\n"
    assert read(tmp_path, text)[header].lower_is_better == lower
    assert read(tmp_path, text, lower_is_better=[header])[header].lower_is_better


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("run;rate\na;1.234\nb;1.250\n", "row 2, column 'rate': '1.234' could have a decimal mark"),
        ("run,rate\na,5\nb,6\nc,oops\n", "row 4, column 'rate': 'oops' is not a number"),
        ("run,rate\na,5 s\nb,6 GB/s\n", "row 3, column 'rate': its unit is 'GB/s'"),
        ("run,rate\na,5\nb,6\nc,1,200\n", "row 4: it has 3 cells under 2"),
        ("rate,rate\n1,2\n", "two columns are named"),
        ("1,2\n3,4\n", "needs a row of column names"),
        ("", "needs a row of column names"),
    ],
)
def test_an_unclear_table_is_refused_with_its_row_column_and_cause(text, said, tmp_path):
    with pytest.raises(UsageError) as raised:
        read(tmp_path, text)
    assert said in str(raised.value)


def test_a_file_past_the_limit_is_refused(tmp_path):
    with pytest.raises(UsageError, match="limit of 20 MB"):
        read(tmp_path, "1" * 20_000_001)


def test_empty_cells_are_passed_over_and_a_lasting_fault_keeps_failing(tmp_path):
    rows = ["a,12.8,5", "b,,5", *["c,12.7,5"] * 6, *["d,3.3,5"] * 20, "e,3.3,"]
    found = check(read(tmp_path, "\n".join(["run,h2d,other", *rows])), POLICY)
    assert {name: metric.verdict for name, metric in found.metrics.items()} == {"h2d": "fail"}


@given(st.text(alphabet='0123456789.,;\t\n"ae -s/', max_size=60))
def test_any_text_is_read_or_clearly_refused(tmp_path_factory, text):
    try:
        columns = read(tmp_path_factory.getbasetemp(), "run,a\n" + text)
    except UsageError as error:
        message = str(error)
    else:
        message = "t.csv " + check(columns, POLICY).verdict
    assert "t.csv" in message


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("run,fps\na,12k\nb,950", [12000, 950]),
        ("run,net\na,100 MB/s\nb,100 Mb/s", [100, 12.5]),
        ("run,wall\na,0:01:30\nb,9m5s", [90, 545]),
        ("run,speed\na,813 SPS\nb,251 SPS", [813, 251]),
        ("run,fps\n1,100\n2,101\nAvg,100.5\nStdev,0.6", [100, 101]),
        ("run,fps\nmon,100\ntue,", [100, None]),
        (",fps\n0,100\n1,90", [100, 90]),
        ("My results\nfps\n100\n90", [100, 90]),
    ],
)
def test_multiples_bits_durations_and_stray_rows_are_not_misread(text, values, tmp_path):
    [column] = read(tmp_path, text).values()
    assert column.values == values


def test_check_keeps_machines_apart_and_says_how_it_read_the_table(machine):
    table = machine.folder / "t.csv"
    table.write_text("machine,fps\nbig,100\nsmall,30\nbig,101\nbig,100\nsmall,30\n")
    assert machine.json("check", table)["metrics"]["fps"]["baseline"] == 30
    table.write_text("date,fps\n2026-03-03,40\n2026-03-02,100\n")
    said = machine("check", table, code=1).stdout
    assert said.startswith(
        "Newest: row 2, by its 'date'.\nSeries: all rows are one.\nHigher is better: fps."
    )


@pytest.mark.parametrize(("heading", "unit"), [("steps_per_s", "s"), ("FPS", "ms")])
def test_times_in_a_column_named_as_a_rate_are_refused(tmp_path, heading, unit):
    text = f"run,{heading}\n1,1500 {unit}\n2,1200 {unit}\n"
    with pytest.raises(UsageError, match=r"row 2.*the name says a rate.*--lower-is-better"):
        read(tmp_path, text)
    assert read(tmp_path, text, lower_is_better=[heading])[heading].lower_is_better
